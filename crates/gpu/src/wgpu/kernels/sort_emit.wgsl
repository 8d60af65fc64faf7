// Writes the indices in each line's final run, and copies the elements that they point to.

fn run(block: u32) {
    let i = block * THREADS + thread;
    let line = i / p.kept;
    if line >= p.lines { return; }
    let index = runs_entry(i).index;
    indices_put_i64(indices_row(line), i % p.kept, i64(i32(index)));
    if index == FILLER.index {
        values_put_f32(values_row(line), i % p.kept, p.worst_f32);
    } else if values_is_present {
        value_bits_put_i64(values_row(line), i % p.kept, input_bits_get_i64(input_bits_row(line), index));
    }
}
