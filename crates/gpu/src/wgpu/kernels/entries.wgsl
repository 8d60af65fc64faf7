// The entries that are sorted. Only fillers, which come last, are equal to each other, so every sorting algorithm
// gives the same order.

struct Entry { key: u64, index: u32 }

const FILLER = Entry(~0lu, ~0u);

fn precedes(a: Entry, b: Entry) -> bool { return select(a.key < b.key, a.index < b.index, a.key == b.key); }

// An integer key that sorts as the value does. NaN is the largest, and -0 equals 0.
fn key_of_u64(x: u64) -> u64 { return x; }
fn key_of_{N}(x: {N}) -> u64 { return select(u64(i64(rank_{N}(x))) ^ SIGN, ~0lu, is_nan_{N}(x)); }

fn {V}_entry(nth: u32) -> Entry { return Entry({V}_bits(2u * nth), {V}_word(4u * nth + 2u)); }

fn {V}_set_entry(nth: u32, entry: Entry) {
    {V}_set_bits(2u * nth, entry.key);
    {V}_set_word(4u * nth + 2u, entry.index);
}
