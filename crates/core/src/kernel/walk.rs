//! Visits a layout's elements in row-major order, as the fewest evenly strided runs.

use std::ops::Range;

use smallvec::SmallVec;

use crate::tensor::Layout;

/// A layout whose neighbouring axes are merged wherever strides allow.
#[derive(Clone, Debug)]
pub struct Walk {
    offset: usize,
    /// Sizes and strides, innermost first. There is at least one.
    axes: SmallVec<[(usize, isize); 4]>,
}

impl Walk {
    pub fn new(layout: &Layout) -> Self {
        Self::over(layout, 0..layout.rank())
    }

    /// Walks some of the axes, with the others at index 0.
    pub fn over(layout: &Layout, chosen: Range<usize>) -> Self {
        let mut axes: SmallVec<[(usize, isize); 4]> = SmallVec::new();
        for axis in chosen.rev() {
            let size = layout.shape()[axis];
            let stride = layout.strides()[axis];
            match axes.last_mut() {
                _ if size == 1 => {}
                Some((len, step)) if step.checked_mul(*len as isize) == Some(stride) => {
                    *len *= size;
                }
                _ => axes.push((size, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        let offset = layout.offset();
        Self { offset, axes }
    }

    /// Sizes and strides, innermost first.
    #[inline]
    pub fn axes(&self) -> &[(usize, isize)] {
        &self.axes
    }

    /// The length of a whole run.
    #[inline]
    pub fn run_len(&self) -> usize {
        self.axes[0].0
    }

    /// The distance between a run's elements.
    #[inline]
    pub fn step(&self) -> isize {
        self.axes[0].1
    }

    /// The position in storage of the element with this row-major index.
    #[inline]
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset as isize;
        for &(size, stride) in &self.axes {
            if index < size {
                return (position + index as isize * stride) as usize;
            }
            position += (index % size) as isize * stride;
            index /= size;
        }
        position as usize
    }

    /// The position of the element at `index`, if `len` elements from there on lie in one run.
    #[inline]
    pub fn single_run(&self, index: usize, len: usize) -> Option<usize> {
        let within = self.axes.len() == 1 || index % self.run_len() + len <= self.run_len();
        within.then(|| self.position(index))
    }

    /// Splits the `len` elements from `index` on into runs. `visit` gets each run's first position,
    /// and its range within `0..len`.
    #[inline]
    pub fn runs(&self, index: usize, len: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        if len == 0 {
            return;
        }
        let [(run_len, step), (rows, row_stride), ..] = self.axes[..] else {
            return visit(self.position(index), 0..len);
        };
        let mut skipped = index % run_len;
        let mut row = index / run_len % rows;
        let mut done = 0;
        let mut start = self.position(index - skipped);
        while done < len {
            if row == rows {
                row = 0;
                start = self.position(index + done);
            }
            let end = len.min(done + run_len - skipped);
            visit(
                start.wrapping_add_signed(skipped as isize * step),
                done..end,
            );
            done = end;
            skipped = 0;
            row += 1;
            start = start.wrapping_add_signed(row_stride);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, shape, views};

    #[test]
    fn axes_merge_only_where_the_strides_continue() {
        let whole = Layout::contiguous(shape(&[2, 3, 1, 4]));
        assert_eq!(Walk::new(&whole).axes(), [(24, 1)]);
        assert_eq!(Walk::new(&whole.narrow(3, 0, 2)).axes(), [(2, 1), (6, 4)]);
        assert_eq!(Walk::over(&whole, 0..2).axes(), [(6, 4)]);
        assert_eq!(Walk::over(&whole, 0..0).axes(), [(1, 1)]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_index_has_its_row_major_position(view in views()) {
            let walk = Walk::new(&view.layout);
            let found: Vec<_> = (0..view.positions.len()).map(|i| walk.position(i)).collect();
            prop_assert_eq!(found, view.positions);
        }

        #[test]
        fn runs_cover_any_range_in_order(view in views(), a in 0..1000usize, b in 0..1000usize) {
            let count = view.positions.len();
            let index = a % (count + 1);
            let len = b % (count - index + 1);
            let walk = Walk::new(&view.layout);
            let mut found = Vec::new();
            let mut starts = Vec::new();
            walk.runs(index, len, |start, range| {
                assert_eq!(range.start, found.len());
                starts.push(start);
                let steps = 0..range.len() as isize;
                found.extend(steps.map(|i| start.wrapping_add_signed(i * walk.step())));
            });
            prop_assert_eq!(&found[..], &view.positions[index..][..len]);
            if len > 0 {
                let single = (starts.len() == 1).then_some(starts[0]);
                prop_assert_eq!(walk.single_run(index, len), single);
            }
        }
    }
}
