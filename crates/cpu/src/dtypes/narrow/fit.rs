//! Chooses a K-quant block's scales and codes, for the least squared error.
//!
//! First, each group gets the best linear fit that a search over a few scales finds. The block can
//! store only small multiples of one unit scale and one unit offset, so each group then tries the
//! multiples nearest to its fit. All groups of a block are fitted at once, one in each vector lane.

use std::ops::RangeInclusive;

use tenside_core::tensor::DType;

use super::blocks::Scheme;
use super::small_floats::HALF;
use crate::simd::isa::{Isa, vectorized};

/// Blocks of 8 groups fill half of the lanes with zeros.
const LANES: usize = 16;
type Lanes = [f32; LANES];

/// A fitted block. A group's scale is `steps[group][0] * units[0]`, and its offset is the same with
/// index 1.
pub(super) struct Fitted {
    pub(super) codes: [u8; 256],
    pub(super) units: [f32; 2],
    pub(super) steps: [[i8; 2]; LANES],
}

/// `value = scale * code + offset` for each group, where codes count from the zero code.
#[derive(Clone, Copy)]
struct LinearFits {
    scales: Lanes,
    offsets: Lanes,
}

/// Each group's best fit so far, and its squared error.
struct BestFits {
    fits: LinearFits,
    errors: Lanes,
}

impl BestFits {
    fn new(fits: LinearFits) -> Self {
        Self {
            fits,
            errors: [f32::INFINITY; LANES],
        }
    }

    fn keep_if_better(&mut self, fits: &LinearFits, errors: &Lanes) {
        for (lane, &error) in errors.iter().enumerate() {
            if error < self.errors[lane] {
                self.errors[lane] = error;
                self.fits.scales[lane] = fits.scales[lane];
                self.fits.offsets[lane] = fits.offsets[lane];
            }
        }
    }
}

struct Groups {
    isa: Isa,
    scheme: Scheme,
    /// `rows[i][group]` is element `i` of that group.
    rows: [Lanes; 32],
}

fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    std::array::from_fn(value)
}

#[inline(always)]
fn ratio(numerator: f32, denominator: f32) -> f32 {
    if denominator == 0.0 {
        0.0
    } else {
        numerator / denominator
    }
}

/// The first of the values that lie furthest from zero.
#[inline(always)]
pub(super) fn furthest_from_zero(values: &[f32]) -> f32 {
    let further = |furthest_from_zero: f32, &value: &f32| {
        if value.abs() > furthest_from_zero.abs() {
            value
        } else {
            furthest_from_zero
        }
    };
    values.iter().fold(values[0], further)
}

impl Groups {
    fn rows(&self) -> &[Lanes] {
        &self.rows[..self.scheme.group]
    }

    /// The code nearest to `steps`, or the lowest code for NaN.
    #[inline(always)]
    fn code(&self, steps: f32) -> f32 {
        let lowest = -self.scheme.zero();
        let highest = f32::from(self.scheme.levels - 1) - self.scheme.zero();
        let steps = if steps > lowest { steps } else { lowest };
        (if steps < highest { steps } else { highest }).round_ties_even()
    }

    /// Quantises with `fits`, and returns each group's sums of code, code², code × value, and
    /// error².
    fn sums(&self, fits: &LinearFits) -> [Lanes; 4] {
        vectorized!(self.isa, |_| {
            let mut inverses = [0.0; LANES];
            let mut sums = [[0.0; LANES]; 4];
            for (inverse, &scale) in inverses.iter_mut().zip(&fits.scales) {
                *inverse = ratio(1.0, scale);
            }
            for row in self.rows() {
                for lane in 0..LANES {
                    let above = row[lane] - fits.offsets[lane];
                    let code = self.code(above * inverses[lane]);
                    let error = above - code * fits.scales[lane];
                    sums[0][lane] += code;
                    sums[1][lane] += code * code;
                    sums[2][lane] += code * row[lane];
                    sums[3][lane] += error * error;
                }
            }
            sums
        })
    }

    /// Quantises with `fits`, and returns the least-squares fits for those codes. No offset is
    /// positive.
    fn refit(&self, fits: &LinearFits, totals: &Lanes) -> LinearFits {
        let [codes, squares, products, _] = self.sums(fits);
        let len = self.scheme.group as f32;
        let offsets = lanes(|lane| {
            let above = squares[lane] * totals[lane] - codes[lane] * products[lane];
            let spread = len * squares[lane] - codes[lane] * codes[lane];
            let offset = if spread > 0.0 {
                above / spread
            } else {
                totals[lane] / len
            };
            if self.scheme.has_offsets {
                offset.min(0.0)
            } else {
                0.0
            }
        });
        let scales =
            lanes(|lane| ratio(products[lane] - offsets[lane] * codes[lane], squares[lane]));
        LinearFits { scales, offsets }
    }

    fn best_fits(&self) -> LinearFits {
        let fold = |combine: fn(f32, f32) -> f32| {
            lanes(|lane| self.rows().iter().map(|row| row[lane]).fold(0.0, combine))
        };
        let minima = fold(f32::min);
        let maxima = fold(f32::max);
        let totals = fold(|sum, value| sum + value);
        let fit_to_range = |stretch: f32| match self.scheme.has_offsets {
            true => LinearFits {
                scales: lanes(|lane| {
                    (maxima[lane] - minima[lane]) / (f32::from(self.scheme.levels - 1) + stretch)
                }),
                offsets: minima,
            },
            // The value furthest from zero gets the lowest code, which is the largest in magnitude.
            false => LinearFits {
                scales: lanes(|lane| {
                    furthest_from_zero(&[minima[lane], maxima[lane]])
                        / -(self.scheme.zero() + stretch)
                }),
                offsets: [0.0; LANES],
            },
        };
        let mut best = BestFits::new(fit_to_range(0.0));
        for stretch in -7..=7 {
            let fits = self.refit(&fit_to_range(stretch as f32 / 7.0), &totals);
            best.keep_if_better(&fits, &self.sums(&fits)[3]);
        }
        best.fits
    }
}

/// The multiples of its unit that a group's scale or offset may be.
fn step_range(dtype: DType) -> RangeInclusive<f32> {
    match dtype {
        DType::Q2K => 0.0..=15.0,
        DType::Q3K => -32.0..=31.0,
        DType::Q6K => -128.0..=127.0,
        _ => 0.0..=63.0,
    }
}

pub(super) fn fit_block(isa: Isa, dtype: DType, values: &[f32; 256]) -> Fitted {
    let scheme = Scheme::of(dtype);
    let mut groups = Groups {
        isa,
        scheme,
        rows: [[0.0; LANES]; 32],
    };
    for (nth, &value) in values.iter().enumerate() {
        groups.rows[nth % scheme.group][nth / scheme.group] = value;
    }
    let ideal = groups.best_fits();

    let (lowest, highest) = step_range(dtype).into_inner();
    let units = [ideal.scales, ideal.offsets].map(|all| {
        HALF.decode(HALF.encode(furthest_from_zero(&all) / furthest_from_zero(&[lowest, highest])))
    });
    let step = |value: f32, unit: f32, nudge: f32| {
        (ratio(value, unit).round() + nudge).clamp(lowest, highest)
    };
    let rounded_fits = |nudges: [f32; 2]| LinearFits {
        scales: ideal
            .scales
            .map(|scale| units[0] * step(scale, units[0], nudges[0])),
        offsets: ideal
            .offsets
            .map(|offset| units[1] * step(offset, units[1], nudges[1])),
    };
    let nudges = [0.0, -1.0, 1.0];
    let mut best = BestFits::new(rounded_fits([0.0; 2]));
    for &offset_nudge in &nudges[..if scheme.has_offsets { 3 } else { 1 }] {
        for fits in nudges.map(|scale_nudge| rounded_fits([scale_nudge, offset_nudge])) {
            best.keep_if_better(&fits, &groups.sums(&fits)[3]);
        }
    }

    let LinearFits { scales, offsets } = best.fits;
    let code = |nth: usize| {
        let lane = nth / scheme.group;
        (groups.code(ratio(values[nth] - offsets[lane], scales[lane])) + scheme.zero()) as u8
    };
    let steps = |lane: usize| {
        [
            step(scales[lane], units[0], 0.0) as i8,
            step(offsets[lane], units[1], 0.0) as i8,
        ]
    };
    Fitted {
        codes: std::array::from_fn(code),
        units,
        steps: std::array::from_fn(steps),
    }
}
