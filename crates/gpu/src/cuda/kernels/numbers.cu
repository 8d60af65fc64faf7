// Number types, and conversions between them by `to_dtype`'s rules. NVRTC has no headers.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

#define INLINE __device__ __forceinline__

template <class N> constexpr bool is_float = N(0.5) != N(0);
template <class N> constexpr bool is_signed = N(-1) < N(1);

template <class N> INLINE N highest() {
    if constexpr (is_float<N>) return __uint_as_float(0x7F800000);
    else return N(~0ull >> (64 - 8 * sizeof(N) + is_signed<N>));
}

template <class N> INLINE N lowest() {
    if constexpr (is_float<N>) return -highest<N>();
    else return N(~highest<N>());
}

template <class To, class From> INLINE To cast(From x) {
    if constexpr (is_float<From> && !is_float<To>) {
        if (x != x) return 0;
        if (x <= From(lowest<To>())) return lowest<To>();
        if (x >= From(highest<To>())) return highest<To>();
    }
    return To(x);
}

// Rounding to odd records whether any bits were dropped, so that a second rounding to a narrower float gives what a
// single rounding would.
INLINE f32 odd(f32 x) { return x; }

INLINE f32 odd(f64 x) {
    f32 nearest = f32(x);
    if (nearest == x || x != x) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (fabs(f64(nearest)) > fabs(x))) | 1);
}

INLINE f32 odd(u64 x) { return odd(f64(x >> 53 ? (x >> 11 | ((x & 0x7FF) != 0)) << 11 : x)); }

INLINE f32 odd(i64 x) { return x < 0 ? -odd(0 - u64(x)) : odd(u64(x)); }

INLINE f32 from_f16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_f16(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE f32 from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

INLINE u16 to_bf16(f32 value) {
    u32 bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// A sign, an exponent and a mantissa. Codes past LAST_FINITE are infinity, if there is room for both, and NaN.
template <int EXPONENT, int MANTISSA, u32 LAST_FINITE, u32 NOT_A_NUMBER> struct SmallFloat {
    static constexpr int SIGN = EXPONENT + MANTISSA, DROPPED = 23 - MANTISSA;
    static constexpr u32 REBIAS = 128 - (1 << (EXPONENT - 1));

    static INLINE f32 subnormal_step() { return __uint_as_float((REBIAS + 1 - MANTISSA) << 23); }

    static INLINE f32 decode(u32 bits) {
        u32 code = bits & ((1 << SIGN) - 1), size = (code << DROPPED) + (REBIAS << 23);
        if (code >> MANTISSA == 0) size = __float_as_uint(f32(code) * subnormal_step());
        if (code > LAST_FINITE) size = code == LAST_FINITE + 1 && code != NOT_A_NUMBER ? 0x7F800000 : 0x7FC00000;
        return __uint_as_float(size | bits >> SIGN << 31);
    }

    static INLINE u8 encode(f32 value, bool saturate) {
        u32 sign = __float_as_uint(value) >> 31 << SIGN, size = __float_as_uint(value) & 0x7FFFFFFF;
        if (value != value) return sign | NOT_A_NUMBER;
        if (size >> 23 <= REBIAS) return sign | u32(rint(fabs(value) / subnormal_step()));
        u32 code = (size - (REBIAS << 23) + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
        return sign | min(code, LAST_FINITE + !saturate);
    }
};

using E2M1 = SmallFloat<2, 1, 0x7, 0x7>;
using E4M3 = SmallFloat<4, 3, 0x7E, 0x7F>;
using E5M2 = SmallFloat<5, 2, 0x7B, 0x7E>;
