// Attention. A block takes a tile of one head's queries, and loops over tiles of keys with a running softmax.
// Values wider than a tile need one block for each tile of their width.
//
// A hidden key has the weight 0, which does not cancel a value that is NaN or infinite. So a block whose sums are
// not all finite loops over the keys again, and skips each hidden one.

using Weights = T[TILE][TILE + 1];

// Stands in place of a hidden key's weight while such keys are skipped.
constexpr T HIDDEN = -1;

// As `add_product`, with the same order of summation.
template <class Values> INLINE void add_seen(T (&sums)[4][4], const Weights& weights, Values values, int keys) {
#pragma unroll 1
    for (int d = 0; d < keys; d++)
#pragma unroll
        for (int j = 0; j < 4; j++) {
            T value = own_column(j) < values.lines ? values.element(own_column(j), d) : 0;
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (weights[own_row(i)][d] != HIDDEN) sums[i][j] = multiply_add(weights[own_row(i)][d], value, sums[i][j]);
        }
    __syncthreads();
}

// Writes one tile of results, and gives whether this thread's sums were all finite.
template <bool SKIPS_HIDDEN> INLINE bool attend(const Arguments& p, Stage& stage, Weights& weights, i64 head, i64 top, i64 left) {
    i64 first_query = head * p.queries + top, first_key = head / p.sharing * p.keys;
    auto queries = side(p.queries - top, true, [&](int line, i64 d) { return p.query.get<T>(p.query.row(first_query + line), d); });
    T sums[4][4] = {}, totals[4] = {}, tops[4] = {lowest<T>(), lowest<T>(), lowest<T>(), lowest<T>()};
    i64 end = min(p.keys, top + queries.lines + p.causal_offset);
    for (i64 first = 0; first < end; first += TILE) {
        auto keys = side(end - first, true, [&](int line, i64 d) { return p.key.get<T>(p.key.row(first_key + first + line), d); });
        T scores[4][4] = {};
        add_product(scores, stage, queries, keys, p.size);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            T best = tops[i];
            bool seen[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                i64 key = first + own_column(j);
                seen[j] = own_row(i) < queries.lines && key < end && key <= top + own_row(i) + p.causal_offset;
                T score = scores[i][j] * T(p.scale);
                if (seen[j] && p.mask.present()) {
                    T mask = p.mask.get<T>(p.mask.row(first_query + own_row(i)), key);
                    seen[j] = mask != (p.mask.dtype() == BOOL ? 0 : lowest<T>());
                    if (p.mask.dtype() != BOOL) score += mask;
                }
                scores[i][j] = seen[j] ? score : lowest<T>();
                best = maximum(best, scores[i][j]);
            }
            best = maximum_across(16, best);
            T base = best == lowest<T>() ? 0 : best, fade = exp(tops[i] - base);
            tops[i] = best;
            totals[i] *= fade;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                T weight = exp(scores[i][j] - base);
                sums[i][j] *= fade;
                totals[i] += weight;
                weights[own_row(i)][own_column(j)] = SKIPS_HIDDEN && !seen[j] ? HIDDEN : weight;
            }
        }
        __syncthreads();
        auto shares = side(queries.lines, true, [&](int line, i64 d) { return weights[line][d]; });
        auto values = side(p.value_size - left, false, [&](int line, i64 d) { return p.value.get<T>(p.value.row(first_key + first + d), left + line); });
        if (SKIPS_HIDDEN) add_seen(sums, weights, values, keys.lines);
        else add_product(sums, stage, shares, values, keys.lines);
    }
    bool are_finite = true;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        T total = sum_across(16, totals[i]);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            are_finite &= is_finite(sums[i][j]) != 0;
            sums[i][j] = total == 0 ? 0 : sums[i][j] / total;
        }
    }
    each_sum(sums, queries.lines, p.value_size - left, [&](int i, int j, T sum) { p.output.put(p.output.row(first_query + i), left + j, sum); });
    return are_finite;
}

// Not inlined, so that this rare path is the one that spills when registers run short.
__device__ __noinline__ void attend_again(const Arguments& p, Stage& stage, Weights& weights, i64 head, i64 top, i64 left) {
    attend<true>(p, stage, weights, head, top, left);
}

// Without these bounds, `attend_again` takes so many registers that only one block fits a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention(const __grid_constant__ Arguments p) {
    __shared__ Stage stage;
    __shared__ Weights weights;
    i64 down = pieces(p.queries, TILE), along = pieces(p.value_size, TILE);
    EACH_TURN(turn, p.heads * down * along) {
        i64 left = turn % along * TILE, top = turn / along % down * TILE, head = turn / along / down;
        bool are_finite = attend<false>(p, stage, weights, head, top, left);
        if (maximum_across(THREADS, int(!are_finite))) attend_again(p, stage, weights, head, top, left);
    }
}
