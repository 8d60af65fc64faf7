// A group of threads folds one segment of one line, and writes that place of the output.

template <class N> INLINE N zero() { return 0; }
template <class N> INLINE N one() { return 1; }

// What TERM may be, of the element `x`, its index `j`, and what an earlier fold found for the line, `known`.
#define as_is x
#define if_nonzero x != 0
#define if_zero x == 0
#define absolute fabs(x)
#define squared x * x
#define squared_deviation square(x - known)
#define raised pow(fabs(x), p.figure)
#define place_if_known x == known || x != x ? j : highest<T>()

// What FINISH may be.
#define unchanged total
#define divided total / p.figure
#define if_none T(total == 0)
#define rooted sqrt(total)
#define unraised pow(total, 1 / p.figure)

extern "C" __global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ Arguments p) {
    const int group = p.group, lane = threadIdx.x % group;
    EACH_TURN(turn, pieces(p.lines * p.segments, THREADS / group)) {
        i64 item = turn * (THREADS / group) + threadIdx.x / group;
        i64 line = item % p.lines, segment = item / p.lines;
        T total = START<T>();
        if (segment < p.segments) {
            i64 row = p.input.row(line), end = min(p.length, (segment + 1) * p.span);
            Element known = p.known.present() ? p.known.get<Element>(line) : 0;
#pragma unroll 4
            for (i64 j = segment * p.span + lane; j < end; j += group) {
                Element x = p.input.get<Element>(row, j);
                total = COMBINE(total, T(TERM));
            }
        }
        total = across(group, total, [](T a, T b) { return COMBINE(a, b); });
        if (segment < p.segments && lane == 0) p.output.put(p.output.row(line), segment, FINISH);
    }
}
