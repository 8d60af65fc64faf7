// A group of threads normalises one row. Each holds its first HELD elements in registers, and reads any
// others again for each pass. If the row is EXACT, it has just those, and needs no tests of bounds.

template <int COUNT, bool IS_EXACT> struct RowHolding {
    const Arguments& p;
    i64 start, length;
    int group, lane;
    T held[COUNT];
    // What `rescale` has multiplied the elements by.
    T factor;

    INLINE void read() {
#pragma unroll
        for (int nth = 0; nth < COUNT; nth++) held[nth] = p.input.get<T>(start, IS_EXACT ? i64(lane) + nth * group : min(i64(lane + nth * group), p.length - 1));
    }

    template <class Visit> INLINE void each_held(Visit visit) const {
#pragma unroll
        for (int nth = 0; nth < COUNT; nth++)
            if ((IS_EXACT ? 0 : lane + nth * group) < length) visit(held[nth], i64(lane) + nth * group);
    }

    template <class Visit> INLINE void each_other(Visit visit) const {
        if (IS_EXACT) return;
#pragma unroll 4
        for (i64 j = lane + COUNT * group; j < length; j += group) visit(p.input.get<T>(start, j) * factor, j);
    }

    template <class Visit> INLINE void each(Visit visit) const {
        each_held(visit);
        each_other(visit);
    }

    template <class Term> INLINE f64 sum(Term term) const {
        T few = 0;
        f64 many = 0;
        each_held([&](T x, i64) { few += term(x); });
        each_other([&](T x, i64) { many += term(x); });
        return sum_across(group, few + many);
    }

    INLINE T largest() const {
        T best = lowest<T>();
        each([&](T x, i64) { best = fmax(best, x); });
        return maximum_across(group, best);
    }

    // Multiplies the row by the power of two that brings its largest element, or the root of eps if that is
    // larger, near 1. Gives the eps with which the scaled row has the same result.
    INLINE f64 rescale() {
        T size = 0;
        each([&](T x, i64) { size = fmax(size, fabs(x)); });
        f64 unit = fmin(fmax(fmax(f64(maximum_across(group, size)), sqrt(p.eps)), f64(min_normal<T>)), 1 / f64(min_normal<T>));
        factor = 1 / __longlong_as_double(__double_as_longlong(unit) >> 52 << 52);
#pragma unroll
        for (int nth = 0; nth < COUNT; nth++) held[nth] *= factor;
        return fmax(p.eps * factor * factor, p.min_eps);
    }

    template <class Result> INLINE void write(i64 line, Result result) const {
        i64 to = p.output.row(line);
        each([&](T x, i64 j) {
            x = result(x);
            if (p.weight.present()) x *= p.weight.get<T>(j);
            if (p.bias.present()) x += p.bias.get<T>(j);
            p.output.put(to, j, x);
        });
    }
};

using Row = RowHolding<HELD, EXACT>;

INLINE void softmax(const Row& row, i64 line) {
    T largest = row.largest(), scale = 1 / T(row.sum([=](T x) { return exp(x - largest); }));
    row.write(line, [=](T x) { return exp(x - largest) * scale; });
}

INLINE void log_softmax(const Row& row, i64 line) {
    // The largest element contributes exactly 1. The rest is summed separately, so that a small rest is not rounded
    // away.
    T largest = row.largest();
    f64 tops = row.sum([=](T x) { return T(x - largest == 0); });
    T shift = log1p(T(tops - 1 + row.sum([=](T x) { return x - largest == 0 ? 0 : exp(x - largest); })));
    row.write(line, [=](T x) { return x - largest - shift; });
}

// The centre is in two parts, so that a small variance stays accurate around a large mean.
struct Moments {
    T rough, fine;
    f64 mean_square;
};

// Refining moves the fine part into the rough one, which then equals the elements of a constant row.
template <bool CENTRED, class AnyRow> INLINE Moments measure(const AnyRow& row, bool refines) {
    T rough = 0, fine = 0;
    if (CENTRED) {
        auto mean_about = [&](T centre) { return T(row.sum([=](T x) { return x - centre; })) / T(row.p.length); };
        rough = mean_about(0);
        if (refines) rough += mean_about(rough);
        fine = mean_about(rough);
    }
    return {rough, fine, row.sum([=](T x) { return square(x - rough - fine); }) / row.p.length};
}

template <class AnyRow> INLINE void write_standardised(const AnyRow& row, i64 line, Moments found, f64 eps) {
    T scale = rsqrt(found.mean_square + eps);
    row.write(line, [=](T x) { return (x - found.rough - found.fine) * scale; });
}

// Not inlined, and with one element held, so that it takes no registers from the common case.
template <bool CENTRED> __device__ __noinline__ void standardise_rescaled(const Arguments& p, i64 line) {
    if (line >= p.lines) return;
    RowHolding<1, false> row = {p, p.input.row(line), p.length, int(p.group), int(threadIdx.x % p.group), {}, 1};
    row.read();
    f64 eps = row.rescale();
    write_standardised(row, line, measure<CENTRED>(row, true), eps);
}

// The rare row that is too large or too small to square is rescaled and measured again. So is one whose spread is
// less than the mean's rounding error. A group of several threads is whole warps, which all take the same branch.
template <bool CENTRED> INLINE void standardise(const Row& row, i64 line) {
    Moments found = measure<CENTRED>(row, false);
    f64 padded = found.mean_square + row.p.eps;
    bool is_sound = padded >= row.p.min_variance && is_finite(T(padded)) && found.mean_square >= square(found.fine);
    if (is_sound) write_standardised(row, line, found, row.p.eps);
    else standardise_rescaled<CENTRED>(row.p, line);
}

INLINE void layer_norm(const Row& row, i64 line) { standardise<true>(row, line); }
INLINE void rms_norm(const Row& row, i64 line) { standardise<false>(row, line); }

extern "C" __global__ void __launch_bounds__(THREADS) row_norm(const __grid_constant__ Arguments p) {
    const int group = p.group;
    EACH_TURN(turn, pieces(p.lines, THREADS / group)) {
        // A group with no row of its own runs on an empty one, so that it reaches the barriers.
        i64 line = turn * (THREADS / group) + threadIdx.x / group;
        Row row = {p, p.input.row(min(line, p.lines - 1)), line < p.lines ? p.length : 0, group, int(threadIdx.x % group), {}, 1};
        if (line < p.lines) row.read();
        NORM(row, line);
    }
}
