// A thread takes the maximum or the mean of one window.

// The first input index that a window covers, how many it covers, and how many including the padding.
struct Taps { first: u32, inside: u32, padded: i64 }

fn short_of(bound: i64, start: i64, size: i64, dilation: i64) -> i64 {
    return select(0li, min(size, i64(u64(bound - start - 1li) / u64(dilation)) + 1li), bound > start);
}

fn taps_from(start: i64, size: i64, dilation: i64, before: i64, length: u32, after: i64) -> Taps {
    let skipped = short_of(before, start, size, dilation);
    let end = before + i64(length);
    let inside = u32(short_of(end, start, size, dilation) - skipped);
    return Taps(u32(start - before + skipped * dilation), inside, short_of(end + after, start, size, dilation));
}

// `shrinks` multiplies each element by p.shrink.
fn window_total(plane: u32, down: Taps, along: Taps, manner: u32, shrinks: bool) -> {T} {
    let start = select(lowest_{T}(), {T}(0), manner == SUMMING);
    var total = start;
    for (var y = 0u; y < down.inside; y++) {
        let row = input_row(plane * p.height + down.first + y * p.y_dilation);
        for (var first = 0u; first < along.inside; first += BATCH) {
            var part = start;
            for (var x = first; x < min(along.inside, first + BATCH); x++) {
                var value = input_get_{T}(row, along.first + x * p.x_dilation);
                if shrinks { value = shrunk_{T}(value); }
                part = combined(part, value, manner);
            }
            total = combined(total, part, manner);
        }
    }
    return total;
}

fn mean_{F}(sum: {F}, plane: u32, down: Taps, along: Taps) -> {F} {
    let inside = vec2(i64(down.inside), i64(along.inside));
    let counts = select(vec2(down.padded, along.padded), inside, p.exclude_padding != 0u);
    let count = times_{F}({F}_of_i64(counts.x), {F}_of_i64(counts.y));
    if is_bounded_{F}(sum) { return divide_{F}(sum, count); }
    // The sum may have overflowed where the mean does not.
    return times_{F}(divide_{F}(window_total(plane, down, along, SUMMING, true), count), p.large_unit_{F});
}

fn shrunk_{F}(x: {F}) -> {F} { return times_{F}(x, p.shrink_{F}); }

// Only floats are averaged.
fn mean_{I}(sum: {I}, plane: u32, down: Taps, along: Taps) -> {I} { return sum; }
fn shrunk_{I}(x: {I}) -> {I} { return x; }

fn run(block: u32) {
    let i = block * THREADS + thread;
    if i >= p.count { return; }
    let plane = i / p.out_width / p.out_height;
    let down = taps_from(i64(i / p.out_width % p.out_height) * p.y_stride_i64, p.y_size_i64, p.y_dilation_i64, p.y_before_i64, p.height, p.y_after_i64);
    let along = taps_from(i64(i % p.out_width) * p.x_stride_i64, p.x_size_i64, p.x_dilation_i64, p.x_before_i64, p.width, p.x_after_i64);
    let manner = select(TOPPING, SUMMING, p.takes_mean != 0u);
    var total = window_total(plane, down, along, manner, false);
    if manner == SUMMING { total = mean_{T}(total, plane, down, along); }
    if (manner == TOPPING) & ((down.inside == 0u) | (along.inside == 0u)) { output_set_f32(i, lowest_f32()); } else { output_set_{T}(i, total); }
}
