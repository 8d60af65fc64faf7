// The functions of integers, and those that are written once for both f32 and f64. Results are NumPy's.

fn add_{I}(a: {I}, b: {I}) -> {I} { return {I}(u64(a) + u64(b)); }
fn multiply_{I}(a: {I}, b: {I}) -> {I} { return {I}(u64(a) * u64(b)); }
fn subtract_{N}(a: {N}, b: {N}) -> {N} { return add_{N}(a, negative_{N}(b)); }

// For the inner loops of templates, where an f32 may flush subnormals to 0.
fn times_{N}(a: {N}, b: {N}) -> {N} { return multiply_{N}(a, b); }
fn multiply_add_{N}(a: {N}, b: {N}, sum: {N}) -> {N} { return add_{N}(multiply_{N}(a, b), sum); }

fn four_multiply_adds_{N}(a: vec4<{N}>, b: {N}, sums: vec4<{N}>) -> vec4<{N}> {
    var results = sums;
    for (var i = 0u; i < 4u; i++) { results[i] = multiply_add_{N}(a[i], b, results[i]); }
    return results;
}

// Whether truncating division and floor division give different results.
fn overshoots_{N}(rest: {N}, divisor: {N}) -> bool {
    return is_true_{N}(rest) & !is_nan_{N}(rest) & (has_minus_{N}(rest) != has_minus_{N}(divisor));
}

// Works on magnitudes, since drivers differ on a negative operand of %.
fn rest_{I}(a: {I}, b: {I}) -> {I} {
    return flipped_{I}({I}(u64(magnitude_{I}(a)) % max(u64(magnitude_{I}(b)), 1lu)), has_minus_{I}(a));
}

fn floor_remainder_{I}(a: {I}, b: {I}) -> {I} {
    let rest = rest_{I}(a, b);
    return select(rest, add_{I}(rest, b), overshoots_{I}(rest, b));
}

fn floor_divide_{I}(a: {I}, b: {I}) -> {I} {
    if b == 0 { return {I}(0); }
    let size = {I}(u64(magnitude_{I}(a)) / u64(magnitude_{I}(b)));
    return flipped_{I}(size, has_minus_{I}(a) != has_minus_{I}(b)) - {I}(overshoots_{I}(rest_{I}(a, b), b));
}

fn by_squaring_{N}(a: {N}, exponent: u64) -> {N} {
    var result = one_{N}();
    var base = a;
    for (var rest = exponent; rest != 0lu; rest >>= 1u) {
        if (rest & 1lu) != 0lu { result = multiply_{N}(result, base); }
        base = multiply_{N}(base, base);
    }
    return result;
}

fn power_{I}(a: {I}, b: {I}) -> {I} {
    if has_minus_{I}(b) & (magnitude_{I}(a) != 1) { return {I}(0); }
    return by_squaring_{I}(a, u64(b));
}

fn power_{F}(a: {F}, b: {F}) -> {F} {
    let whole = u64_of_{F}(b);
    if (whole <= 16lu) & is_equal_{F}(floor_{F}(b), magnitude_{F}(b)) { return by_squaring_{F}(a, whole); }
    return {F}_of_f64(any_power(f64_of_{F}(a), f64_of_{F}(b)));
}

fn reciprocal_{F}(x: {F}) -> {F} { return divide_{F}(one_{F}(), x); }
fn rsqrt_{F}(x: {F}) -> {F} { return reciprocal_{F}(sqrt_{F}(x)); }
fn ceil_{F}(x: {F}) -> {F} { return negative_{F}(floor_{F}(negative_{F}(x))); }
fn silu_{F}(x: {F}) -> {F} { return gated_{F}(x, sigmoid_{F}(x)); }

// x * gate, for a gate that falls to 0 faster than x falls. So -infinity gives 0, not NaN.
fn gated_{F}(x: {F}, gate: {F}) -> {F} {
    return select(times_{F}(x, gate), negative_{F}({F}(0)), is_equal_{F}(x, lowest_{F}()));
}

// The exponent of the smallest normal number.
fn min_exponent_f32() -> i32 { return -126; }
fn min_exponent_f64() -> i32 { return -1022; }

// A divisor out of range is negative, and has been scaled down by the smallest normal number if it is below -2,
// or else up.
fn divide_by_wide_{F}(a: {F}, b: {F}) -> {F} {
    var dividend = a;
    if has_minus_{F}(b) { dividend = times_two_to_{F}(a, min_exponent_{F}() * select(-1, 1, is_less_{F}(b, whole_{F}(-2)))); }
    return divide_{F}(dividend, magnitude_{F}(b));
}

// The power of two at or below a finite x that is not 0.
fn exponent_of_{F}(x: {F}) -> i32 { return aligned(parts_{F}(x), 63u).exponent + 63; }

fn sigmoid_{F}(x: {F}) -> {F} {
    let small = exp_{F}(negative_{F}(magnitude_{F}(x)));
    return over_{F}(select(one_{F}(), small, has_minus_{F}(x)), add_{F}(one_{F}(), small));
}

fn tanh_{F}(x: {F}) -> {F} {
    let short = expm1_{F}(negative_{F}(magnitude_{F}(add_{F}(x, x))));
    return with_sign_{F}(over_{F}(short, add_{F}(short, whole_{F}(2))), x);
}

// The bits of 2/π, after 64 zeros.
const TWO_OVER_PI = array(
    0lu, 0xA2F9836E4E441529lu, 0xFC2757D1F534DDC0lu, 0xDB6295993C439041lu, 0xFE5163ABDEBBC561lu,
    0xB7246E3A424DD2E0lu, 0x06492EEA09D1921Clu, 0xFE1DEB1CB129A73Elu, 0xE88235F52EBB4484lu,
    0xE99C7026B45F7E41lu, 0x3991D639835339F4lu, 0x9C845F8BBDF9283Blu, 0x1FF897FFDE05980Flu,
    0xEF2F118B5A0A6D1Flu, 0x6D367ECF27CB09B7lu, 0x4F463F669E5FEA2Dlu, 0x7527BAC7EBE5F17Blu,
    0x3D0739F78A5292EAlu, 0x6BFB5FB11F8D5D08lu,
);

fn bits_of_two_over_pi(first: u32) -> u64 {
    return (TWO_OVER_PI[first / 64u] << (first % 64u)) | ((TWO_OVER_PI[first / 64u + 1u] >> 1u) >> (63u - first % 64u));
}

// The sine of |x| plus `ahead` quarter turns. The angle is reduced by an integer product, which is accurate however
// large x is.
fn sine_{F}(x: {F}, ahead: u32) -> {F} {
    var quarters = ahead;
    var angle = magnitude_{F}(x);
    if !is_bounded_{F}(x) { return nan_{F}(); }
    if is_less_{F}(one_{F}(), angle) {
        let parts = parts_{F}(x);
        let first = u32(parts.exponent + 62);
        let turn = parts.mantissa * bits_of_two_over_pi(first) + high_product(parts.mantissa, bits_of_two_over_pi(first + 64u));
        let nearest = (turn + (1lu << 61u)) >> 62u;
        quarters += u32(nearest);
        angle = radians_{F}(i64(turn - (nearest << 62u)));
    }
    return flipped_{F}(small_wave_{F}(angle, (quarters & 1u) != 0u), (quarters & 2u) != 0u);
}

fn sin_{F}(x: {F}) -> {F} { return flipped_{F}(sine_{F}(x, 0u), has_minus_{F}(x)); }
fn cos_{F}(x: {F}) -> {F} { return sine_{F}(x, 1u); }
