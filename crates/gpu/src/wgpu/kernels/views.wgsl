// How kernels read their numeric arguments, and their operands. Operands are rows and columns of any dtype, in
// buffers of 32-bit words. Positions count elements and wrap, so a negative stride is a large one.

fn {P}() -> u32 { return {NUMBER}; }
fn {P}_i64() -> i64 { return i64({P}_f64()); }
fn {P}_f64() -> f64 { return joined(arguments[{AT}].x, arguments[{AT}].y); }
fn {P}_f32() -> f32 { return float(arguments[{AT}].z); }

const {V}_is_present = {IS_PRESENT};
const {V}_is_whole = {IS_WHOLE};
const {V}_is_signed = {IS_SIGNED};
const {V}_in_a_word = {IN_A_WORD}u;

// Each axis is an argument with a size and a stride. The innermost is first.
fn walked(first: u32, last: u32, index: u32) -> u32 {
    var position = 0u;
    var rest = index;
    for (var nth = first; nth < last; nth++) {
        let axis = arguments[nth];
        let further = rest / axis.x;
        position += (rest - further * axis.x) * axis.y;
        rest = further;
    }
    return position + rest * arguments[last].y;
}

fn {V}_offset() -> u32 { return arguments[{AT}].x; }
fn {V}_row(index: u32) -> u32 { return {V}_offset() + {OUTER}; }
fn {V}_inner(index: u32) -> u32 { return {INNER}; }

// `start` is a row's position.
fn {V}_get_{N}(start: u32, column: u32) -> {N} { return {V}_from_{STORED}_{N}(start + {V}_inner(column)); }
fn {V}_put_{N}(start: u32, column: u32, x: {N}) { {V}_set_bits(start + {V}_inner(column), {V}_encoded_{N}(x)); }

// For a view of one row.
fn {V}_at_{N}(column: u32) -> {N} { return {V}_get_{N}({V}_offset(), column); }
fn {V}_set_{N}(column: u32, x: {N}) { {V}_put_{N}({V}_offset(), column, x); }

fn {V}_from_elements_{N}(at: u32) -> {N} { return {N}_of_{COMPUTE}(from_{DTYPE}({V}_bits(at))); }
fn {V}_from_absent_{N}(at: u32) -> {N} { return {N}(0); }
fn {V}_from_constant_{N}(at: u32) -> {N} { return {N}(joined(arguments[{AT}].x, arguments[{AT}].y)); }
fn {V}_from_constant_f32(at: u32) -> f32 { return float(arguments[{AT}].z); }

fn {V}_encoded_{N}(x: {N}) -> u64 { return {V}_to_{STORED}_{N}(x); }
fn {V}_to_elements_{N}(x: {N}) -> u64 { return to_{DTYPE}_{N}(x); }
fn {V}_to_absent_{N}(x: {N}) -> u64 { return 0lu; }

fn {V}_bits(at: u32) -> u64 { return {V}_bits_in_{WIDTH}(at); }
fn {V}_bits_in_8(at: u32) -> u64 { return u64(({V}_word(at / 4u) >> (at % 4u * 8u)) & 0xFFu); }
fn {V}_bits_in_16(at: u32) -> u64 { return u64(({V}_word(at / 2u) >> (at % 2u * 16u)) & 0xFFFFu); }
fn {V}_bits_in_32(at: u32) -> u64 { return u64({V}_word(at)); }
fn {V}_bits_in_64(at: u32) -> u64 { return joined({V}_word(2u * at), {V}_word(2u * at + 1u)); }

fn {V}_set_bits(at: u32, bits: u64) { {V}_set_bits_in_{WIDTH}(at, bits); }
fn {V}_set_bits_in_0(at: u32, bits: u64) {}
fn {V}_set_bits_in_8(at: u32, bits: u64) { {V}_set_field(at, 0xFFu, u32(bits)); }
fn {V}_set_bits_in_16(at: u32, bits: u64) { {V}_set_field(2u * at, 0xFFFFu, u32(bits)); }
fn {V}_set_bits_in_32(at: u32, bits: u64) { {V}_set_word(at, u32(bits)); }

fn {V}_set_bits_in_64(at: u32, bits: u64) {
    {V}_set_word(2u * at, u32(bits));
    {V}_set_word(2u * at + 1u, u32(bits >> 32u));
}

// Other threads may be writing the rest of the word.
fn {V}_set_field(byte: u32, mask: u32, bits: u32) {
    let first = byte % 4u * 8u;
    atomicXor(&{BUFFER}[byte / 4u], ({V}_word(byte / 4u) ^ (bits << first)) & (mask << first));
}

fn {V}_word(index: u32) -> u32 { return {V}_{ACCESS}_load(index); }
fn {V}_plain_load(index: u32) -> u32 { return {BUFFER}[index]; }
fn {V}_atomic_load(index: u32) -> u32 { return atomicLoad(&{BUFFER}[index]); }

fn {V}_set_word(index: u32, word: u32) { {V}_{ACCESS}_store(index, word); }
fn {V}_plain_store(index: u32, word: u32) { {BUFFER}[index] = word; }
fn {V}_atomic_store(index: u32, word: u32) { atomicStore(&{BUFFER}[index], word); }
