// Decodes one element of a dtype whose elements share bytes. Block layouts are GGUF's. A block starts at
// byte b, and the element is its jth.

fn {V}_from_blocks_{N}(at: u32) -> {N} { return {N}_of_f32({V}_{DTYPE}(at / {BLOCK_LENGTH}u * {BLOCK_BYTES}u, at % {BLOCK_LENGTH}u)); }

fn {V}_byte(at: u32) -> u32 { return u32({V}_bits_in_8(at)); }
fn {V}_signed_byte(at: u32) -> f32 { return f32(extractBits(i32({V}_byte(at)), 0u, 8u)); }
fn {V}_half(at: u32) -> f32 { return from_f16({V}_bits_in_16(at / 2u)); }

// Field j of an array of packed bit fields. The bytes come in spans. A span's first fields are in the lowest bits
// of each of its bytes, and its later fields in the higher bits.
fn {V}_field(plane: u32, width: u32, span: u32, j: u32) -> i32 {
    let in_a_byte = 8u / width;
    return i32(extractBits({V}_byte(plane + j / (span * in_a_byte) * span + j % span), j / span % in_a_byte * width, width));
}

// The scale (0) or the offset (1) of a group of q4_k or q5_k.
fn {V}_six_bits(b: u32, group: u32, which: u32) -> f32 {
    let first = {V}_byte(b + 4u + 4u * which + group % 4u);
    let scattered = extractBits({V}_byte(b + 8u + group), 4u * which, 4u) | ((first >> 6u) << 4u);
    return {V}_half(b + 2u * which) * f32(select(scattered, first & 63u, group < 4u));
}

fn {V}_f4e2m1fn(b: u32, j: u32) -> f32 { return widened(u32({V}_field(b, 4u, 1u, j)), E2M1); }
fn {V}_q4_0(b: u32, j: u32) -> f32 { return {V}_half(b) * f32({V}_field(b + 2u, 4u, 16u, j) - 8); }
fn {V}_q4_1(b: u32, j: u32) -> f32 { return {V}_half(b) * f32({V}_field(b + 4u, 4u, 16u, j)) + {V}_half(b + 2u); }
fn {V}_five_bits(plane: u32, j: u32) -> i32 { return {V}_field(plane + 4u, 4u, 16u, j) + 16 * {V}_field(plane, 1u, 1u, j); }
fn {V}_q5_0(b: u32, j: u32) -> f32 { return {V}_half(b) * f32({V}_five_bits(b + 2u, j) - 16); }
fn {V}_q5_1(b: u32, j: u32) -> f32 { return {V}_half(b) * f32({V}_five_bits(b + 4u, j)) + {V}_half(b + 2u); }
fn {V}_q8_0(b: u32, j: u32) -> f32 { return {V}_half(b) * {V}_signed_byte(b + 2u + j); }
fn {V}_q8_1(b: u32, j: u32) -> f32 { return {V}_half(b) * {V}_signed_byte(b + 4u + j); }
fn {V}_q8_k(b: u32, j: u32) -> f32 { return float({V}_word(b / 4u)) * {V}_signed_byte(b + 4u + j); }

fn {V}_q2_k(b: u32, j: u32) -> f32 {
    let steps = {V}_byte(b + j / 16u);
    return {V}_half(b + 80u) * f32(i32(steps & 15u) * {V}_field(b + 16u, 2u, 32u, j)) - {V}_half(b + 82u) * f32(steps >> 4u);
}

fn {V}_q3_k(b: u32, j: u32) -> f32 {
    let steps = {V}_field(b + 96u, 4u, 8u, j / 16u) + 16 * {V}_field(b + 104u, 2u, 4u, j / 16u);
    return {V}_half(b + 108u) * f32(steps - 32) * f32({V}_field(b + 32u, 2u, 32u, j) + 4 * {V}_field(b, 1u, 32u, j) - 4);
}

fn {V}_q4_k(b: u32, j: u32) -> f32 {
    return {V}_six_bits(b, j / 32u, 0u) * f32({V}_field(b + 16u, 4u, 32u, j)) - {V}_six_bits(b, j / 32u, 1u);
}

fn {V}_q5_k(b: u32, j: u32) -> f32 {
    let code = {V}_field(b + 48u, 4u, 32u, j) + 16 * {V}_field(b + 16u, 1u, 32u, j);
    return {V}_six_bits(b, j / 32u, 0u) * f32(code) - {V}_six_bits(b, j / 32u, 1u);
}

fn {V}_q6_k(b: u32, j: u32) -> f32 {
    let code = {V}_field(b, 4u, 64u, j) + 16 * {V}_field(b + 128u, 2u, 32u, j);
    return {V}_half(b + 208u) * {V}_signed_byte(b + 192u + j / 16u) * f32(code - 32);
}
