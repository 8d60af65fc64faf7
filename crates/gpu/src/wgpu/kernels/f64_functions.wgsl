// The elementary functions of f64, as series.

const LN_2 = 0x3FE62E42FEFA39EFlu;
// ln 2 in two parts: a high part with enough trailing zeros that its multiples are exact, and the rest.
const LN_2_HIGH = 0x3FE62E42FEE00000lu;
const LN_2_LOW = 0x3DEA39EF35793C76lu;
const LOG2_E = 0x3FF71547652B82FElu;
const ROOT_2 = 0x3FF6A09E667F3BCDlu;
const ROOT_HALF = 0x3FE6A09E667F3BCDlu;
const HALF_PI = 0x3FF921FB54442D18lu;
const INVERSE_ROOT_PI = 0x3FE20DD750429B6Dlu;
const TWO_AND_A_HALF = 0x4004000000000000lu;
const EIGHT_HUNDRED = 0x4089000000000000lu;
// √(8/π) and 0.044715.
const GELU_LINEAR = 0x3FF9884533D43651lu;
const GELU_CUBIC = 0x3FA6E4E26D4801F7lu;

// The first term is 1. Term k is the one before times x, times a ratio of two polynomials in k.
fn series(x: f64, terms: i32, above: vec2<i32>, below: vec3<i32>) -> f64 {
    var sum = ONE;
    for (var k = terms; k > 0; k--) {
        let ratio = divide_f64(whole_f64(above.x + k * above.y), whole_f64(below.x + k * (below.y + k * below.z)));
        sum = multiply_add_f64(multiply_f64(x, ratio), sum, ONE);
    }
    return sum;
}

fn small_expm1(x: f64) -> f64 { return multiply_f64(x, series(x, 14, vec2(1, 0), vec3(1, 1, 0))); }

fn exp_f64(x: f64) -> f64 {
    if is_nan_f64(x) { return x; }
    let held = with_sign_f64(min(size_f64(x), EIGHT_HUNDRED), x);
    let doublings = rint_f64(multiply_f64(held, LOG2_E));
    let rest = multiply_add_f64(doublings, LN_2_LOW ^ SIGN, multiply_add_f64(doublings, LN_2_HIGH ^ SIGN, held));
    let near_one = parts_f64(add_f64(ONE, small_expm1(rest)));
    return rounded(false, near_one.exponent + i32(i64_of_f64(doublings)), near_one.mantissa);
}

fn share_f64(x: f64) -> f64 { return exp_f64(x); }

fn expm1_f64(x: f64) -> f64 {
    if size_f64(x) < QUARTER { return small_expm1(x); }
    return subtract_f64(exp_f64(x), ONE);
}

// log(1 + x), for x from √½ - 1 to √2 - 1.
fn log_near_one_f64(x: f64) -> f64 {
    let twice = divide_f64(x, multiply_add_f64(x, HALF, ONE));
    return multiply_f64(twice, series(multiply_f64(twice, twice), 11, vec2(-1, 2), vec3(4, 8, 0)));
}

fn log_f64(x: f64) -> f64 {
    if !is_true_f64(x) { return lowest_f64(); }
    if has_minus_f64(x) { return nan_f64(); }
    if !is_bounded_f64(x) { return x; }
    let parts = aligned(parts_f64(x), 52u);
    let is_high = (parts.mantissa | ONE) > ROOT_2;
    let fraction = (parts.mantissa | ONE) - (u64(is_high) << 52u);
    return multiply_add_f64(whole_f64(parts.exponent + 52 + i32(is_high)), LN_2, log_near_one_f64(subtract_f64(fraction, ONE)));
}

fn log1p_f64(x: f64) -> f64 {
    if size_f64(x) < QUARTER { return log_near_one_f64(x); }
    return log_f64(add_f64(ONE, x));
}

// C's pow, for any b but 0.
fn any_power(a: f64, b: f64) -> f64 {
    if a == ONE { return ONE; }
    let is_whole = floor_f64(b) == b;
    if is_nan_f64(b) | (is_less_f64(a, 0lu) & is_bounded_f64(a) & !is_whole) { return nan_f64(); }
    let parts = parts_f64(b);
    let is_odd = is_whole & (parts.exponent <= 0) & (((parts.mantissa >> u32(min(-parts.exponent, 63))) & 1lu) != 0lu);
    let size = exp_f64(multiply_f64(b, log_f64(size_f64(a))));
    return flipped_f64(select(size, ONE, size_f64(a) == ONE), has_minus_f64(a) & is_odd);
}

// The angle is fixed-point: 2^62 is a quarter turn.
fn radians_f64(turn: i64) -> f64 { return multiply_f64(rounded(turn < 0li, -62, u64(abs(turn))), HALF_PI); }

// For x up to 1.
fn small_wave_f64(x: f64, is_cosine: bool) -> f64 {
    let sum = series(multiply_f64(x, x), 9, vec2(-1, 0), vec3(0, select(2, -2, is_cosine), 4));
    return multiply_f64(select(x, ONE, is_cosine), sum);
}

// erf(|x|) and erfc(|x|), from a series for the first or a continued fraction for the second.
fn error_functions(x: f64) -> vec2<f64> {
    let size = size_f64(x);
    let square = multiply_f64(x, x);
    let is_near = size < TWO_AND_A_HALF;
    var factor = size;
    if is_near {
        factor = multiply_f64(add_f64(size, size), series(square, 40, vec2(2, 0), vec3(1, 2, 0)));
    } else {
        for (var k = 40; k >= 0; k--) {
            let share = divide_f64(select(rounded(false, -1, u64(k)), ONE, k == 0), factor);
            factor = select(add_f64(size, share), share, k == 0);
        }
    }
    let found = multiply_f64(multiply_f64(factor, INVERSE_ROOT_PI), exp_f64(square ^ SIGN));
    let pair = vec2(found, subtract_f64(ONE, found));
    return select(pair.yx, pair, is_near);
}

fn erf_f64(x: f64) -> f64 { return with_sign_f64(error_functions(x).x, x); }

fn gelu_f64(x: f64) -> f64 {
    let found = error_functions(multiply_f64(x, ROOT_HALF));
    return gated_f64(multiply_f64(x, HALF), select(add_f64(ONE, found.x), found.y, has_minus_f64(x)));
}

fn gelu_tanh_f64(x: f64) -> f64 {
    let cubic = multiply_add_f64(multiply_f64(x, x), GELU_CUBIC, ONE);
    return gated_f64(x, sigmoid_f64(multiply_f64(multiply_f64(x, GELU_LINEAR), cubic)));
}
