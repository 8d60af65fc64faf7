// A group of threads normalises one row. Each holds its first HELD elements in registers, and reads any
// others again for each pass. If the row is EXACT, it has just those, and needs no tests of bounds.

const HELD = {HELD}u;
const EXACT = {EXACT};

var<private> held: array<{T}, HELD>;
var<private> line: u32;
// 0 for a group with no row of its own, which runs only to reach the barriers.
var<private> width: u32;
// What the passes so far have found. An element becomes (x - rough - fine) * factor.
var<private> rough: {T};
var<private> fine: {T};
var<private> factor: {T};
// The elements of a rescaled row have been multiplied by 2 to this power.
var<private> doublings: i32;

const ELEMENTS = 0u;
const DEVIATIONS = 1u;
const SQUARES = 2u;
const SHARES = 3u;
const TOPS = 4u;
const LESSER_SHARES = 5u;
const SIZES = 6u;

fn term(kind: u32, x: {T}) -> {T} {
    let shifted = subtract_{T}(x, rough);
    let deviation = subtract_{T}(shifted, fine);
    switch kind {
        case ELEMENTS: { return x; }
        case SIZES: { return magnitude_{T}(x); }
        case DEVIATIONS: { return deviation; }
        case SQUARES: { return times_{T}(deviation, deviation); }
        case TOPS: { return truth_{T}(!is_true_{T}(shifted)); }
        default: { return select(share_{T}(shifted), {T}(0), (kind == LESSER_SHARES) & !is_true_{T}(shifted)); }
    }
}

fn column(nth: u32) -> u32 { return thread % p.group + nth * p.group; }
fn is_held(nth: u32) -> bool { return select(column(nth), 0u, EXACT) < width; }

// An element that is not held.
fn reread(row: u32, j: u32) -> {T} {
    let x = input_get_{T}(row, j);
    if doublings == 0 { return x; }
    return times_two_to_{T}(x, doublings);
}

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
            part = combined(part, term(kind, reread(row, j)), manner);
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
    for (var j = column(HELD); !EXACT & (j < width); j += p.group) { write_one(kind, rows.y, j, reread(rows.x, j)); }
}

fn softmax() {
    rough = gathered(ELEMENTS, TOPPING);
    factor = over_{T}(factor, gathered(SHARES, SUMMING));
    write_all(SHARES);
}

fn log_softmax() {
    rough = gathered(ELEMENTS, TOPPING);
    // The largest element contributes exactly 1. The rest is summed separately, so that a small rest is not rounded
    // away.
    let other_tops = subtract_{T}(gathered(TOPS, SUMMING), one_{T}());
    fine = log1p_{T}(add_{T}(other_tops, gathered(LESSER_SHARES, SUMMING)));
    write_all(DEVIATIONS);
}

// Multiplies the row by the power of two that brings its largest element, or the root of eps if that is
// larger, near 1. Gives the eps with which the scaled row has the same result.
fn rescale(largest: {T}) -> {T} {
    doublings = -exponent_of_{T}(largest);
    if is_true_f64(p.eps_f64) { doublings = min(doublings, -exponent_of_f64(p.eps_f64) / 2); }
    for (var nth = 0u; nth < HELD; nth++) { held[nth] = times_two_to_{T}(held[nth], doublings); }
    return maximum_{T}({T}_of_f64(times_two_to_f64(p.eps_f64, 2 * doublings)), p.min_eps_{T});
}

// The mean is in two parts, so that a small variance stays accurate around a large mean. Refining moves the fine
// part into the rough one, which then equals the elements of a constant row. That takes a second pass.
fn find_mean(turns: u32, refines: bool) {
    rough = mean_of(ELEMENTS);
    for (var turn = 0u; turn < turns; turn++) {
        if refines & (turn > 0u) { rough = add_{T}(rough, fine); }
        fine = {T}(0);
        fine = mean_of(DEVIATIONS);
    }
}

// The rare row that is too large or too small to square is rescaled and measured again. So is one whose spread
// is less than the mean's rounding error. The block's other rows then find what they found before.
fn standardise(is_centred: bool) {
    var eps = p.eps_{T};
    var padded: {T};
    var is_sound = true;
    open_vote();
    for (var attempt = 1u; attempt <= 2u; attempt++) {
        if is_centred { find_mean(attempt, !is_sound); }
        let mean_square = mean_of(SQUARES);
        padded = add_{T}(mean_square, eps);
        if attempt == 2u { break; }
        let is_in_range = is_bounded_{T}(padded) & !is_less_{T}(padded, p.min_variance_{T});
        is_sound = is_in_range & !is_less_{T}(mean_square, times_{T}(fine, fine));
        if !must_join(p.group, !is_sound) { break; }
        let largest = gathered(SIZES, TOPPING);
        if !is_sound { eps = rescale(largest); }
    }
    factor = rsqrt_{T}(padded);
    write_all(DEVIATIONS);
}

fn layer_norm() { standardise(true); }
fn rms_norm() { standardise(false); }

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
