// What sorting moves about. No two entries are equal but fillers, which come last, so every way of
// sorting them gives one order.

struct Entry { key: u64, index: u32 }

const FILLER = Entry(~0lu, ~0u);

fn precedes(a: Entry, b: Entry) -> bool { return select(a.key < b.key, a.index < b.index, a.key == b.key); }

// Keys rise as values do. NaN is the largest, and the two zeros are one.
fn key_of_u64(x: u64) -> u64 { return x; }
fn key_of_{N}(x: {N}) -> u64 { return select(u64(i64(rank_{N}(x))) ^ SIGN, ~0lu, is_nan_{N}(x)); }

fn {V}_entry(nth: u32) -> Entry { return Entry({V}_bits(2u * nth), {V}_word(4u * nth + 2u)); }

fn {V}_set_entry(nth: u32, entry: Entry) {
    {V}_set_bits(2u * nth, entry.key);
    {V}_set_word(4u * nth + 2u, entry.index);
}
