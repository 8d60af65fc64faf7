//! Resampling along one axis: which source pixels make each pixel that shows, and with what weights.
//!
//! The arithmetic keeps the order of Pillow's, since a weight's last bit can change a pixel.

use std::f64::consts::PI;
use std::ops::Range;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::PictureFilter;

/// The bits after the point in a weight.
pub const WEIGHT_BITS: u32 = 22;

/// Each pixel's weights are padded with zeros to a multiple of this.
pub const TAP_GROUP: usize = 8;

/// One axis of the upright picture.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub source_len: usize,
    /// This may be far longer than any buffer, since only what shows is computed.
    pub resized_len: u128,
    pub canvas_len: usize,
    pub filter: PictureFilter,
    /// Whether the file stores this axis backwards.
    pub is_reversed: bool,
}

/// The weights of the pixels that show. Both those pixels and their sources are in stored order.
pub struct Weights {
    /// Each pixel's sources. Neither end ever moves back from one pixel to the next.
    pub windows: Vec<Range<usize>>,
    /// `stride` weights for each pixel.
    pub values: Vec<i32>,
    pub stride: usize,
}

impl Axis {
    pub fn shown_len(&self) -> usize {
        self.resized_len.min(self.canvas_len as u128) as usize
    }

    pub fn padding_before(&self) -> usize {
        (self.canvas_len - self.shown_len()) / 2
    }

    fn cropped_before(&self) -> u128 {
        (self.resized_len - self.shown_len() as u128) / 2
    }

    /// Source pixels for each resized pixel.
    fn scale(&self) -> f64 {
        self.source_len as f64 / self.resized_len as f64
    }

    /// How far the filter reaches on each side in source pixels, or `None` if pixels are copied.
    fn support(&self) -> Option<f64> {
        let radius = match self.filter {
            _ if self.resized_len == self.source_len as u128 => return None,
            PictureFilter::Nearest => return None,
            PictureFilter::Bilinear => 1.0,
            PictureFilter::Bicubic => 2.0,
            PictureFilter::Lanczos => 3.0,
        };
        Some(radius * self.scale().max(1.0))
    }

    /// No window is longer than this.
    pub fn max_taps(&self) -> usize {
        let taps = self
            .support()
            .map_or(1, |support| (2.0 * support) as usize + 1);
        taps.min(self.source_len)
    }

    /// All the windows together cover no more than this.
    pub fn max_span(&self) -> usize {
        let between_centres = (self.shown_len() as f64 * self.scale()) as usize;
        (between_centres + self.max_taps() + 2).min(self.source_len)
    }

    fn stride(&self) -> usize {
        self.max_taps().next_multiple_of(TAP_GROUP)
    }

    /// The most heap memory that [`Self::weights`] holds at once.
    pub fn working_bytes(&self) -> usize {
        let pixel_bytes = size_of::<Range<usize>>() + self.stride() * size_of::<i32>();
        self.shown_len() * pixel_bytes + self.max_taps() * size_of::<f64>()
    }

    pub fn weights(&self, cancel: &Cancel) -> Result<Weights> {
        let stride = self.stride();
        let mut windows = Vec::with_capacity(self.shown_len());
        let mut values = vec![0; self.shown_len() * stride];
        let mut exact = Vec::with_capacity(self.max_taps());
        let scale = self.scale();
        // Pillow finds the nearest pixel by adding up steps, with their rounding errors.
        let mut position = add_repeatedly(scale * 0.5, scale, self.cropped_before());
        for nth in 0..self.shown_len() {
            if nth % (1 + (1 << 15) / stride) == 0 {
                cancel.check()?;
            }
            let slot = match self.is_reversed {
                true => self.shown_len() - 1 - nth,
                false => nth,
            };
            let pixel_values = &mut values[slot * stride..];
            let window = if let Some(support) = self.support() {
                let centre = ((self.cropped_before() + nth as u128) as f64 + 0.5) * scale;
                let window = self.window(centre, support);
                self.weigh(window.clone(), centre, &mut exact, pixel_values);
                window
            } else {
                let nearest = (position as usize).min(self.source_len - 1);
                position += scale;
                pixel_values[0] = 1 << WEIGHT_BITS;
                nearest..nearest + 1
            };
            if self.is_reversed {
                pixel_values[..window.len()].reverse();
                windows.push(self.source_len - window.end..self.source_len - window.start);
            } else {
                windows.push(window);
            }
        }
        if self.is_reversed {
            windows.reverse();
        }
        Ok(Weights {
            windows,
            values,
            stride,
        })
    }

    fn window(&self, centre: f64, support: f64) -> Range<usize> {
        let start = (centre - support + 0.5) as usize;
        let end = (centre + support + 0.5) as usize;
        // Only a rounding error can pass `max_taps`, and that pixel's weight is 0.
        start..end.min(self.source_len).min(start + self.max_taps())
    }

    /// Writes fixed-point weights that add up to about 1. `exact` is scratch space.
    fn weigh(&self, window: Range<usize>, centre: f64, exact: &mut Vec<f64>, values: &mut [i32]) {
        let narrowing = 1.0 / self.scale().max(1.0);
        exact.clear();
        exact
            .extend(window.map(|at| response(self.filter, (at as f64 - centre + 0.5) * narrowing)));
        let total: f64 = exact.iter().sum();
        for (value, weight) in values.iter_mut().zip(exact) {
            let scaled = *weight / total * f64::from(1 << WEIGHT_BITS);
            *value = (scaled + 0.5_f64.copysign(scaled)) as i32;
        }
    }
}

/// The filter's value at a distance from its centre.
fn response(filter: PictureFilter, offset: f64) -> f64 {
    let x = offset.abs();
    let sinc = |x: f64| (x * PI).sin() / (x * PI);
    match filter {
        _ if x == 0.0 => 1.0,
        PictureFilter::Bilinear if x < 1.0 => 1.0 - x,
        // Keys' cubic with a = -0.5.
        PictureFilter::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        PictureFilter::Bicubic if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        PictureFilter::Lanczos if x < 3.0 => sinc(x) * sinc(x / 3.0),
        _ => 0.0,
    }
}

/// What `sum` is after `sum += step` has run `count` times, in a time that grows with the logarithm
/// of `count`. Both numbers are positive.
fn add_repeatedly(mut sum: f64, step: f64, mut count: u128) -> f64 {
    const FRACTION: u64 = (1 << 52) - 1;
    while count > 0 {
        let before = sum.to_bits();
        sum += step;
        count -= 1;
        // Between two powers of two, each addition after the first moves the bits on by the same amount.
        let bits = sum.to_bits();
        let next = (sum + step).to_bits();
        if next == bits {
            break;
        } else if before | FRACTION == next | FRACTION {
            let room = FRACTION - (bits & FRACTION);
            let skipped = count.min((room / (next - bits)).saturating_sub(1).into());
            sum = f64::from_bits(bits + skipped as u64 * (next - bits));
            count -= skipped;
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_additions_keeps_their_rounding() {
        for source_len in 1..40 {
            for resized_len in [1, 3, 7, 224, 255, 1000, 12_345, 100_003] {
                let step = f64::from(source_len) / f64::from(resized_len);
                let mut sum = step * 0.5;
                for count in 0..resized_len {
                    if count < 300 || count % 97 == 0 {
                        assert_eq!(add_repeatedly(step * 0.5, step, count as u128), sum);
                    }
                    sum += step;
                }
            }
        }
    }
}
