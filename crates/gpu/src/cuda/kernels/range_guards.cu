// The choices for GUARD: ways to total a segment without overflow or underflow. A group of several threads is whole
// warps, which all agree on whether to fold again.

// Represents unit * finish(total).
template <class N> struct Scaled {
    N unit, total;
};

template <class N> INLINE bool is_ordinary(N x) { return x != 0 && is_finite(x); }

template <class N> INLINE Scaled<N> unguarded(const Segment& segment) { return {1, segment.total()}; }

template <class N> INLINE Scaled<N> shrinking(const Segment& segment) {
    const Arguments& p = segment.p;
    N total = segment.total(), factor = p.factor;
    if (fabs(total) < p.max_total) return {1, total};
    auto term = [&](i64 j) { return term_of(p, segment.element(j) * factor, segment.origin * factor, segment.known * factor, j); };
    return {N(p.large_unit), segment.total_of(term)};
}

template <class N> INLINE Scaled<N> rescaling(const Segment& segment) {
    const Arguments& p = segment.p;
    N total = segment.total();
    if (total > p.min_total && total < p.max_total) return {1, total};
    N unit = segment.dominant([&](i64 j) { return fabs(N(segment.element(j))); });
    // A unit of 0, infinity or NaN is the norm itself, and the total says so already.
    if (!is_ordinary(unit)) return {1, total};
    return {unit, segment.total_of([&](i64 j) { return power_of(p, segment.element(j) / unit); })};
}

// A total of 0, infinity or NaN is the same in every unit.
template <class N> INLINE Scaled<N> merging(const Segment& segment) {
    const Arguments& p = segment.p;
    auto unit_of = [&](i64 j) { return p.units.get<N>(p.units.row(segment.line), j); };
    N unit = segment.dominant([&](i64 j) { return is_ordinary(segment.element(j)) ? unit_of(j) : NEUTRAL<N>(); });
    if (!is_ordinary(unit)) unit = 1;
    auto term = [&](i64 j) {
        N total = segment.element(j), own = unit_of(j);
        return own == unit || !is_ordinary(total) ? total : total * power_of(p, own / unit);
    };
    return {unit, segment.total_of(term)};
}
