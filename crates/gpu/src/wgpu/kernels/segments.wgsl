// A segment is the part of a line that one group of threads folds. This file also has the functions that a fold can
// apply to elements and totals.

// One thread's view of a segment. A group with no segment of its own runs on an empty one, so that it reaches the
// barriers. `known` is what an earlier fold found for the line.
struct Segment { line: u32, row: u32, start: u32, end: u32, origin: {Element}, known: {Element} }

// An element and its index, with its line's `origin` and `known`.
struct Term { x: {Element}, origin: {Element}, known: {Element}, j: u32 }

// The choices for TERM and POWER.
fn as_is(term: Term) -> {T} { return term.x; }
fn if_nonzero(term: Term) -> {T} { return truth_{T}(is_true_{Element}(term.x)); }
fn if_zero(term: Term) -> {T} { return truth_{T}(!is_true_{Element}(term.x)); }
fn absolute(term: Term) -> {T} { return magnitude_{T}(term.x); }
fn squared(term: Term) -> {T} { return times_{T}(term.x, term.x); }
fn raised(term: Term) -> {T} { return power_{T}(absolute(term), p.figure_{T}); }

// The test avoids an f64 addition, which is slow.
fn deviation(term: Term) -> {T} {
    if !is_true_{T}(term.origin) { return term.x; }
    return subtract_{T}(term.x, term.origin);
}

fn squared_deviation(term: Term) -> {T} {
    let from_mean = subtract_{T}(deviation(term), term.known);
    return times_{T}(from_mean, from_mean);
}

fn place_if_known(term: Term) -> {T} {
    return select(highest_i64(), i64(term.j), is_equal_{Element}(term.x, term.known) | is_nan_{Element}(term.x));
}

fn power_of(x: {T}) -> {T} { return {POWER}(Term(x, {T}(0), {T}(0), 0u)); }

// The choices for FINISH.
fn unchanged(total: {T}) -> {T} { return total; }
fn divided(total: {T}) -> {T} { return divide_{T}(total, p.figure_{T}); }
fn if_none(total: {T}) -> {T} { return truth_{T}(total == 0); }
fn rooted(total: {T}) -> {T} { return sqrt_{T}(total); }
fn unraised(total: {T}) -> {T} { return power_{T}(total, reciprocal_{T}(p.figure_{T})); }

// The choices for ORIGIN. A line whose ends nearly agree may be constant. It is measured from its first element, so
// that the rounding error of its mean is not mistaken for variance.
fn no_origin(row: u32) -> {Element} { return {Element}(0); }

fn origin_if_flat(row: u32) -> {T} {
    if p.length == 0u { return {T}(0); }
    let first = input_get_{T}(row, 0u);
    let gap = magnitude_{T}(subtract_{T}(input_get_{T}(row, p.length - 1u), first));
    return select({T}(0), first, is_less_{T}(times_{T}(gap, whole_{T}(4096)), magnitude_{T}(first)));
}

// The passes over a segment: for its total, for the size that has the largest power, and for its total in a unit.
const FIRST_TOTAL = 0u;
const DOMINANT_SIZE = 1u;
const TOTAL_IN_UNIT = 2u;

fn combined(a: {T}, b: {T}, manner: u32) -> {T} {
    if manner == DOMINANT_SIZE { return {DOMINANT}_{T}(a, b); }
    return {COMBINE}_{T}(a, b);
}

// Every thread of the block must call this. The guard says what each element gives in each pass.
fn folded(segment: Segment, manner: u32, unit: {T}) -> {T} {
    let start = select({START}_{T}(), {NEUTRAL}_{T}(), manner == DOMINANT_SIZE);
    var total = start;
    for (var first = segment.start; first < segment.end; first += BATCH * p.group) {
        var part = start;
        for (var j = first; j < min(segment.end, first + BATCH * p.group); j += p.group) {
            let term = Term(input_get_{Element}(segment.row, j), segment.origin, segment.known, j);
            part = combined(part, {GUARD}_term(term, segment.line, manner, unit), manner);
        }
        total = combined(total, part, manner);
    }
    return across(p.group, total, manner);
}
