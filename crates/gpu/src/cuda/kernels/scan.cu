// A thread or a warp takes running sums along one segment of one line. `carries` has the running sums
// of the segments' totals.

extern "C" __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ Arguments p) {
    const int group = p.group, lane = threadIdx.x % group;
    EACH_ELEMENT(thread, p.lines * p.segments * group) {
        i64 line = thread / group % p.lines, segment = thread / group / p.lines;
        i64 from = p.input.row(line), to = p.output.row(line), end = min(p.length, (segment + 1) * p.span);
        // Adding -0 changes nothing, not even a -0.
        const T nothing = negative(T(0));
        T carry = segment > 0 ? p.carries.get<T>(p.carries.row(line), segment - 1) : nothing;
        for (i64 first = segment * p.span; first < end; first += group) {
            T sum = first + lane < end ? p.input.get<T>(from, first + lane) : nothing;
            for (int distance = 1; distance < group; distance *= 2) {
                T earlier = __shfl_up_sync(~0u, sum, distance);
                if (lane >= distance) sum = add(earlier, sum);
            }
            sum = add(carry, sum);
            if (first + lane < end) p.output.put(to, first + lane, sum);
            carry = group > 1 ? __shfl_sync(~0u, sum, 31) : sum;
        }
    }
}
