// A thread takes the maximum or the mean of one window.

// Which of a window's taps lie inside the input, and how many lie inside the padded input.
struct Taps {
    i64 origin, first, end, padded;

    INLINE Taps(i64 start, i64 size, i64 dilation, i64 before, i64 length, i64 after) {
        auto short_of = [&](i64 bound) { return bound > start ? min(size, (bound - start - 1) / dilation + 1) : 0; };
        origin = start - before;
        first = short_of(before);
        end = short_of(before + length);
        padded = short_of(before + length + after);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) pool(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(i, p.count) {
        i64 plane = i / p.out_width / p.out_height;
        Taps down(i / p.out_width % p.out_height * p.y_stride, p.y_size, p.y_dilation, p.y_before, p.height, p.y_after);
        Taps along(i % p.out_width * p.x_stride, p.x_size, p.x_dilation, p.x_before, p.width, p.x_after);
        auto total_times = [&](T factor) {
            T total = p.takes_mean ? 0 : lowest<T>();
            for (i64 y = down.first; y < down.end; y++) {
                i64 row = p.input.row(plane * p.height + down.origin + y * p.y_dilation);
                for (i64 x = along.first; x < along.end; x++) {
                    T value = p.input.get<T>(row, along.origin + x * p.x_dilation);
                    total = p.takes_mean ? add(total, value * factor) : maximum(total, value);
                }
            }
            return total;
        };
        T total = total_times(1);
        f64 inside = f64(down.end - down.first) * f64(along.end - along.first);
        if (p.takes_mean) {
            f64 count = p.exclude_padding ? inside : f64(down.padded) * f64(along.padded);
            // The sum may have overflowed where the mean does not.
            p.output.put(i, is_finite(total) ? total / count : total_times(p.shrink) / count * p.large_unit);
        } else if (inside == 0) p.output.put(i, lowest<f64>());
        else p.output.put(i, total);
    }
}
