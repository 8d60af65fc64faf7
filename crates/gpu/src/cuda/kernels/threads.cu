// How a launch's threads share its work. A grid may have fewer blocks than the work needs, so each block loops.

#define EACH_TURN(turn, count) for (i64 turn = blockIdx.x; turn < (count); turn += gridDim.x)
#define EACH_ELEMENT(i, count) for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < (count); i += i64(gridDim.x) * THREADS)

INLINE i64 pieces(i64 count, i64 size) { return (count + size - 1) / size; }

// Gives each thread the combination of its group's values. A group is a power of two up to a warp, or
// the whole block, and every thread of the block must call this.
template <class N, class Combine> INLINE N across(int group, N value, Combine combine) {
    for (int distance = min(group, 32) / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if (group <= 32) return value;
    __shared__ N of_warps[THREADS / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warps[warp]);
    return value;
}

template <class N> INLINE N sum_across(int group, N value) {
    return across(group, value, [](N a, N b) { return add(a, b); });
}

template <class N> INLINE N maximum_across(int group, N value) {
    return across(group, value, [](N a, N b) { return maximum(a, b); });
}
