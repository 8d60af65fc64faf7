//! Loops over slices that vectorise. A fold combines its elements in a fixed order.

use super::isa::{Isa, vectorized};

const LANES: usize = 32;

/// Combines `map(value, index)` over `values`. The order depends only on their number.
#[inline(always)]
pub(crate) fn fold_indexed<T: Copy, A: Copy>(
    values: &[T],
    identity: A,
    map: impl Fn(T, usize) -> A,
    combine: impl Fn(A, A) -> A,
) -> A {
    let (rounds, tail) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for (round, values) in rounds.iter().enumerate() {
        let first = round.wrapping_mul(LANES);
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], map(values[lane], first | lane));
        }
    }
    let mut rest = [identity; LANES];
    for (lane, (rest, &value)) in rest.iter_mut().zip(tail).enumerate() {
        *rest = map(value, (values.len() & !(LANES - 1)) | lane);
    }
    for lane in 0..LANES {
        lanes[lane] = combine(lanes[lane], rest[lane]);
    }
    // Without `black_box`, the optimiser splits the vectors of the loop above to suit the steps
    // below.
    let lanes = std::hint::black_box(lanes);
    let lanes: [A; 16] = halve(&lanes, &combine);
    let lanes: [A; 8] = halve(&lanes, &combine);
    let lanes: [A; 4] = halve(&lanes, &combine);
    combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]))
}

#[inline(always)]
pub(crate) fn fold<T: Copy, A: Copy>(
    values: &[T],
    identity: A,
    map: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
) -> A {
    fold_indexed(
        values,
        identity,
        #[inline(always)]
        |value, _| map(value),
        combine,
    )
}

/// Combines each lane of the lower half with the matching lane of the upper half.
#[inline(always)]
fn halve<A: Copy, const HALF: usize>(lanes: &[A], combine: &impl Fn(A, A) -> A) -> [A; HALF] {
    let mut half = [lanes[0]; HALF];
    for lane in 0..HALF {
        half[lane] = combine(lanes[lane], lanes[HALF + lane]);
    }
    half
}

/// Sets each element of `to` from the matching element of `from`.
pub(crate) fn map_into<A: Copy, B>(isa: Isa, from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    vectorized!(isa, |_| {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = convert(from);
        }
    });
}
