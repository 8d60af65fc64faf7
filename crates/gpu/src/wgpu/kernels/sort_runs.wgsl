// A block finds the best `kept` entries of one segment, in order. Once it has that many, only an entry
// that beats the last of them goes into its buffer, so a long segment is mostly just read.

const CAPACITY = {CAPACITY}u;
const ROUND = CAPACITY / 2u;

// Separate arrays, because an array of padded structs would not fit in workgroup memory.
var<workgroup> keys: array<u64, CAPACITY>;
var<workgroup> places: array<u32, CAPACITY>;
var<workgroup> filled: atomic<u32>;

fn buffered(nth: u32) -> Entry { return Entry(keys[nth], places[nth]); }

fn set_buffered(nth: u32, entry: Entry) {
    keys[nth] = entry.key;
    places[nth] = entry.index;
}

// Sorts the buffer and fills it up to `least` entries. Every thread of the block must call this.
fn bitonic_sort(count: u32, least: u32) {
    var size = 1u;
    while size < count { size *= 2u; }
    for (var i = count + thread; i < max(size, least); i += THREADS) { set_buffered(i, FILLER); }
    workgroupBarrier();
    for (var sorted = 2u; sorted <= size; sorted *= 2u) {
        for (var distance = sorted / 2u; distance > 0u; distance /= 2u) {
            for (var pair = thread; pair < size / 2u; pair += THREADS) {
                let low = 2u * pair - (pair & (distance - 1u));
                let a = buffered(low);
                let b = buffered(low + distance);
                if precedes(b, a) == ((low & sorted) == 0u) {
                    set_buffered(low, b);
                    set_buffered(low + distance, a);
                }
            }
            workgroupBarrier();
        }
    }
}

fn run(block: u32) {
    let line = block / p.segments;
    let start = block % p.segments * p.span;
    let end = min(p.length, start + p.span);
    let rows = vec2(input_row(line), mask_row(line));
    var bar = FILLER;
    if thread == 0u { atomicStore(&filled, 0u); }
    workgroupBarrier();
    for (var first = start; first < end; first += ROUND) {
        for (var j = first + thread; j < min(end, first + ROUND); j += THREADS) {
            let key = key_of_{T}(input_get_{T}(rows.x, j));
            let entry = Entry(select(key, ~key, p.descending != 0u), j);
            if precedes(entry, bar) && (!mask_is_present || mask_get_i64(rows.y, j) != 0li) {
                set_buffered(atomicAdd(&filled, 1u), entry);
            }
        }
        let count = workgroupUniformLoad(&filled);
        if (count <= ROUND) & (first + ROUND < end) { continue; }
        if thread == 0u { atomicStore(&filled, p.kept); }
        bitonic_sort(count, p.kept);
        bar = buffered(p.kept - 1u);
    }
    for (var i = thread; i < p.kept; i += THREADS) { runs_set_entry(block * p.kept + i, buffered(i)); }
}
