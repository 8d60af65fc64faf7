// Checks indices, since a fault would cost the whole device. The first kernel of a program to meet a bad one writes
// its ticket and that index to the report that the host reads.

// The index counted from the start, or -1.
INLINE i64 checked(const Arguments& p, i64 index) {
    if (index < p.length && index >= (p.indices.dtype() == U64 ? 0 : -p.length)) return index < 0 ? index + p.length : index;
    if (atomicCAS(p.report, 0ull, p.ticket) == 0) p.report[1] = index;
    return -1;
}
