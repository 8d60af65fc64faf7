// Writes `evaluate(i)`, which the host generates, for each element. A thread computes EACH elements before it
// writes any, so that their loads are in flight together.

const EACH = {EACH}u;
// If consecutive elements fill a word, one thread takes them all, and writes the word at once.
const TOGETHER = min(EACH, output_in_a_word);

fn run(block: u32) {
    saturates = p.saturate != 0u;
    let first = block * THREADS * EACH + thread * TOGETHER;
    if first >= p.count { return; }
    var found: array<u64, EACH>;
    for (var nth = 0u; nth < EACH; nth++) {
        let i = first + nth / TOGETHER * TOGETHER * THREADS + nth % TOGETHER;
        found[nth] = output_encoded_{T}(evaluate(select(first, i, i < p.count)));
    }
    for (var nth = 0u; nth < EACH; nth += TOGETHER) {
        let i = first + nth * THREADS;
        if (TOGETHER > 1u) & (i + TOGETHER <= p.count) {
            var word = 0u;
            for (var k = 0u; k < TOGETHER; k++) { word = insertBits(word, u32(found[nth + k]), 32u / TOGETHER * k, 32u / TOGETHER); }
            output_set_word((output_offset() + i) / TOGETHER, word);
        } else {
            for (var k = 0u; k < TOGETHER; k++) {
                if i + k < p.count { output_set_bits(output_offset() + output_inner(i + k), found[nth + k]); }
            }
        }
    }
}
