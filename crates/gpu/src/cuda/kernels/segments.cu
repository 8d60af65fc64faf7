// A segment is the part of a line that one group of threads folds. This file also has the functions that a fold can
// apply to elements and totals.

template <class N> INLINE N zero() { return 0; }
template <class N> INLINE N one() { return 1; }

// The choices for TERM and POWER. They are functions of the element `x`, its index `j`, the line's `origin`, and
// what an earlier fold found for the line, `known`.
#define as_is x
#define if_nonzero x != 0
#define if_zero x == 0
#define absolute fabs(x)
#define squared x * x
#define deviation x - origin
#define squared_deviation square(x - origin - known)
#define raised pow(fabs(x), p.figure)
#define place_if_known x == known || x != x ? j : highest<T>()

// The choices for FINISH.
#define unchanged total
#define divided total / p.figure
#define if_none T(total == 0)
#define rooted sqrt(total)
#define unraised pow(total, 1 / p.figure)

INLINE T term_of(const Arguments& p, Element x, Element origin, Element known, i64 j) { return T(TERM); }
template <class N> INLINE N power_of(const Arguments& p, N x) { return POWER; }
INLINE auto finish(const Arguments& p, T total) { return FINISH; }

// The choices for ORIGIN. A line whose ends nearly agree may be constant. It is measured from its first element, so
// that the rounding error of its mean is not mistaken for variance.
template <class N> INLINE N no_origin(const Arguments&, i64) { return 0; }

template <class N> INLINE N origin_if_flat(const Arguments& p, i64 row) {
    if (p.length == 0) return 0;
    N first = p.input.get<N>(row, 0);
    return fabs(p.input.get<N>(row, p.length - 1) - first) < fabs(first) * 0x1p-12 ? first : 0;
}

// One thread's view of a segment. A group with no segment of its own runs on an empty one, so that it reaches the
// barriers.
struct Segment {
    const Arguments& p;
    i64 line, row, start, end;
    Element origin, known;

    INLINE Element element(i64 j) const { return p.input.get<Element>(row, j); }

    // Combines `term(j)` over the segment. Every thread of the group must call this.
    template <class Term, class Combine> INLINE T fold(T total, Term term, Combine combine) const {
#pragma unroll 4
        for (i64 j = start; j < end; j += p.group) total = combine(total, term(j));
        return across(p.group, total, combine);
    }

    template <class Term> INLINE T total_of(Term term) const {
        return fold(START<T>(), term, [](T a, T b) { return COMBINE(a, b); });
    }

    INLINE T total() const {
        return total_of([&](i64 j) { return term_of(p, element(j), origin, known, j); });
    }

    // The `size(j)` that has the largest power.
    template <class Size> INLINE T dominant(Size size) const {
        return fold(NEUTRAL<T>(), size, [](T a, T b) { return DOMINANT(a, b); });
    }
};
