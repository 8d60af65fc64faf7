// A thread works out one element of a resized image, as PyTorch does. A filter's reach is 0 for the
// nearest element, 1 for linear and 2 for cubic. Places in the image are found in f64, and weights in T.

fn nearest(nth: u32, spacing: f64, length: u32) -> u32 {
    // The spacing is rounded, and that error must not move an exact integer position down to the one below.
    let place = multiply_f64(multiply_f64(add_f64(whole_f64(i32(nth)), p.nudge_f64), spacing), ONE + 4lu);
    return u32(min(i64_of_f64(place), i64(length - 1u)));
}

// The input elements along one axis that contribute to a result, and how far the first of them is past the centre.
struct Taps { first: i32, end: i32, past: {T}, width: {T} }

fn taps_at(nth: u32, spacing: f64, length: u32) -> Taps {
    let is_cornered = (p.align_corners != 0u) & (p.antialias == 0u);
    let middle = multiply_f64(rounded(false, -1, 2lu * u64(nth) + u64(!is_cornered)), spacing);
    var centre = subtract_f64(middle, select(HALF, 0lu, is_cornered));
    var width = ONE;
    var span: vec2<i64>;
    if p.antialias != 0u {
        width = maximum_f64(spacing, ONE);
        let radius = width + (u64(p.reach - 1u) << 52u);
        span.x = clamp(i64_of_f64(add_f64(subtract_f64(middle, radius), HALF)), 0li, i64(length - 1u));
        span.y = clamp(i64_of_f64(add_f64(add_f64(middle, radius), HALF)), span.x + 1li, i64(length));
    } else {
        if p.reach == 1u { centre = maximum_f64(centre, 0lu); }
        span = i64_of_f64(floor_f64(centre)) + 1li + vec2(-i64(p.reach), i64(p.reach));
    }
    return Taps(i32(span.x), i32(span.y), {T}_of_f64(subtract_f64(f64_of_i64(span.x), centre)), {T}_of_f64(width));
}

// A cubic whose coefficients are in quarters, the highest first.
fn cubic(x: {T}, quarters: vec4<i32>) -> {T} {
    var sum = {T}(0);
    for (var nth = 0u; nth < 4u; nth++) { sum = multiply_add_{T}(sum, x, whole_{T}(quarters[nth])); }
    return times_{T}(sum, {T}_of_f32(0.25));
}

// The triangle, or Keys's cubic.
fn weight_of(taps: Taps, tap: i32) -> {T} {
    let x = over_{T}(magnitude_{T}(add_{T}(whole_{T}(tap - taps.first), taps.past)), taps.width);
    if !is_less_{T}(x, whole_{T}(i32(p.reach))) { return {T}(0); }
    if p.reach == 1u { return subtract_{T}(one_{T}(), x); }
    let slope = select(-3, -2, p.antialias != 0u);
    return cubic(x, select(slope * vec4(1, -5, 8, -4), vec4(slope + 8, -slope - 12, 0, 4), is_less_{T}(x, one_{T}())));
}

struct Blend { sum: {T}, weights: {T} }

fn with_tap(blend: Blend, weight: {T}, x: {T}) -> Blend { return Blend(multiply_add_{T}(weight, x, blend.sum), add_{T}(blend.weights, weight)); }

fn blended(blend: Blend) -> {T} {
    if (p.antialias != 0u) & is_true_{T}(blend.weights) { return over_{T}(blend.sum, blend.weights); }
    return blend.sum;
}

fn within(tap: i32, length: u32) -> u32 { return min(u32(max(tap, 0)), length - 1u); }

fn picking(i: u32, first_row: u32, place: vec2<u32>) {
    let row = input_row(first_row + nearest(place.x, p.y_step_f64, p.height));
    output_set_{T}(i, input_get_{T}(row, nearest(place.y, p.x_step_f64, p.width)));
}

fn blending(i: u32, first_row: u32, place: vec2<u32>) {
    let down = taps_at(place.x, p.y_step_f64, p.height);
    let along = taps_at(place.y, p.x_step_f64, p.width);
    var lines: Blend;
    for (var y = down.first; y < down.end; y++) {
        let row = input_row(first_row + within(y, p.height));
        var line: Blend;
        for (var x = along.first; x < along.end; x++) { line = with_tap(line, weight_of(along, x), input_get_{T}(row, within(x, p.width))); }
        lines = with_tap(lines, weight_of(down, y), blended(line));
    }
    output_set_{T}(i, blended(lines));
}

fn run(block: u32) {
    let i = block * THREADS + thread;
    let row = i / p.out_width;
    if i < p.count { {METHOD}(i, row / p.out_height * p.height, vec2(row % p.out_height, i % p.out_width)); }
}
