//! Chooses a K-quant block's scales and codes, for the least squared error.
//!
//! Each group first gets the best line that a search over a few slopes finds. The block stores
//! those lines as small multiples of two units, so each group then tries the multiples next to its
//! own. All groups of a block are fitted side by side, one to a vector lane.

use std::ops::RangeInclusive;

use tenside_core::tensor::DType;

use super::blocks::Scheme;
use super::small_floats::HALF;
use crate::simd::isa::{Isa, vectorized};

/// Blocks of 8 groups fill half of the lanes with zeros.
const LANES: usize = 16;
type Lanes = [f32; LANES];

/// A group's scale and offset are its two steps times the block's two units.
pub(super) struct Fitted {
    pub(super) codes: [u8; 256],
    pub(super) units: [f32; 2],
    pub(super) steps: [[i8; 2]; LANES],
}

/// `value = scale * code + offset` for each group, where codes count from the zero code.
#[derive(Clone, Copy)]
struct Lines {
    scales: Lanes,
    offsets: Lanes,
}

/// The best lines so far.
struct Best {
    lines: Lines,
    errors: Lanes,
}

impl Best {
    fn new(lines: Lines) -> Self {
        Self {
            lines,
            errors: [f32::INFINITY; LANES],
        }
    }

    fn offer(&mut self, lines: &Lines, errors: &Lanes) {
        for (lane, &error) in errors.iter().enumerate() {
            if error < self.errors[lane] {
                self.errors[lane] = error;
                self.lines.scales[lane] = lines.scales[lane];
                self.lines.offsets[lane] = lines.offsets[lane];
            }
        }
    }
}

struct Groups {
    isa: Isa,
    scheme: Scheme,
    /// A row for each place in a group.
    rows: [Lanes; 32],
}

fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    std::array::from_fn(value)
}

#[inline(always)]
fn ratio(above: f32, below: f32) -> f32 {
    if below == 0.0 { 0.0 } else { above / below }
}

/// The first of the values that lie furthest from zero.
#[inline(always)]
pub(super) fn peak(values: &[f32]) -> f32 {
    let further = |peak: f32, &value: &f32| {
        if value.abs() > peak.abs() {
            value
        } else {
            peak
        }
    };
    values.iter().fold(values[0], further)
}

impl Groups {
    fn rows(&self) -> &[Lanes] {
        &self.rows[..self.scheme.group]
    }

    /// The nearest code, or the lowest for NaN.
    #[inline(always)]
    fn code(&self, steps: f32) -> f32 {
        let (lowest, highest) = (
            -self.scheme.zero(),
            f32::from(self.scheme.levels - 1) - self.scheme.zero(),
        );
        let steps = if steps > lowest { steps } else { lowest };
        (if steps < highest { steps } else { highest }).round_ties_even()
    }

    /// For the codes that `lines` give: the sums of code, code², code × value, and error².
    fn sums(&self, lines: &Lines) -> [Lanes; 4] {
        vectorized!(self.isa, |_| {
            let (mut inverses, mut sums) = ([0.0; LANES], [[0.0; LANES]; 4]);
            for (inverse, &scale) in inverses.iter_mut().zip(&lines.scales) {
                *inverse = ratio(1.0, scale);
            }
            for row in self.rows() {
                for lane in 0..LANES {
                    let above = row[lane] - lines.offsets[lane];
                    let code = self.code(above * inverses[lane]);
                    let error = above - code * lines.scales[lane];
                    sums[0][lane] += code;
                    sums[1][lane] += code * code;
                    sums[2][lane] += code * row[lane];
                    sums[3][lane] += error * error;
                }
            }
            sums
        })
    }

    /// The least-squares lines through the codes that `lines` give. No offset is above zero.
    fn refit(&self, lines: &Lines, totals: &Lanes) -> Lines {
        let ([codes, squares, products, _], len) = (self.sums(lines), self.scheme.group as f32);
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
        Lines { scales, offsets }
    }

    fn best_lines(&self) -> Lines {
        let fold = |combine: fn(f32, f32) -> f32| {
            lanes(|lane| self.rows().iter().map(|row| row[lane]).fold(0.0, combine))
        };
        let (least, most, totals) = (
            fold(f32::min),
            fold(f32::max),
            fold(|sum, value| sum + value),
        );
        let spanning = |stretch: f32| match self.scheme.has_offsets {
            true => Lines {
                scales: lanes(|lane| {
                    (most[lane] - least[lane]) / (f32::from(self.scheme.levels - 1) + stretch)
                }),
                offsets: least,
            },
            // The value furthest from zero takes the lowest code, which has no opposite.
            false => Lines {
                scales: lanes(|lane| {
                    peak(&[least[lane], most[lane]]) / -(self.scheme.zero() + stretch)
                }),
                offsets: [0.0; LANES],
            },
        };
        let mut best = Best::new(spanning(0.0));
        for stretch in -7..=7 {
            let lines = self.refit(&spanning(stretch as f32 / 7.0), &totals);
            best.offer(&lines, &self.sums(&lines)[3]);
        }
        best.lines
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
    let ideal = groups.best_lines();

    let (lowest, highest) = step_range(dtype).into_inner();
    let units = [ideal.scales, ideal.offsets]
        .map(|all| HALF.decode(HALF.encode(peak(&all) / peak(&[lowest, highest]))));
    let step = |value: f32, unit: f32, nudge: f32| {
        (ratio(value, unit).round() + nudge).clamp(lowest, highest)
    };
    let near = |nudges: [f32; 2]| Lines {
        scales: ideal
            .scales
            .map(|scale| units[0] * step(scale, units[0], nudges[0])),
        offsets: ideal
            .offsets
            .map(|offset| units[1] * step(offset, units[1], nudges[1])),
    };
    let nudges = [0.0, -1.0, 1.0];
    let mut best = Best::new(near([0.0; 2]));
    for &of_offset in &nudges[..if scheme.has_offsets { 3 } else { 1 }] {
        for lines in nudges.map(|of_scale| near([of_scale, of_offset])) {
            best.offer(&lines, &groups.sums(&lines)[3]);
        }
    }

    let Lines { scales, offsets } = best.lines;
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
