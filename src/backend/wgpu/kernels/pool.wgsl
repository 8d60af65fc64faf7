// A thread takes the maximum or the mean of one window.

// The first input index that a window meets, how many it meets, and how many with those in the padding.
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

fn averaged_{F}(total: {F}, counts: vec2<i64>) -> {F} { return divide_{F}(total, times_{F}({F}_of_i64(counts.x), {F}_of_i64(counts.y))); }
// Only floats are averaged.
fn averaged_{I}(total: {I}, counts: vec2<i64>) -> {I} { return total; }

fn run(block: u32) {
    let i = block * THREADS + thread;
    if i >= p.count { return; }
    let plane = i / p.out_width / p.out_height;
    let down = taps_from(i64(i / p.out_width % p.out_height) * p.y_stride_i64, p.y_size_i64, p.y_dilation_i64, p.y_before_i64, p.height, p.y_after_i64);
    let along = taps_from(i64(i % p.out_width) * p.x_stride_i64, p.x_size_i64, p.x_dilation_i64, p.x_before_i64, p.width, p.x_after_i64);
    let manner = select(TOPPING, SUMMING, p.takes_mean != 0u);
    let start = select(lowest_{T}(), {T}(0), manner == SUMMING);
    var total = start;
    for (var y = 0u; y < down.inside; y++) {
        let row = input_row(plane * p.height + down.first + y * p.y_dilation);
        for (var first = 0u; first < along.inside; first += BATCH) {
            var part = start;
            for (var x = first; x < min(along.inside, first + BATCH); x++) {
                part = combined(part, input_get_{T}(row, along.first + x * p.x_dilation), manner);
            }
            total = combined(total, part, manner);
        }
    }
    let inside = vec2(i64(down.inside), i64(along.inside));
    if manner == SUMMING { total = averaged_{T}(total, select(vec2(down.padded, along.padded), inside, p.exclude_padding != 0u)); }
    if (manner == TOPPING) & any(inside == vec2(0li)) { output_set_f32(i, lowest_f32()); } else { output_set_{T}(i, total); }
}
