// A group of threads folds one segment of one line, and writes one element of the output.

// The choices for STORE.
template <class N> INLINE void store_finished(const Arguments& p, i64 line, i64 place, Scaled<N> found) {
    p.output.put(p.output.row(line), place, found.unit * finish(p, found.total));
}

template <class N> INLINE void store_unfinished(const Arguments& p, i64 line, i64 place, Scaled<N> found) {
    p.output.put(p.output.row(line), place, found.total);
    if (p.new_units.present()) p.new_units.put(p.new_units.row(line), place, found.unit);
}

// max(norm, eps), as `divide_by_wide` takes it.
template <class N> INLINE void store_divisor(const Arguments& p, i64 line, i64 place, Scaled<N> found) {
    N root = finish(p, found.total), divisor = maximum(found.unit * root, N(p.eps));
    if (!(divisor >= p.min_divisor && divisor <= p.max_divisor)) {
        N scale = divisor > 1 ? p.min_divisor : 1 / p.min_divisor;
        // For a norm of order between -1 and 1, the root can be out of range even though the total is not.
        bool has_lost_root = is_ordinary(found.total) && !(root >= min_normal<N> && is_finite(root));
        N unit = found.unit * scale;
        divisor = -maximum(has_lost_root ? N(finish(p, found.total * power_of(p, unit))) : unit * root, N(p.eps * scale));
    }
    p.output.put(p.output.row(line), place, divisor);
}

extern "C" __global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ Arguments p) {
    const int group = p.group, lane = threadIdx.x % group;
    EACH_TURN(turn, pieces(p.lines * p.segments, THREADS / group)) {
        i64 item = turn * (THREADS / group) + threadIdx.x / group;
        i64 line = item % p.lines, place = item / p.lines;
        Segment segment = {p, line, 0, 0, 0, 0, 0};
        if (place < p.segments) {
            segment.row = p.input.row(line);
            segment.start = place * p.span + lane;
            segment.end = min(p.length, (place + 1) * p.span);
            segment.origin = ORIGIN<Element>(p, segment.row);
            if (p.known.present()) segment.known = p.known.get<Element>(line);
        }
        Scaled<T> found = GUARD<T>(segment);
        if (place < p.segments && lane == 0) STORE(p, line, place, found);
    }
}
