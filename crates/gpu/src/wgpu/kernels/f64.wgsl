// IEEE 754's double arithmetic, correctly rounded, in integers.

const SIGN = 0x8000000000000000lu;
const INFINITY = 0x7FF0000000000000lu;
const TWO = 0x4000000000000000lu;
const ONE = 0x3FF0000000000000lu;
const HALF = 0x3FE0000000000000lu;
const QUARTER = 0x3FD0000000000000lu;

// The mantissa's last bit may be a sticky bit, which is set if any lower bits were dropped.
fn rounded(negative: bool, exponent: i32, mantissa: u64) -> f64 {
    return packed(Parts(negative, false, exponent, mantissa), BINARY64, false);
}

fn whole_f64(n: i32) -> f64 { return rounded(n < 0, 0, u64(u32(abs(n)))); }

fn times_two_to_f64(x: f64, exponent: i32) -> f64 {
    let parts = parts_f64(x);
    return select(x, rounded(parts.negative, parts.exponent + exponent, parts.mantissa), is_bounded_f64(x));
}

fn add_f64(a: f64, b: f64) -> f64 {
    let is_swapped = size_f64(a) < size_f64(b);
    let first = select(a, b, is_swapped);
    if !is_bounded_f64(first) { return select(first, nan_f64(), a == (b ^ SIGN)); }
    let large = parts_f64(first);
    let small = parts_f64(select(b, a, is_swapped));
    let shift = u32(min(large.exponent - small.exponent, 63));
    let kept = (small.mantissa << 10u) >> shift;
    let term = kept | u64((kept << shift) != (small.mantissa << 10u));
    let sum = (large.mantissa << 10u) + flipped_u64(term, large.negative != small.negative);
    return rounded(large.negative & (small.negative | (sum != 0lu)), large.exponent - 10, sum);
}

fn high_product(a: u64, b: u64) -> u64 {
    let low = vec2(a, b) & vec2(0xFFFFFFFFlu);
    let high = vec2(a >> 32u, b >> 32u);
    let first = high.x * low.y + ((low.x * low.y) >> 32u);
    let second = low.x * high.y + (first & 0xFFFFFFFFlu);
    return high.x * high.y + (first >> 32u) + (second >> 32u);
}

// Infinity needs no special case, because its exponent overflows anyway.
fn multiply_f64(a: f64, b: f64) -> f64 {
    let left = aligned(parts_f64(a), 63u);
    let right = aligned(parts_f64(b), 63u);
    let mantissa = high_product(left.mantissa, right.mantissa) | u64(left.mantissa * right.mantissa != 0lu);
    let is_nan = left.is_nan | right.is_nan | ((mantissa == 0lu) & !(is_bounded_f64(a) & is_bounded_f64(b)));
    return packed(Parts(left.negative != right.negative, is_nan, left.exponent + right.exponent + 64, mantissa), BINARY64, false);
}

fn divide_f64(a: f64, b: f64) -> f64 {
    let negative = has_minus_f64(a ^ b);
    let is_alike = size_f64(a) == size_f64(b);
    if !are_ordered_f64(a, b) | (is_alike & !(is_true_f64(a) & is_bounded_f64(a))) { return nan_f64(); }
    if !is_true_f64(b) { return flipped_f64(INFINITY, negative); }
    let above = aligned(parts_f64(a), 52u);
    let below = aligned(parts_f64(b), 52u);
    var quotient = 0lu;
    var rest = above.mantissa;
    for (var done = 0; done < 55; done += 11) {
        let digit = (rest << 11u) / below.mantissa;
        rest = (rest << 11u) - digit * below.mantissa;
        quotient = (quotient << 11u) + digit;
    }
    return rounded(negative, above.exponent - below.exponent - 56, (quotient << 1u) | u64(rest != 0lu));
}

fn over_f64(a: f64, b: f64) -> f64 { return divide_f64(a, b); }

fn sqrt_f64(x: f64) -> f64 {
    if is_less_f64(x, 0lu) { return nan_f64(); }
    if !is_true_f64(x) | !is_bounded_f64(x) { return x; }
    let parts = aligned(parts_f64(x), 62u);
    var digits = parts.mantissa << u32(parts.exponent & 1);
    var root = 0lu;
    var rest = 0lu;
    for (var done = 0; done < 55; done++) {
        rest = (rest << 2u) | (digits >> 62u);
        digits <<= 2u;
        let trial = (root << 2u) | 1lu;
        root = (root << 1u) | u64(rest >= trial);
        rest -= select(0lu, trial, rest >= trial);
    }
    return rounded(false, (parts.exponent >> 1u) - 24, (root << 1u) | u64(rest != 0lu));
}

// The remainder of truncating division, which is exact.
fn rest_f64(a: f64, b: f64) -> f64 {
    if !is_bounded_f64(a) | is_nan_f64(b) | !is_true_f64(b) { return nan_f64(); }
    if size_f64(a) < size_f64(b) { return a; }
    let above = aligned(parts_f64(a), 52u);
    let below = aligned(parts_f64(b), 52u);
    var rest = above.mantissa;
    for (var left = above.exponent - below.exponent; left >= 0; left -= 11) {
        rest = (rest << u32(min(left, 11))) % below.mantissa;
    }
    return rounded(above.negative, below.exponent, rest);
}

fn floor_remainder_f64(a: f64, b: f64) -> f64 {
    let rest = rest_f64(a, b);
    if overshoots_f64(rest, b) { return add_f64(rest, b); }
    return with_sign_f64(rest, b);
}

fn floor_divide_f64(a: f64, b: f64) -> f64 {
    let rest = rest_f64(a, b);
    let toward_zero = rint_f64(divide_f64(select(a, subtract_f64(a, rest), is_true_f64(b)), b));
    return with_sign_f64(subtract_f64(toward_zero, truth_f64(overshoots_f64(rest, b))), a ^ b);
}

// The fractional bits of x, for x of at least 1.
fn fraction_bits(x: f64) -> u64 { return 0xFFFFFFFFFFFFFlu >> u32(min((size_f64(x) - ONE) >> 52u, 52lu)); }

fn floor_f64(x: f64) -> f64 {
    if size_f64(x) < ONE { return with_sign_f64(truth_f64(is_less_f64(x, 0lu)), x); }
    return (x + select(0lu, fraction_bits(x), has_minus_f64(x))) & ~fraction_bits(x);
}

fn rint_f64(x: f64) -> f64 {
    if size_f64(x) < ONE { return with_sign_f64(truth_f64(size_f64(x) > HALF), x); }
    let fraction = fraction_bits(x);
    return (x + ((fraction + u64((x & (fraction + 1lu)) != 0lu)) >> 1u) * u64(fraction != 0lu)) & ~fraction;
}
