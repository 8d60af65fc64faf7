// A group of threads folds one segment of one line, and writes that place of the output.

// An element, what an earlier fold found for its line, and its index.
struct Term { x: {Element}, known: {Element}, j: u32 }

fn as_is(term: Term) -> {T} { return term.x; }
fn if_nonzero(term: Term) -> {T} { return truth_{T}(is_true_{Element}(term.x)); }
fn if_zero(term: Term) -> {T} { return truth_{T}(!is_true_{Element}(term.x)); }
fn absolute(term: Term) -> {T} { return magnitude_{T}(term.x); }
fn squared(term: Term) -> {T} { return times_{T}(term.x, term.x); }
fn squared_deviation(term: Term) -> {T} { return squared(Term(subtract_{T}(term.x, term.known), term.known, term.j)); }
fn raised(term: Term) -> {T} { return power_{T}(absolute(term), p.figure_{T}); }

fn place_if_known(term: Term) -> {T} {
    return select(highest_i64(), i64(term.j), is_equal_{Element}(term.x, term.known) | is_nan_{Element}(term.x));
}

fn unchanged(total: {T}) -> {T} { return total; }
fn divided(total: {T}) -> {T} { return divide_{T}(total, p.figure_{T}); }
fn if_none(total: {T}) -> {T} { return truth_{T}(total == 0); }
fn rooted(total: {T}) -> {T} { return sqrt_{T}(total); }
fn unraised(total: {T}) -> {T} { return power_{T}(total, reciprocal_{T}(p.figure_{T})); }

fn combined(a: {T}, b: {T}, manner: u32) -> {T} { return {COMBINE}_{T}(a, b); }

fn run(block: u32) {
    let lane = thread % p.group;
    let item = block * (THREADS / p.group) + thread / p.group;
    let line = item % p.lines;
    let segment = item / p.lines;
    var total = {START}_{T}();
    if segment < p.segments {
        let row = input_row(line);
        let end = min(p.length, (segment + 1u) * p.span);
        let known = known_at_{Element}(line);
        for (var first = segment * p.span + lane; first < end; first += BATCH * p.group) {
            var part = {START}_{T}();
            for (var j = first; j < min(end, first + BATCH * p.group); j += p.group) {
                part = {COMBINE}_{T}(part, {TERM}(Term(input_get_{Element}(row, j), known, j)));
            }
            total = {COMBINE}_{T}(total, part);
        }
    }
    total = across(p.group, total, 0u);
    if (segment < p.segments) & (lane == 0u) { output_put_{T}(output_row(line), segment, {FINISH}(total)); }
}
