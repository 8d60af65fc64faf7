// Views whose dtype is an argument, so that one variant serves f16, bf16 and f32, or bool and the integers.

const SIGNED = 1u << 16u;
const BOOLEAN = 2u << 16u;
const BRAIN = 4u << 16u;

fn {V}_size() -> u32 { return arguments[{AT}].y & 0xFFFFu; }
fn {V}_has(flag: u32) -> bool { return (arguments[{AT}].y & flag) != 0u; }

// The element's first word, with its neighbours' bits above it.
fn {V}_low_bits(at: u32) -> u32 {
    let byte = at * {V}_size();
    return {V}_word(byte / 4u) >> (byte % 4u * 8u);
}

fn {V}_from_floats_{N}(at: u32) -> {N} {
    let bits = {V}_low_bits(at);
    let half = select(widened(bits & 0xFFFFu, BINARY16), float(bits << 16u), {V}_has(BRAIN));
    return {N}_of_f32(select(half, float(bits), {V}_size() == 4u));
}

fn {V}_from_wholes_{N}(at: u32) -> {N} {
    var high = 0u;
    if {V}_size() == 8u { high = {V}_word(2u * at + 1u); }
    let unused = 64u - 8u * {V}_size();
    let raised = joined({V}_low_bits(at), high) << unused;
    let whole = select(i64(raised >> unused), i64(raised) >> unused, {V}_has(SIGNED));
    return {N}_of_i64(select(whole, i64(whole != 0li), {V}_has(BOOLEAN)));
}

fn {V}_to_floats_{N}(x: {N}) -> u64 {
    var format = BINARY16;
    if {V}_has(BRAIN) { format = BRAIN16; }
    if {V}_size() == 4u { format = BINARY32; }
    return packed(parts_{N}(x), format, false);
}

fn {V}_to_floats_f32(x: f32) -> u64 { return select(select(to_f16_f32(x), to_bf16_f32(x), {V}_has(BRAIN)), to_f32_f32(x), {V}_size() == 4u); }
fn {V}_to_wholes_{N}(x: {N}) -> u64 { return select(to_whole_{N}(x, 8u * {V}_size(), {V}_has(SIGNED)), to_bool_{N}(x), {V}_has(BOOLEAN)); }

fn {V}_set_bits_in_any(at: u32, bits: u64) {
    let byte = at * {V}_size();
    if {V}_size() < 4u {
        {V}_set_field(byte, (1u << (8u * {V}_size())) - 1u, u32(bits));
    } else {
        {V}_set_word(byte / 4u, u32(bits));
        if {V}_size() == 8u { {V}_set_word(byte / 4u + 1u, u32(bits >> 32u)); }
    }
}
