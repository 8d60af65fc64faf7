// The functions that expressions call, with NumPy's results. Integers wrap.

#define UNARY(name) template <class N> INLINE N name(N x)
#define BINARY(name) template <class N> INLINE N name(N a, N b)

BINARY(add) { if constexpr (is_float<N>) return a + b; else return u64(a) + u64(b); }
BINARY(subtract) { if constexpr (is_float<N>) return a - b; else return u64(a) - u64(b); }
BINARY(multiply) { if constexpr (is_float<N>) return a * b; else return u64(a) * u64(b); }
BINARY(divide) { return a / b; }
BINARY(maximum) { return a > b || a != a ? a : b; }
BINARY(minimum) { return a < b || a != a ? a : b; }
BINARY(equal) { return a == b; }
BINARY(not_equal) { return a != b; }
BINARY(less) { return a < b; }
BINARY(less_equal) { return a <= b; }
BINARY(both) { return a != 0 && b != 0; }
BINARY(either) { return a != 0 || b != 0; }
BINARY(only_one) { return (a != 0) != (b != 0); }

template <class N> constexpr N min_normal = sizeof(N) == 4 ? 0x1p-126 : 0x1p-1022;

// A divisor out of range is negative, and has been scaled down by min_normal if it is below -2, or else up.
BINARY(divide_by_wide) { return a * (b < -2 ? min_normal<N> : b < 0 ? 1 / min_normal<N> : 1) / fabs(b); }

template <class N> INLINE N choose(N condition, N a, N b) { return condition != 0 ? a : b; }

// Kernels are compiled without contraction, so this is the only place where a product is not rounded.
template <class N> INLINE N multiply_add(N a, N b, N sum) {
    if constexpr (is_float<N>) return fma(a, b, sum);
    else return add(multiply(a, b), sum);
}

template <class N> INLINE bool below_zero(N x) {
    if constexpr (is_signed<N>) return x < 0;
    else return false;
}

UNARY(negative) { if constexpr (is_float<N>) return -x; else return 0 - u64(x); }
UNARY(magnitude) { if constexpr (is_float<N>) return fabs(x); else return below_zero(x) ? negative(x) : x; }
UNARY(sign_of) { return x != x ? x : below_zero(x) ? N(-1) : N(x != 0); }
UNARY(is_finite) { if constexpr (is_float<N>) return fabs(x) < highest<N>(); else return 1; }
UNARY(square) { return x * x; }
UNARY(reciprocal) { return 1 / x; }

UNARY(sigmoid) {
    N small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// x * gate, for a gate that falls to 0 faster than x falls. So -infinity gives 0, not NaN.
template <class N> INLINE N gated(N x, N gate) { return (x == lowest<N>() ? -1 : x) * gate; }

UNARY(silu) { return gated(x, sigmoid(x)); }
UNARY(gelu) { return gated(N(0.5) * x, erfc(x * N(-0.70710678118654752440))); }
UNARY(gelu_tanh) { return gated(x, sigmoid(N(1.59576912160573071176) * x * (1 + N(0.044715) * x * x))); }

// Whether truncating division and floor division give different results.
template <class N> INLINE bool overshoots(N rest, N divisor) { return rest != 0 && below_zero(rest) != below_zero(divisor); }

BINARY(floor_remainder) {
    if constexpr (is_float<N>) {
        N rest = fmod(a, b);
        return rest == 0 ? copysign(N(0), b) : overshoots(rest, b) ? rest + b : rest;
    } else {
        N rest = b == 0 || (is_signed<N> && b == N(-1)) ? 0 : a % b;
        return overshoots(rest, b) ? rest + b : rest;
    }
}

BINARY(floor_divide) {
    if constexpr (is_float<N>) {
        if (b == 0) return a / b;
        f64 rest = fmod(f64(a), f64(b)), quotient = round((a - rest) / b) - overshoots(rest, f64(b));
        return quotient == 0 ? copysign(N(0), a / b) : N(quotient);
    } else {
        if (b == 0) return 0;
        return is_signed<N> && b == N(-1) ? negative(a) : a / b - overshoots(a % b, b);
    }
}

BINARY(power) {
    if constexpr (is_float<N>) return pow(a, b);
    else {
        if (below_zero(b) && a != 1 && a != N(-1)) return 0;
        u64 result = 1, base = a;
        for (u64 rest = b; rest; rest >>= 1, base *= base) result *= rest & 1 ? base : 1;
        return result;
    }
}
