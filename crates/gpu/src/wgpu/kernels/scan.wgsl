// A group of threads takes running sums along one segment of one line, each thread along a stretch of its
// own. `carries` has the running sums of the segments' totals.

// Adding -0 changes nothing, not even a -0.
fn nothing() -> {T} { return negative_{T}({T}(0)); }

fn go_along(line: u32, start: u32, end: u32, carry: {T}, writes: bool) -> {T} {
    let row = input_row(line);
    let destination = output_row(line);
    var total = carry;
    for (var first = start; first < end; first += BATCH) {
        var part = nothing();
        for (var j = first; j < min(end, first + BATCH); j++) {
            part = add_{T}(part, input_get_{T}(row, j));
            if writes { output_put_{T}(destination, j, add_{T}(total, part)); }
        }
        total = add_{T}(total, part);
    }
    return total;
}

fn run(block: u32) {
    let lane = thread % p.group;
    let item = block * (THREADS / p.group) + thread / p.group;
    let line = item % p.lines;
    let segment = item / p.lines;
    let stretch = pieces(min(p.span, p.length), p.group);
    let start = segment * p.span + lane * stretch;
    let end = select(0u, min(start + stretch, min(p.length, (segment + 1u) * p.span)), segment < p.segments);
    var carry = nothing();
    if p.group > 1u {
        offered[thread] = go_along(line, start, end, carry, false);
        workgroupBarrier();
        for (var earlier = thread - lane; earlier < thread; earlier++) { carry = add_{T}(carry, offered[earlier]); }
    }
    if (segment > 0u) & (segment < p.segments) { carry = add_{T}(carry, carries_get_{T}(carries_row(line), segment - 1u)); }
    go_along(line, start, end, carry, true);
}
