//! The transforms of Winograd's F(4, 3), along one axis.
//!
//! They evaluate polynomials at 0, ±P, ±Q and infinity. The divisors that interpolation needs are
//! all in the output's transform, so that the weights' takes only six operations.

use pulp::Simd;

/// These points round several times less than the textbook's 1 and 2.
const P: f32 = 0.625;
const Q: f32 = 1.5;

/// `x * factor + addend`
#[inline(always)]
fn scale_add<S: Simd>(simd: S, x: S::f32s, factor: f32, addend: S::f32s) -> S::f32s {
    simd.mul_add_e_f32s(x, simd.splat_f32s(factor), addend)
}

#[inline(always)]
pub(super) fn of_inputs<S: Simd>(simd: S, d: [S::f32s; 6]) -> [S::f32s; 6] {
    let (product, sum) = (P * P * Q * Q, P * P + Q * Q);
    let even_p = scale_add(simd, d[2], -Q * Q, d[4]);
    let odd_p = scale_add(simd, d[1], -Q * Q, d[3]);
    let even_q = scale_add(simd, d[2], -P * P, d[4]);
    let odd_q = scale_add(simd, d[1], -P * P, d[3]);
    [
        scale_add(simd, d[0], product, scale_add(simd, d[2], -sum, d[4])),
        scale_add(simd, odd_p, P, even_p),
        scale_add(simd, odd_p, -P, even_p),
        scale_add(simd, odd_q, Q, even_q),
        scale_add(simd, odd_q, -Q, even_q),
        scale_add(simd, d[1], product, scale_add(simd, d[3], -sum, d[5])),
    ]
}

/// The finite points, in the order of the transforms' results.
pub(super) const POINTS: [f32; 5] = [0.0, P, -P, Q, -Q];

/// What [`of_weights`] gives for one of the [`POINTS`].
#[inline(always)]
pub(super) fn of_weights_at<S: Simd>(simd: S, g: [S::f32s; 3], point: f32) -> S::f32s {
    scale_add(
        simd,
        g[1],
        point,
        scale_add(simd, g[2], point * point, g[0]),
    )
}

#[inline(always)]
pub(super) fn of_weights<S: Simd>(simd: S, g: [S::f32s; 3]) -> [S::f32s; 6] {
    [
        g[0],
        of_weights_at(simd, g, P),
        of_weights_at(simd, g, -P),
        of_weights_at(simd, g, Q),
        of_weights_at(simd, g, -Q),
        g[2],
    ]
}

#[inline(always)]
pub(super) fn of_products<S: Simd>(simd: S, m: [S::f32s; 6]) -> [S::f32s; 4] {
    let at_zero = 1.0 / (P * P * Q * Q);
    let at_p = 1.0 / (2.0 * P * P * (P * P - Q * Q));
    let at_q = 1.0 / (2.0 * Q * Q * (Q * Q - P * P));
    let even_p = simd.mul_f32s(simd.add_f32s(m[1], m[2]), simd.splat_f32s(at_p));
    let odd_p = simd.mul_f32s(simd.sub_f32s(m[1], m[2]), simd.splat_f32s(at_p * P));
    let even_q = simd.mul_f32s(simd.add_f32s(m[3], m[4]), simd.splat_f32s(at_q));
    let odd_q = simd.mul_f32s(simd.sub_f32s(m[3], m[4]), simd.splat_f32s(at_q * Q));
    let far = simd.mul_f32s(even_q, simd.splat_f32s(Q * Q));
    [
        scale_add(simd, m[0], at_zero, simd.add_f32s(even_p, even_q)),
        simd.add_f32s(odd_p, odd_q),
        scale_add(simd, even_p, P * P, far),
        scale_add(simd, odd_p, P * P, scale_add(simd, odd_q, Q * Q, m[5])),
    ]
}
