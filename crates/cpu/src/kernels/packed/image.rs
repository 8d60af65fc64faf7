//! Finds the input pixels that an output pixel's window covers.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use tenside_core::kernel::{Operand, Window};

use crate::runtime::context::Context;
use crate::simd::transpose::matrix_span;

/// An input of `[batch, height, width, channels]`, with the windows that slide over it.
pub(super) struct Images<'a, T> {
    /// From the first pixel on.
    data: &'a [T],
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) channels: usize,
    /// Between images, rows and pixels.
    pub(super) strides: [usize; 3],
    windows: [Window; 2],
    /// The output's height and width.
    out_sizes: [usize; 2],
}

/// For each of some output pixels, where one stretch of its patch lies. A *patch* is all that a
/// filter is multiplied with, in the order of the weights. It is made of *segments*, each of which
/// is consecutive in memory.
#[derive(Clone, Copy)]
pub(super) struct Patches<'a, T> {
    /// The address of each pixel's part of the first segment, then of the second, and so on. Each
    /// is valid for reads of that part's length.
    starts: &'a [usize],
    pixels: usize,
    /// The stretch may begin and end inside a segment.
    first_len: usize,
    segment_len: usize,
    depth: usize,
    elements: PhantomData<&'a [T]>,
}

/// Which part of which patches is wanted.
pub(super) struct Stretch {
    /// Row-major indices in `[batch, height, width]` of the output.
    pub(super) pixels: Range<usize>,
    /// The channels of one group.
    pub(super) channels: Range<usize>,
    pub(super) depth: Range<usize>,
}

impl<'a, T> Patches<'a, T> {
    pub(super) fn pixels(&self) -> usize {
        self.pixels
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// Each segment's length, and an address for each pixel at which that many elements can be read.
    #[inline(always)]
    pub(super) fn segments(self) -> impl Iterator<Item = (usize, &'a [usize])> {
        let mut rest = self;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let len = rest.first_len.min(rest.depth);
                let starts = rest.starts.split_off(..rest.pixels).filter(|_| len > 0)?;
                rest.depth -= len;
                rest.first_len = rest.segment_len;
                Some((len, starts))
            },
        )
    }
}

impl<'a, T: Pod> Images<'a, T> {
    pub(super) fn new(
        cx: &Context<'a>,
        input: &Operand,
        windows: [Window; 2],
        output: &Operand,
    ) -> Self {
        let stride = |axis: usize| match input.shape()[axis] {
            1 => 0,
            _ => usize::try_from(input.layout.strides()[axis]).expect("no stride is negative"),
        };
        Self {
            data: &cx.source(input).all()[input.layout.offset()..],
            height: input.shape()[1],
            width: input.shape()[2],
            channels: input.shape()[3],
            strides: [0, 1, 2].map(stride),
            windows,
            out_sizes: [output.shape()[1], output.shape()[2]],
        }
    }

    /// The input's index for a tap of an output's window, on the vertical (0) or horizontal (1) axis.
    /// In the padding it is the axis's length or more.
    #[inline(always)]
    pub(super) fn place(&self, axis: usize, output: usize, tap: usize) -> usize {
        let window = &self.windows[axis];
        (output * window.stride + tap * window.dilation).wrapping_sub(window.before)
    }

    /// The elements from a pixel on, or `None` in the padding.
    #[inline(always)]
    pub(super) fn at(&self, image: usize, y: usize, x: usize) -> Option<&'a [T]> {
        let [by_image, by_row, by_pixel] = self.strides;
        (y < self.height && x < self.width)
            .then(|| &self.data[image * by_image + y * by_row + x * by_pixel..])
    }

    /// The output columns for which this tap of the window's row is not in the padding.
    fn columns_inside(&self, tap: usize) -> Range<usize> {
        let window = &self.windows[1];
        let reach = tap * window.dilation;
        let first_from = |x: usize| x.saturating_sub(reach).div_ceil(window.stride);
        first_from(window.before)..first_from(window.before + self.width)
    }

    /// How many taps of a window's row follow each other in memory: all of them, or one.
    fn taps_per_segment(&self, group_channels: usize) -> usize {
        let window = &self.windows[1];
        let are_joined = window.before == 0
            && window.after == 0
            && window.dilation == 1
            && self.strides[2] == group_channels
            && group_channels == self.channels;
        if are_joined { window.size } else { 1 }
    }

    /// How many entries a table needs for each pixel, for stretches of up to `depth` elements.
    pub(super) fn max_segments(group_channels: usize, depth: usize) -> usize {
        depth.div_ceil(group_channels) + 1
    }

    /// Fills `table` with addresses. Those in the padding point to `padding`, which must be as long
    /// as the stretch.
    pub(super) fn patches<'t>(
        &'t self,
        stretch: &Stretch,
        padding: &'t [T],
        table: &'t mut [usize],
    ) -> Patches<'t, T> {
        let Stretch {
            pixels,
            channels,
            depth,
        } = stretch;
        let [out_height, out_width] = self.out_sizes;
        let taps = self.taps_per_segment(channels.len());
        let segment_len = taps * channels.len();
        let segments = depth.start / segment_len..depth.end.div_ceil(segment_len);
        let table = &mut table[..segments.len() * pixels.len()];
        let first_row = pixels.start / out_width;
        let first = [
            first_row / out_height,
            first_row % out_height,
            pixels.start % out_width,
        ];
        for (segment, mut starts) in segments.zip(table.chunks_exact_mut(pixels.len())) {
            let skipped = depth.start.saturating_sub(segment * segment_len);
            let len = segment_len.min(depth.end - segment * segment_len) - skipped;
            let tap_y = segment * taps / self.windows[1].size;
            let tap_x = segment * taps % self.windows[1].size;
            let inside = self.columns_inside(tap_x);
            let step = self.windows[1].stride.wrapping_mul(self.strides[2]);
            let padding = padding[..len].as_ptr().expose_provenance();
            let [mut image, mut y, mut x] = first;
            while let Some(row) = starts.split_off_mut(..starts.len().min(out_width - x))
                && !row.is_empty()
            {
                let within = |bound: usize| bound.clamp(x, x + row.len()) - x;
                let filled = within(inside.start)..within(inside.end);
                let first_x = self.place(1, x + filled.start, tap_x);
                let pixel = self.at(image, self.place(0, y, tap_y), first_x);
                if pixel.is_none() || filled.len() < row.len() {
                    row.fill(padding);
                }
                if let Some(all) = pixel.filter(|_| !filled.is_empty()) {
                    let span = matrix_span(filled.len(), step, len);
                    let mut address = all[channels.start + skipped..][..span]
                        .as_ptr()
                        .expose_provenance();
                    for start in &mut row[filled] {
                        *start = address;
                        address = address.wrapping_add(step.wrapping_mul(size_of::<T>()));
                    }
                }
                x = 0;
                y += 1;
                if y == out_height {
                    y = 0;
                    image += 1;
                }
            }
        }
        Patches {
            starts: table,
            pixels: pixels.len(),
            first_len: segment_len - depth.start % segment_len,
            segment_len,
            depth: depth.len(),
            elements: PhantomData,
        }
    }
}
