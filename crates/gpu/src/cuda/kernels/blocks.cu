// Decodes one element of a dtype whose elements share bytes. Block layouts are GGUF's.

// Field j of an array of packed bit fields. The bytes come in spans. A span's first fields are in the lowest bits
// of each of its bytes, and its later fields in the higher bits.
template <u32 BITS, u32 SPAN> INLINE i32 field(const u8* plane, u32 j) {
    constexpr u32 IN_A_BYTE = 8 / BITS;
    return plane[j / (SPAN * IN_A_BYTE) * SPAN + j % SPAN] >> (j / SPAN % IN_A_BYTE * BITS) & ((1 << BITS) - 1);
}

INLINE f32 half_at(const u8* bytes) { return from_f16(*(const u16*)bytes); }

// The scale (0) or the offset (1) of a group of q4_k or q5_k.
INLINE f32 six_bits(const u8* packed, u32 group, u32 which) {
    u32 first = packed[4 * which + group % 4];
    return group < 4 ? first & 63 : (packed[4 + group] >> 4 * which & 15) | first >> 6 << 4;
}

template <int DTYPE> INLINE f32 decode(const u8* b, u32 j) {
    if constexpr (DTYPE == F4E2M1FN) return E2M1::decode(field<4, 1>(b, j));
    else if constexpr (DTYPE == Q4_0) return half_at(b) * f32(field<4, 16>(b + 2, j) - 8);
    else if constexpr (DTYPE == Q4_1) return half_at(b) * f32(field<4, 16>(b + 4, j)) + half_at(b + 2);
    else if constexpr (DTYPE == Q5_0) return half_at(b) * f32((field<4, 16>(b + 6, j) | field<1, 1>(b + 2, j) << 4) - 16);
    else if constexpr (DTYPE == Q5_1) return half_at(b) * f32(field<4, 16>(b + 8, j) | field<1, 1>(b + 4, j) << 4) + half_at(b + 2);
    else if constexpr (DTYPE == Q8_0) return half_at(b) * f32(i8(b[2 + j]));
    else if constexpr (DTYPE == Q8_1) return half_at(b) * f32(i8(b[4 + j]));
    else if constexpr (DTYPE == Q8_K) return *(const f32*)b * f32(i8(b[4 + j]));
    else if constexpr (DTYPE == Q2_K) {
        f32 scale = half_at(b + 80) * f32(b[j / 16] & 15), offset = half_at(b + 82) * f32(b[j / 16] >> 4);
        return scale * f32(field<2, 32>(b + 16, j)) - offset;
    } else if constexpr (DTYPE == Q3_K) {
        i32 step = field<4, 8>(b + 96, j / 16) | field<2, 4>(b + 104, j / 16) << 4;
        return half_at(b + 108) * f32(step - 32) * f32((field<2, 32>(b + 32, j) | field<1, 32>(b, j) << 2) - 4);
    } else if constexpr (DTYPE == Q6_K) {
        i32 code = field<4, 64>(b, j) | field<2, 32>(b + 128, j) << 4;
        return half_at(b + 208) * f32(i8(b[192 + j / 16])) * f32(code - 32);
    } else {
        static_assert(DTYPE == Q4_K || DTYPE == Q5_K);
        i32 code = DTYPE == Q4_K ? field<4, 32>(b + 16, j) : field<4, 32>(b + 48, j) | field<1, 32>(b + 16, j) << 4;
        return half_at(b) * six_bits(b + 4, j / 32, 0) * f32(code) - half_at(b + 2) * six_bits(b + 4, j / 32, 1);
    }
}
