// a @ b.T where a has up to ROWS rows. 32 threads read one row of b, and multiply it with every row of a.

const ROWS = {ROWS}u;

fn run(block: u32) {
    let item = block * (THREADS / 32u) + thread / 32u;
    let is_busy = item < p.batches * p.columns;
    let first_row = item / p.columns * p.rows;
    let weights = b_row(item);
    var starts: array<u32, ROWS>;
    var sums: array<{T}, ROWS>;
    for (var i = 0u; i < ROWS; i++) { starts[i] = a_row(first_row + min(i, p.rows - 1u)); }
    for (var d = thread % 32u; is_busy & (d < p.depth); d += 32u) {
        let weight = b_get_{T}(weights, d);
        for (var i = 0u; i < ROWS; i++) { sums[i] = multiply_add_{T}(a_get_{T}(starts[i], d), weight, sums[i]); }
    }
    for (var i = 0u; i < p.rows; i++) {
        let sum = across(32u, sums[0], SUMMING);
        if is_busy & (thread % 32u == 0u) { finish(first_row + i, item % p.columns, sum); }
        // Indexing with a run-time value would keep the sums out of registers.
        for (var next = 1u; next < ROWS; next++) { sums[next - 1u] = sums[next]; }
    }
}
