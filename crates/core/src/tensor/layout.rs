//! Where a tensor's elements lie in its storage. Making a view only makes a new layout.

use std::ops::RangeInclusive;

use smallvec::{SmallVec, smallvec};

use super::{DType, Dims, Shape};
use crate::error::{Result, bail, ensure};

pub type Strides = SmallVec<[isize; 4]>;

/// Element `[i, j, ...]` lies at `offset + i * strides[0] + j * strides[1] + ...`. All of these
/// count elements, for block dtypes too. A view never reaches outside the layout that it came
/// from, and an empty one has offset 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    strides: Strides,
    offset: usize,
}

impl Layout {
    pub fn contiguous(shape: Shape) -> Self {
        let mut strides: Strides = smallvec![1; shape.rank()];
        for axis in (1..shape.rank()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Self::new(shape, strides, 0)
    }

    fn new(shape: Shape, strides: Strides, offset: usize) -> Self {
        let offset = if shape.contains(&0) { 0 } else { offset };
        Self {
            shape,
            strides,
            offset,
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.rank()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.shape.count()
    }

    /// Each axis's size and stride, outermost first.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.count() == 0
            || self.axes().rev().all(|(size, stride)| {
                let fits = size == 1 || stride == expected;
                expected *= size as isize;
                fits
            })
    }

    /// Whether both visit the same positions in the same order.
    pub fn same_positions(&self, other: &Self) -> bool {
        let same_stride = |((size, a), (_, b))| size == 1 || a == b;
        self.shape == other.shape
            && self.offset == other.offset
            && self.axes().zip(other.axes()).all(same_stride)
    }

    /// Result axis `i` is axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Self {
        let sizes = order.iter().map(|&axis| self.shape[axis]).collect();
        let strides = order.iter().map(|&axis| self.strides[axis]).collect();
        Self::new(Shape::no_larger(sizes), strides, self.offset)
    }

    /// Puts `axes` last, in that order.
    pub fn move_to_end(&self, axes: &[usize]) -> Self {
        let others = (0..self.rank()).filter(|axis| !axes.contains(axis));
        self.permute(&others.chain(axes.iter().copied()).collect::<Dims>())
    }

    pub fn swap(&self, a: usize, b: usize) -> Self {
        let mut order: Dims = (0..self.rank()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    /// Selects `count` indices of an axis, `step` apart from `start`. They must all lie within the
    /// axis.
    pub fn stride_through(&self, axis: usize, start: usize, count: usize, step: isize) -> Self {
        let mut sizes = Dims::from_slice(&self.shape);
        let mut strides = self.strides.clone();
        sizes[axis] = count;
        if self.count() == 0 || count == 0 {
            return Self::new(Shape::no_larger(sizes), strides, 0);
        }
        let offset = self.offset as isize + start as isize * strides[axis];
        if count > 1 {
            strides[axis] *= step;
        }
        Self::new(Shape::no_larger(sizes), strides, offset as usize)
    }

    /// Selects `count` consecutive indices of an axis. They must all lie within it.
    pub fn narrow(&self, axis: usize, start: usize, count: usize) -> Self {
        self.stride_through(axis, start, count, 1)
    }

    /// Inserts an axis of size 1.
    pub fn insert_axis(&self, axis: usize) -> Self {
        let mut sizes = Dims::from_slice(&self.shape);
        let mut strides = self.strides.clone();
        let next = self.axes().nth(axis);
        strides.insert(
            axis,
            next.map_or(1, |(size, by)| by.saturating_mul(size as isize)),
        );
        sizes.insert(axis, 1);
        Self::new(Shape::no_larger(sizes), strides, self.offset)
    }

    /// Drops an axis, keeping its index 0. If the axis is empty, the result views elements that do
    /// not exist, and must not be read.
    pub fn remove_axis(&self, axis: usize) -> Self {
        let others: Dims = (0..self.rank()).filter(|&other| other != axis).collect();
        self.permute(&others)
    }

    pub fn broadcast_to(&self, shape: &Shape) -> Result<Self> {
        let mut pairs = self.shape.iter().rev().zip(shape.iter().rev());
        ensure!(
            self.rank() <= shape.rank() && pairs.all(|(&from, &to)| from == to || from == 1),
            InvalidShape,
            "{} does not broadcast to {shape}",
            self.shape
        );
        let added = shape.rank() - self.rank();
        let mut strides: Strides = smallvec![0; added];
        let kept = self.axes().zip(&shape[added..]);
        strides.extend(kept.map(|((from, stride), &to)| if from == to { stride } else { 0 }));
        Ok(Self::new(shape.clone(), strides, self.offset))
    }

    /// The same elements in another shape of the same count, or `None` if that needs a copy.
    pub fn reshape(&self, shape: &Shape) -> Option<Self> {
        let mut strides = Self::contiguous(shape.clone()).strides;
        if !self.is_contiguous() {
            // From the innermost out, each new axis takes a factor of the current evenly strided
            // run of old axes. `left` is what remains of the run and `step` its next stride.
            let mut old = self.axes().rev().filter(|&(size, _)| size != 1);
            let mut left = 1;
            let mut step = 1isize;
            for (&size, stride) in shape.iter().zip(&mut strides).rev() {
                if size != 1 && left == 1 {
                    (left, step) = old.next()?;
                }
                while !left.is_multiple_of(size) {
                    let (more, _) = old
                        .next()
                        .filter(|&(_, next)| step.checked_mul(left as isize) == Some(next))?;
                    left *= more;
                }
                *stride = step;
                left /= size;
                step = step.saturating_mul(size as isize);
            }
        }
        Some(Self::new(shape.clone(), strides, self.offset))
    }

    /// Any shape and strides within the span that this layout covers. `offset` counts from its
    /// first element.
    pub fn as_strided(&self, shape: Shape, strides: &[i64], offset: i64) -> Result<Self> {
        ensure!(
            strides.len() == shape.rank(),
            InvalidShape,
            "shape {shape} needs {} strides, not {}",
            shape.rank(),
            strides.len()
        );
        if shape.count() == 0 {
            return Ok(Self::contiguous(shape));
        }
        let first = self.offset as i128 + i128::from(offset);
        let strides: Strides = strides.iter().map(|&stride| stride as isize).collect();
        let wanted = span(first, shape.iter().copied().zip(strides.iter().copied()));
        let covered = span(self.offset as i128, self.axes());
        ensure!(
            self.count() > 0 && covered.contains(wanted.start()) && covered.contains(wanted.end()),
            InvalidShape,
            "shape {shape} with strides {strides:?} at offset {offset} reaches outside the input"
        );
        // An axis of size 1 may have any stride, and a huge one would overflow later.
        let width = (covered.end() - covered.start() + 1) as isize;
        let strides = strides
            .iter()
            .map(|by| *by.clamp(&-width, &width))
            .collect();
        Ok(Self::new(shape, strides, first as usize))
    }

    /// The same bytes, laid out for elements of another size.
    pub fn bitcast(&self, from: DType, to: DType) -> Result<Self> {
        if (from.block_len(), from.block_bytes()) == (to.block_len(), to.block_bytes()) {
            return Ok(self.clone());
        }
        let recount = |elements: isize| {
            let blocks = elements as i128 / from.block_len() as i128;
            let bytes = blocks * from.block_bytes() as i128;
            let whole =
                elements % from.block_len() as isize == 0 && bytes % to.block_bytes() as i128 == 0;
            let elements = bytes / to.block_bytes() as i128 * to.block_len() as i128;
            isize::try_from(elements).ok().filter(|_| whole)
        };
        let recast = || {
            let (size, stride) = self.axes().next_back()?;
            let last = self.rank() - 1;
            let shape = self
                .shape
                .with(last, recount(size as isize)? as usize)
                .ok()?;
            if self.count() == 0 {
                return Some(Self::contiguous(shape));
            }
            let mut strides = Self::contiguous(shape.clone()).strides;
            for (new, (size, old)) in strides[..last].iter_mut().zip(self.axes()) {
                if size > 1 {
                    *new = recount(old)?;
                }
            }
            let offset = recount(self.offset as isize)? as usize;
            (size == 1 || stride == 1).then(|| Self::new(shape, strides, offset))
        };
        match recast() {
            Some(layout) => Ok(layout),
            None => bail!(
                InvalidShape,
                "reading {from} as {to} needs a contiguous last axis whose rows start on and \
                 hold whole {to} elements; `copy` makes a tensor contiguous"
            ),
        }
    }

    /// The axis along which blocks of `len` elements lie, if this view keeps every block whole.
    pub fn block_axis(&self, len: usize) -> Option<usize> {
        let whole = |elements: usize| elements.is_multiple_of(len);
        let axis = (0..self.rank()).rfind(|&axis| {
            whole(self.shape[axis]) && (self.strides[axis] == 1 || self.count() == 0)
        })?;
        let aligned = |(other, (size, stride)): (usize, (usize, isize))| {
            other == axis || size == 1 || whole(stride.unsigned_abs())
        };
        (self.count() == 0 || whole(self.offset) && self.axes().enumerate().all(aligned))
            .then_some(axis)
    }
}

/// The lowest and highest position of a view that is not empty.
fn span(first: i128, axes: impl Iterator<Item = (usize, isize)>) -> RangeInclusive<i128> {
    let reaches = axes.map(|(size, stride)| (size as i128 - 1) * stride as i128);
    let (low, high) = reaches.fold((first, first), |(low, high), reach| {
        (low + reach.min(0), high + reach.max(0))
    });
    low..=high
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, shape, views};

    fn layout(sizes: &[usize]) -> Layout {
        Layout::contiguous(Shape::new(sizes.iter().copied()).unwrap())
    }

    fn positions(layout: &Layout) -> Vec<isize> {
        layout
            .axes()
            .fold(vec![layout.offset as isize], |starts, (size, stride)| {
                let run = |start| (0..size as isize).map(move |index| start + index * stride);
                starts.into_iter().flat_map(run).collect()
            })
    }

    #[test]
    fn a_reshape_is_a_view_exactly_when_some_strides_visit_the_same_positions() {
        let base = layout(&[4, 6, 4]);
        let views = [
            base.narrow(0, 1, 1),
            base.narrow(2, 1, 1),
            base.narrow(1, 1, 3).narrow(0, 0, 2),
            base.stride_through(0, 3, 2, -2).stride_through(1, 0, 3, 2),
            base.narrow(0, 0, 2).narrow(2, 0, 2).swap(0, 2),
            layout(&[4])
                .broadcast_to(layout(&[2, 3, 4]).shape())
                .unwrap(),
        ];
        let shapes: [&[usize]; 8] = [
            &[24],
            &[6, 4],
            &[4, 6],
            &[2, 12],
            &[12, 1, 2],
            &[2, 3, 4],
            &[3, 2, 2, 2],
            &[1, 8, 3],
        ];
        for (view, sizes) in views
            .iter()
            .flat_map(|view| shapes.map(|sizes| (view, sizes)))
        {
            let wanted = positions(view);
            let target = layout(sizes);
            // The only strides that could work are the steps from the first element.
            let step = |&by: &isize| wanted.get(by as usize).map_or(0, |at| at - wanted[0]);
            let strides = target.strides.iter().map(step).collect();
            let possible = positions(&Layout::new(target.shape.clone(), strides, view.offset));
            let reshaped = view.reshape(target.shape()).map(|new| positions(&new));
            assert_eq!(
                reshaped,
                (possible == wanted).then_some(possible),
                "{view:?} to {sizes:?}"
            );
        }
    }

    #[test]
    fn blocks_stay_whole_through_a_transpose_but_not_through_a_cut() {
        let weights = layout(&[4, 64]);
        assert_eq!(weights.block_axis(32), Some(1));
        assert_eq!(weights.swap(0, 1).block_axis(32), Some(0));
        assert_eq!(weights.narrow(1, 32, 32).block_axis(32), Some(1));
        assert_eq!(weights.narrow(1, 16, 32).block_axis(32), None);
        assert_eq!(weights.stride_through(1, 0, 32, 2).block_axis(32), None);
    }

    fn unsigned_positions(layout: &Layout) -> Vec<usize> {
        positions(layout)
            .into_iter()
            .map(|at| at as usize)
            .collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn views_agree_with_naive_index_arithmetic(view in views()) {
            prop_assert_eq!(&view.layout.shape()[..], &view.sizes[..]);
            prop_assert_eq!(&unsigned_positions(&view.layout), &view.positions);
            let is_consecutive = view.positions.windows(2).all(|pair| pair[1] == pair[0] + 1);
            prop_assert_eq!(view.layout.is_contiguous(), is_consecutive);
        }

        #[test]
        fn a_reshape_keeps_the_order_of_elements(view in views()) {
            let reversed: Vec<_> = view.sizes.iter().rev().copied().collect();
            for sizes in [&[view.positions.len()][..], &reversed] {
                if let Some(reshaped) = view.layout.reshape(&shape(sizes)) {
                    prop_assert_eq!(&unsigned_positions(&reshaped), &view.positions);
                }
            }
            prop_assert!(view.layout.reshape(view.layout.shape()).is_some());
        }

        #[test]
        fn as_strided_accepts_exactly_the_views_within_the_span(
            view in views(),
            size in 1..5i64,
            stride in -6..6i64,
            offset in -6..12i64,
        ) {
            let first = view.layout.offset() as i64 + offset;
            let wanted: Vec<_> = (0..size).map(|i| (first + i * stride) as isize).collect();
            let own = positions(&view.layout);
            let is_covered = |at| own.iter().any(|x| x <= at) && own.iter().any(|x| x >= at);
            let expected = wanted.iter().all(is_covered).then(|| wanted.clone());
            let result = view.layout.as_strided(shape(&[size as usize]), &[stride], offset);
            prop_assert_eq!(result.ok().map(|layout| positions(&layout)), expected);
        }
    }
}
