// A block takes a tile of one head's queries past the keys, a tile at a time, with a running softmax.
// Values wider than a tile take a block for each part.

extern "C" __global__ void __launch_bounds__(THREADS) attention(const __grid_constant__ Arguments p) {
    __shared__ Stage stage;
    __shared__ T weights[TILE][TILE + 1];
    i64 down = pieces(p.queries, TILE), along = pieces(p.value_size, TILE);
    EACH_TURN(turn, p.heads * down * along) {
        i64 left = turn % along * TILE, top = turn / along % down * TILE, head = turn / along / down;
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
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    i64 key = first + own_column(j);
                    bool seen = own_row(i) < queries.lines && key < end && key <= top + own_row(i) + p.causal_offset;
                    T score = scores[i][j] * T(p.scale);
                    if (seen && p.mask.present()) {
                        T mask = p.mask.get<T>(p.mask.row(first_query + own_row(i)), key);
                        if (p.mask.dtype() == BOOL) seen = mask != 0;
                        else score += mask;
                    }
                    scores[i][j] = seen ? score : lowest<T>();
                    best = maximum(best, scores[i][j]);
                }
                best = maximum_across(16, best);
                T base = best == lowest<T>() ? 0 : best, fade = exp(tops[i] - base);
                tops[i] = best;
                totals[i] *= fade;
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    sums[i][j] *= fade;
                    totals[i] += weights[own_row(i)][own_column(j)] = exp(scores[i][j] - base);
                }
            }
            __syncthreads();
            auto shares = side(queries.lines, true, [&](int line, i64 d) { return weights[line][d]; });
            auto values = side(p.value_size - left, false, [&](int line, i64 d) { return p.value.get<T>(p.value.row(first_key + first + d), left + line); });
            add_product(sums, stage, shares, values, keys.lines);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            T total = sum_across(16, totals[i]);
#pragma unroll
            for (int j = 0; j < 4; j++) sums[i][j] = total == 0 ? 0 : sums[i][j] / total;
        }
        each_sum(sums, queries.lines, p.value_size - left, [&](int i, int j, T sum) { p.output.put(p.output.row(first_query + i), left + j, sum); });
    }
}
