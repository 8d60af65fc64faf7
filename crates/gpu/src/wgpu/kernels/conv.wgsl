// Convolution as a product of one group's filters with patches that are never stored (implicit im2col). A column is
// one pixel of one image.

var<private> own_group: u32;

fn pixels() -> u32 { return p.out_height * p.out_width; }
fn taps() -> u32 { return p.y_size * p.x_size; }

fn line_start(side: u32, line: u32) -> u32 {
    if side == 0u { return weight_row(line); }
    return line;
}

fn line_element(side: u32, start: u32, d: u32) -> {T} {
    if side == 0u { return weight_get_{T}(start, d); }
    let pixel = start % pixels();
    let tap = d % taps();
    let y = i64(pixel / p.out_width) * p.y_stride_i64 + i64(tap / p.x_size) * p.y_dilation_i64 - p.y_before_i64;
    let x = i64(pixel % p.out_width) * p.x_stride_i64 + i64(tap % p.x_size) * p.x_dilation_i64 - p.x_before_i64;
    if (u64(y) >= u64(p.height)) | (u64(x) >= u64(p.width)) { return {T}(0); }
    let plane = (start / pixels() * p.groups + own_group) * p.channels + d / taps();
    return input_get_{T}(input_row(plane * p.height + u32(y)), u32(x));
}

fn deliver(place: vec2<u32>, sum: {T}) { finish(place.y / pixels() * p.groups * p.filters + place.x, place.y % pixels(), sum); }

fn run(block: u32) {
    let columns = p.images * pixels();
    let down = pieces(p.filters, TILE);
    let along = pieces(columns, TILE);
    let top = block % down * TILE;
    own_group = block / down / along;
    let corner = vec2(own_group * p.filters + top, block / down % along * TILE);
    let wanted = vec2(p.filters - top, columns - corner.y);
    let filters = source(0u, corner.x, wanted.x, true);
    let patches = source(1u, corner.y, wanted.y, false);
    deliver_all(product(filters, patches, p.channels * taps(), wanted), corner, wanted);
}
