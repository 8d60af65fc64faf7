//! Random views for property tests, each with a naive model of where its elements are.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::tensor::{Layout, Shape};

/// Runs the same cases every time, and writes no files.
pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// A layout, and the position of each element in row-major order, worked out without strides.
#[derive(Clone, Debug)]
pub(crate) struct ModelledView {
    pub(crate) layout: Layout,
    pub(crate) sizes: Vec<usize>,
    pub(crate) positions: Vec<usize>,
}

/// Every index of a shape, in row-major order.
pub(crate) fn indices(sizes: &[usize]) -> Vec<Vec<usize>> {
    sizes.iter().fold(vec![vec![]], |prefixes, &size| {
        let extend = |prefix: Vec<usize>| (0..size).map(move |i| [&prefix[..], &[i]].concat());
        prefixes.into_iter().flat_map(extend).collect()
    })
}

pub(crate) fn shape(sizes: &[usize]) -> Shape {
    Shape::new(sizes.iter().copied()).unwrap()
}

impl ModelledView {
    /// A view of this one. `to_source` turns each of its indices into one of this view's.
    fn derive(
        &self,
        layout: Layout,
        sizes: Vec<usize>,
        to_source: impl Fn(&mut Vec<usize>),
    ) -> Self {
        let position = |mut index: Vec<usize>| {
            to_source(&mut index);
            let axes = index.iter().zip(&self.sizes);
            self.positions[axes.fold(0, |flat, (i, size)| flat * size + i)]
        };
        let positions = indices(&sizes).into_iter().map(position).collect();
        Self {
            layout,
            sizes,
            positions,
        }
    }

    /// Applies a swap, a slice, a flip or a broadcast, as the random numbers choose.
    fn transform(self, [kind, a, b, c]: [usize; 4]) -> Self {
        let mut sizes = self.sizes.clone();
        let axis = a % sizes.len();
        let size = sizes[axis];
        match kind % 4 {
            0 => {
                let other = b % sizes.len();
                sizes.swap(axis, other);
                self.derive(self.layout.swap(axis, other), sizes, |i| {
                    i.swap(axis, other)
                })
            }
            1 => {
                let start = b % (size + 1);
                let step = 1 + c % 2;
                sizes[axis] = (size - start).div_ceil(step);
                let layout = self
                    .layout
                    .stride_through(axis, start, sizes[axis], step as isize);
                self.derive(layout, sizes, |i| i[axis] = start + i[axis] * step)
            }
            2 => {
                let layout = self
                    .layout
                    .stride_through(axis, size.saturating_sub(1), size, -1);
                self.derive(layout, sizes, |i| i[axis] = size - 1 - i[axis])
            }
            _ => {
                sizes.insert(axis, 1 + b % 2);
                let layout = self.layout.insert_axis(axis).broadcast_to(&shape(&sizes));
                self.derive(layout.unwrap(), sizes, |i| {
                    i.remove(axis);
                })
            }
        }
    }
}

/// A small contiguous tensor after up to three view operations.
pub(crate) fn views() -> impl Strategy<Value = ModelledView> {
    let operations = vec(proptest::array::uniform4(0..60usize), 0..4);
    (vec(1..5usize, 1..5), operations).prop_map(|(sizes, operations)| {
        let base = ModelledView {
            layout: Layout::contiguous(shape(&sizes)),
            positions: (0..sizes.iter().product()).collect(),
            sizes,
        };
        operations.into_iter().fold(base, ModelledView::transform)
    })
}
