// Picks each element from a table.

fn run(block: u32) {
    let i = block * THREADS + thread;
    if i >= p.count { return; }
    let index = checked(indices_at_i64(i));
    var bits = 0li;
    if index != OUTSIDE { bits = table_get_i64(table_offset() + index * p.stride, i); }
    output_set_i64(i, bits);
}
