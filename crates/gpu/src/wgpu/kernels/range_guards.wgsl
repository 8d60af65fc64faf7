// The choices for GUARD: ways to total a segment without overflow or underflow. Each has a function for the total,
// and one for what an element gives in each of its passes.

// Represents unit * FINISH(total).
struct Scaled { unit: {T}, total: {T} }

fn is_ordinary(x: {T}) -> bool { return is_true_{T}(x) & is_bounded_{T}(x); }

// For a group that runs a pass only because every thread must reach its barriers.
fn emptied_unless(is_wanted: bool, segment: Segment) -> Segment {
    var part = segment;
    part.end = select(0u, segment.end, is_wanted);
    return part;
}

// (size / unit) to the norm's order, where the unit has the largest power. Division may be slightly inexact, and a
// large order would magnify that error without bound.
fn relative_power(size: {T}, unit: {T}) -> {T} {
    if is_equal_{T}(size, unit) { return one_{T}(); }
    return minimum_{T}(power_of(divide_{T}(size, unit)), one_{T}());
}

fn unguarded_term(term: Term, line: u32, manner: u32, unit: {T}) -> {T} { return {TERM}(term); }
fn unguarded(segment: Segment) -> Scaled { return Scaled(one_{T}(), folded(segment, FIRST_TOTAL, one_{T}())); }

fn shrinking_term(term: Term, line: u32, manner: u32, unit: {T}) -> {T} {
    if manner == FIRST_TOTAL { return {TERM}(term); }
    let factor = p.factor_{T};
    return {TERM}(Term(times_{T}(term.x, factor), times_{T}(term.origin, factor), times_{T}(term.known, factor), term.j));
}

fn shrinking(segment: Segment) -> Scaled {
    open_vote();
    let first = unguarded(segment);
    let is_sound = is_less_{T}(magnitude_{T}(first.total), p.max_total_{T});
    if !must_join(p.group, !is_sound) { return first; }
    let total = folded(emptied_unless(!is_sound, segment), TOTAL_IN_UNIT, p.large_unit_{T});
    if is_sound { return first; }
    return Scaled(p.large_unit_{T}, total);
}

fn rescaling_term(term: Term, line: u32, manner: u32, unit: {T}) -> {T} {
    if manner == FIRST_TOTAL { return {TERM}(term); }
    if manner == DOMINANT_SIZE { return absolute(term); }
    return relative_power(absolute(term), unit);
}

fn rescaling(segment: Segment) -> Scaled {
    open_vote();
    let first = unguarded(segment);
    let is_sound = is_less_{T}(p.min_total_{T}, first.total) & is_less_{T}(first.total, p.max_total_{T});
    if !must_join(p.group, !is_sound) { return first; }
    let unit = folded(emptied_unless(!is_sound, segment), DOMINANT_SIZE, one_{T}());
    // A unit of 0, infinity or NaN is the norm itself, and the first total says so already.
    let is_redone = !is_sound & is_ordinary(unit);
    let total = folded(emptied_unless(is_redone, segment), TOTAL_IN_UNIT, unit);
    if !is_redone { return first; }
    return Scaled(unit, total);
}

// A total of 0, infinity or NaN is the same in every unit.
fn merging_term(term: Term, line: u32, manner: u32, unit: {T}) -> {T} {
    let own_unit = units_get_{T}(units_row(line), term.j);
    if manner == DOMINANT_SIZE { return select({NEUTRAL}_{T}(), own_unit, is_ordinary(term.x)); }
    if !is_ordinary(term.x) { return term.x; }
    return times_{T}(term.x, relative_power(own_unit, unit));
}

fn merging(segment: Segment) -> Scaled {
    let dominant = folded(segment, DOMINANT_SIZE, one_{T}());
    let unit = select(one_{T}(), dominant, is_ordinary(dominant));
    return Scaled(unit, folded(segment, TOTAL_IN_UNIT, unit));
}
