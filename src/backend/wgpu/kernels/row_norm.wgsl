// A group of threads normalises one row. Each holds its first HELD elements in registers, and reads any
// others again for each pass. If the row is EXACT, it has just those, and needs no tests of bounds.

const HELD = {HELD}u;
const EXACT = {EXACT};

var<private> held: array<{T}, HELD>;
var<private> line: u32;
// 0 for a group with no row of its own, which goes through the motions.
var<private> width: u32;
// What the passes so far have found. An element becomes (x - rough - fine) * factor.
var<private> rough: {T};
var<private> fine: {T};
var<private> factor: {T};

const ELEMENTS = 0u;
const DEVIATIONS = 1u;
const SQUARES = 2u;
const SHARES = 3u;
const TOPS = 4u;
const LESSER_SHARES = 5u;

fn term(kind: u32, x: {T}) -> {T} {
    let shifted = subtract_{T}(x, rough);
    let deviation = subtract_{T}(shifted, fine);
    switch kind {
        case ELEMENTS: { return x; }
        case DEVIATIONS: { return deviation; }
        case SQUARES: { return times_{T}(deviation, deviation); }
        case TOPS: { return truth_{T}(!is_true_{T}(shifted)); }
        default: { return select(share_{T}(shifted), {T}(0), (kind == LESSER_SHARES) & !is_true_{T}(shifted)); }
    }
}

fn column(nth: u32) -> u32 { return thread % p.group + nth * p.group; }
fn is_held(nth: u32) -> bool { return select(column(nth), 0u, EXACT) < width; }

fn gathered(kind: u32, manner: u32) -> {T} {
    let start = select(lowest_{T}(), {T}(0), manner == SUMMING);
    var total = start;
    for (var nth = 0u; nth < HELD; nth++) {
        if is_held(nth) { total = combined(total, term(kind, held[nth]), manner); }
    }
    let row = input_row(line);
    for (var first = column(HELD); !EXACT & (first < width); first += BATCH * p.group) {
        var part = start;
        for (var j = first; j < min(width, first + BATCH * p.group); j += p.group) {
            part = combined(part, term(kind, input_get_{T}(row, j)), manner);
        }
        total = combined(total, part, manner);
    }
    return across(p.group, total, manner);
}

fn mean_of(kind: u32) -> {T} { return over_{T}(gathered(kind, SUMMING), whole_{T}(i32(p.length))); }

fn write_one(kind: u32, row: u32, j: u32, x: {T}) {
    var y = times_{T}(term(kind, x), factor);
    if weight_is_present { y = times_{T}(y, weight_at_{T}(j)); }
    if bias_is_present { y = add_{T}(y, bias_at_{T}(j)); }
    output_put_{T}(row, j, y);
}

fn write_all(kind: u32) {
    let rows = vec2(input_row(line), output_row(line));
    for (var nth = 0u; nth < HELD; nth++) {
        if is_held(nth) { write_one(kind, rows.y, column(nth), held[nth]); }
    }
    for (var j = column(HELD); !EXACT & (j < width); j += p.group) { write_one(kind, rows.y, j, input_get_{T}(rows.x, j)); }
}

fn softmax() {
    rough = gathered(ELEMENTS, TOPPING);
    factor = over_{T}(factor, gathered(SHARES, SUMMING));
    write_all(SHARES);
}

fn log_softmax() {
    rough = gathered(ELEMENTS, TOPPING);
    // Kept apart from the 1 that the largest element gives, a small rest is not rounded away.
    let other_tops = subtract_{T}(gathered(TOPS, SUMMING), one_{T}());
    fine = log1p_{T}(add_{T}(other_tops, gathered(LESSER_SHARES, SUMMING)));
    write_all(DEVIATIONS);
}

fn layer_norm() {
    // The mean is in two parts, so that a large one loses nothing of a small spread.
    rough = mean_of(ELEMENTS);
    fine = mean_of(DEVIATIONS);
    rms_norm();
}

fn rms_norm() {
    factor = rsqrt_{T}(add_{T}(mean_of(SQUARES), p.eps_{T}));
    write_all(DEVIATIONS);
}

fn run(block: u32) {
    line = block * (THREADS / p.group) + thread / p.group;
    width = select(0u, p.length, line < p.lines);
    factor = one_{T}();
    let row = input_row(line);
    for (var nth = 0u; nth < HELD; nth++) {
        if is_held(nth) { held[nth] = input_get_{T}(row, column(nth)); }
    }
    {NORM}();
}
