// A group of threads normalises one row. Each holds its first HELD elements in registers, and reads any
// others again for each pass. If the row is EXACT, it has just those, and needs no tests of bounds.

struct Row {
    const Arguments& p;
    i64 start, length;
    int group, lane;
    T held[HELD];

    INLINE void read() {
#pragma unroll
        for (int nth = 0; nth < HELD; nth++) held[nth] = p.input.get<T>(start, EXACT ? i64(lane) + nth * group : min(i64(lane + nth * group), p.length - 1));
    }

    template <class Visit> INLINE void each_held(Visit visit) const {
#pragma unroll
        for (int nth = 0; nth < HELD; nth++)
            if ((EXACT ? 0 : lane + nth * group) < length) visit(held[nth], i64(lane) + nth * group);
    }

    template <class Visit> INLINE void each_other(Visit visit) const {
        if (EXACT) return;
#pragma unroll 4
        for (i64 j = lane + HELD * group; j < length; j += group) visit(p.input.get<T>(start, j), j);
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

INLINE void softmax(const Row& row, i64 line) {
    T largest = row.largest(), scale = 1 / T(row.sum([=](T x) { return exp(x - largest); }));
    row.write(line, [=](T x) { return exp(x - largest) * scale; });
}

INLINE void log_softmax(const Row& row, i64 line) {
    // Kept apart from the 1 that the largest element gives, a small rest is not rounded away.
    T largest = row.largest();
    f64 tops = row.sum([=](T x) { return T(x - largest == 0); });
    T shift = log1p(T(tops - 1 + row.sum([=](T x) { return x - largest == 0 ? 0 : exp(x - largest); })));
    row.write(line, [=](T x) { return x - largest - shift; });
}

INLINE void layer_norm(const Row& row, i64 line) {
    // The mean is in two parts, so that a large one loses nothing of a small spread.
    T rough = T(row.sum([](T x) { return x; })) / T(row.p.length);
    T fine = T(row.sum([=](T x) { return x - rough; })) / T(row.p.length);
    T scale = rsqrt(row.sum([=](T x) { return square(x - rough - fine); }) / row.p.length + row.p.eps);
    row.write(line, [=](T x) { return (x - rough - fine) * scale; });
}

INLINE void rms_norm(const Row& row, i64 line) {
    T scale = rsqrt(row.sum([](T x) { return x * x; }) / row.p.length + row.p.eps);
    row.write(line, [=](T x) { return x * scale; });
}

extern "C" __global__ void __launch_bounds__(THREADS) row_norm(const __grid_constant__ Arguments p) {
    const int group = p.group;
    EACH_TURN(turn, pieces(p.lines, THREADS / group)) {
        // A group with no row of its own goes through the motions on an empty one.
        i64 line = turn * (THREADS / group) + threadIdx.x / group;
        Row row = {p, p.input.row(min(line, p.lines - 1)), line < p.lines ? p.length : 0, group, int(threadIdx.x % group), {}};
        if (line < p.lines) row.read();
        NORM(row, line);
    }
}
