// a @ b.T for any dtypes and strides, with one block for each tile. Narrow weights are decoded as they are fetched.

const SIDE = {SIDE}u;
const SPAN = SIDE / 64u;

fn line_start(side: u32, line: u32) -> u32 {
    if side == 0u { return a_row(line); }
    return b_row(line);
}

fn line_element(side: u32, start: u32, d: u32) -> {T} {
    if side == 0u { return a_get_{T}(start, d); }
    return b_get_{T}(start, d);
}

fn deliver(place: vec2<u32>, sum: {T}) { finish(place.x, place.y, sum); }

fn run(block: u32) {
    let down = pieces(p.rows, SIDE);
    let along = pieces(p.columns, SIDE);
    let top = block % down * SIDE;
    let left = block / down % along * SIDE;
    let batch = block / down / along;
    let wanted = vec2(p.rows - top, p.columns - left);
    let a = source(0u, batch * p.rows + top, wanted.x, p.a_along != 0u);
    let b = source(1u, batch * p.columns + left, wanted.y, p.b_along != 0u);
    deliver_all(product(a, b, p.depth, wanted), vec2(batch * p.rows + top, left), wanted);
}
