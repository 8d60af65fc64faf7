// The entries that are sorted. Only fillers, which come last, are equal to each other, so every sorting algorithm
// gives the same order.

struct alignas(16) Entry {
    u64 key;
    i64 index;

    INLINE bool operator<(const Entry& other) const { return key != other.key ? key < other.key : u64(index) < u64(other.index); }
};

INLINE Entry filler() { return {~0ull, -1}; }

// An integer key that sorts as the value does. NaN is the largest, and -0 equals 0.
INLINE u64 key_of(u64 x) { return x; }
INLINE u64 key_of(i64 x) { return u64(x) ^ 1ull << 63; }

INLINE u64 key_of(f64 x) {
    u64 bits = __double_as_longlong(x + 0.0);
    return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}
