// A group of threads folds one segment of one line, and writes one element of the output.

// The choices for STORE.
fn store_finished(line: u32, place: u32, found: Scaled) {
    var result = {FINISH}(found.total);
    if !is_equal_{T}(found.unit, one_{T}()) { result = multiply_{T}(found.unit, result); }
    output_put_{T}(output_row(line), place, result);
}

fn store_unfinished(line: u32, place: u32, found: Scaled) {
    output_put_{T}(output_row(line), place, found.total);
    new_units_put_{T}(new_units_row(line), place, found.unit);
}

fn is_normal(x: {T}) -> bool { return is_bounded_{T}(x) & !is_less_{T}(x, p.min_divisor_{T}); }

// max(norm, eps), as `divide_by_wide` takes it.
fn store_divisor(line: u32, place: u32, found: Scaled) {
    let root = {FINISH}(found.total);
    var divisor = maximum_{T}(multiply_{T}(found.unit, root), p.eps_{T});
    if !is_normal(divisor) {
        let doublings = min_exponent_{T}() * select(-1, 1, is_less_{T}(one_{T}(), divisor));
        let unit = times_two_to_{T}(found.unit, doublings);
        var norm = multiply_{T}(unit, root);
        // For a norm of order between -1 and 1, the root can be out of range even though the total is not.
        if is_ordinary(found.total) & !is_normal(root) { norm = {FINISH}(multiply_{T}(found.total, power_of(unit))); }
        divisor = negative_{T}(maximum_{T}(norm, {T}_of_f64(times_two_to_f64(p.eps_f64, doublings))));
    }
    output_put_{T}(output_row(line), place, divisor);
}

fn run(block: u32) {
    let lane = thread % p.group;
    let item = block * (THREADS / p.group) + thread / p.group;
    let place = item / p.lines;
    var segment: Segment;
    segment.line = item % p.lines;
    if place < p.segments {
        segment.row = input_row(segment.line);
        segment.start = place * p.span + lane;
        segment.end = min(p.length, (place + 1u) * p.span);
        segment.origin = {ORIGIN}(segment.row);
        segment.known = known_at_{Element}(segment.line);
    }
    let found = {GUARD}(segment);
    if (place < p.segments) & (lane == 0u) { {STORE}(segment.line, place, found); }
}
