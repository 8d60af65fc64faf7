// a @ b.T for any dtypes and strides, with one block for each tile. Narrow weights are decoded as they are staged.

extern "C" __global__ void __launch_bounds__(THREADS) product(const __grid_constant__ Arguments p) {
    __shared__ Stage stage;
    i64 down = pieces(p.rows, TILE), along = pieces(p.columns, TILE);
    EACH_TURN(turn, p.batches * down * along) {
        i64 top = turn % down * TILE, left = turn / down % along * TILE, batch = turn / down / along;
        auto a = side(p.rows - top, p.a_along, [&](int line, i64 d) { return p.a.get<T>(p.a.row(batch * p.rows + top + line), d); });
        auto b = side(p.columns - left, p.b_along, [&](int line, i64 d) { return p.b.get<T>(p.b.row(batch * p.columns + left + line), d); });
        T sums[4][4] = {};
        add_product(sums, stage, a, b, p.depth);
        each_sum(sums, a.lines, b.lines, [&](int i, int j, T sum) { finish(p, batch * p.rows + top + i, left + j, sum); });
    }
}
