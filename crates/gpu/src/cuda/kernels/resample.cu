// A thread works out one element of a resized image, as PyTorch does. A filter's reach is 0 for the
// nearest element, 1 for linear and 2 for cubic.

INLINE i64 nearest(const Arguments& p, i64 nth, f64 step, i64 length) {
    // The step is rounded, and that error must not move an exact integer position down to the one below.
    return min(cast<i64>((nth + p.nudge) * step * (1 + 0x1p-50)), length - 1);
}

// The input elements along one axis that contribute to a result.
struct Taps {
    f64 centre, width, slope;
    i64 first, end, length, reach;

    INLINE Taps(const Arguments& p, i64 nth, f64 step, i64 length) : length(length), reach(p.reach) {
        if (p.antialias) {
            f64 middle = (nth + 0.5) * step;
            centre = middle - 0.5, width = fmax(step, 1.0), slope = -0.5;
            first = min(max(cast<i64>(middle - reach * width + 0.5), 0ll), length - 1);
            end = max(min(cast<i64>(middle + reach * width + 0.5), length), first + 1);
        } else {
            centre = p.align_corners ? nth * step : (nth + 0.5) * step - 0.5, width = 1, slope = -0.75;
            if (reach == 1) centre = fmax(centre, 0.0);
            first = i64(floor(centre)) + 1 - reach;
            end = first + 2 * reach;
        }
    }

    INLINE i64 index(i64 tap) const { return min(max(tap, 0ll), length - 1); }

    // The triangle, or Keys's cubic.
    INLINE f64 weight(i64 tap) const {
        f64 x = fabs(tap - centre) / width;
        if (reach == 1) return fmax(1 - x, 0.0);
        return x < 1 ? ((slope + 2) * x - (slope + 3)) * x * x + 1 : x < 2 ? slope * (((x - 5) * x + 8) * x - 4) : 0;
    }

    template <class Value> INLINE f64 blend(bool normalise, Value value) const {
        f64 sum = 0, weights = 0;
        for (i64 tap = first; tap < end; tap++) {
            sum += weight(tap) * value(index(tap));
            weights += weight(tap);
        }
        return normalise && weights != 0 ? sum / weights : sum;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) resample(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(i, p.count) {
        i64 first_row = i / p.out_width / p.out_height * p.height, y = i / p.out_width % p.out_height, x = i % p.out_width;
        if (p.reach == 0) {
            i64 row = p.input.row(first_row + nearest(p, y, p.y_step, p.height));
            p.output.put(i, p.input.get<i64>(row, nearest(p, x, p.x_step, p.width)));
            continue;
        }
        Taps down(p, y, p.y_step, p.height), along(p, x, p.x_step, p.width);
        p.output.put(i, down.blend(p.antialias, [&](i64 line) {
            i64 row = p.input.row(first_row + line);
            return along.blend(p.antialias, [&](i64 column) { return p.input.get<f64>(row, column); });
        }));
    }
}
