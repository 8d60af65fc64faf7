// Convolution as a product of one group's filters with patches that are never stored (implicit im2col). A column is
// one pixel of one image.

extern "C" __global__ void __launch_bounds__(THREADS) conv(const __grid_constant__ Arguments p) {
    __shared__ Stage stage;
    i64 pixels = p.out_height * p.out_width, columns = p.images * pixels, taps = p.y_size * p.x_size;
    i64 down = pieces(p.filters, TILE), along = pieces(columns, TILE);
    EACH_TURN(turn, p.groups * down * along) {
        i64 top = turn % down * TILE, left = turn / down % along * TILE, group = turn / down / along;
        i64 first_filter = group * p.filters + top;
        auto filters = side(p.filters - top, true, [&](int line, i64 d) { return p.weight.get<T>(p.weight.row(first_filter + line), d); });
        auto patches = side(columns - left, false, [&](int line, i64 d) {
            i64 image = (left + line) / pixels, pixel = (left + line) % pixels, tap = d % taps;
            i64 y = pixel / p.out_width * p.y_stride + tap / p.x_size * p.y_dilation - p.y_before;
            i64 x = pixel % p.out_width * p.x_stride + tap % p.x_size * p.x_dilation - p.x_before;
            if (y < 0 || y >= p.height || x < 0 || x >= p.width) return T(0);
            i64 plane = (image * p.groups + group) * p.channels + d / taps;
            return p.input.get<T>(p.input.row(plane * p.height + y), x);
        });
        T sums[4][4] = {};
        add_product(sums, stage, filters, patches, p.channels * taps);
        each_sum(sums, filters.lines, patches.lines, [&](int i, int j, T sum) {
            finish(p, (left + j) / pixels * p.groups * p.filters + first_filter + i, (left + j) % pixels, sum);
        });
    }
}
