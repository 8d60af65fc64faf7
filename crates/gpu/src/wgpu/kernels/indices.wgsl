// Checks indices. The first kernel of a program to meet a bad one writes its ticket and that index to the report
// that the host reads.

@group(0) @binding(1) var<storage, read_write> report: array<atomic<u32>, 5>;

const OUTSIDE = ~0u;

// The index counted from the start, or OUTSIDE.
fn checked(index: i64) -> u32 {
    let forward = u64(index) + select(0lu, u64(p.length), indices_is_signed & (index < 0li));
    if forward < u64(p.length) { return u32(forward); }
    if atomicExchange(&report[4], 1u) == 0u {
        atomicStore(&report[0], p.ticket);
        atomicStore(&report[2], u32(index));
        atomicStore(&report[3], u32(index >> 32u));
    }
    return OUTSIDE;
}
