// A group of threads folds one segment of one line, and writes that place of the output. TERM may use
// the element `x`, its index `j`, and what an earlier fold found for the line, `known`.

extern "C" __global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ Arguments p) {
    const int group = p.group, lane = threadIdx.x % group;
    EACH_TURN(turn, pieces(p.lines * p.segments, THREADS / group)) {
        i64 item = turn * (THREADS / group) + threadIdx.x / group;
        i64 line = item % p.lines, segment = item / p.lines;
        T total = START;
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
