//! The parts of `nonzero` and `unique`. Each of those counts in one stage, and picks in the next.

use tenside_core::error::Result;
use tenside_core::kernel::{self, BinaryFn, Node, Operand, Scalar, Scan, ScanKind, ScatterMode};
use tenside_core::tensor::{DType, Layout, Shape};

use super::create::steps;
use super::fields::fields;
use super::formula::Formula;
use super::index::gather;
use super::literal::fill;
use super::lowering::{Class, Lowering, Operation};
use crate::kernels::KernelGraph;
use crate::value::{Dim, Value};

fn flattened(kernels: &mut KernelGraph, x: &Operand) -> Result<Operand> {
    kernels.reshape(x, &Shape::new([x.count()])?)
}

/// For each element of a bool vector, how many true ones there are up to and including it.
fn running_count(kernels: &mut KernelGraph, mask: &Operand) -> Result<Operand> {
    let output = kernels.output(DType::I64, mask.shape().clone())?;
    kernels.emit(Scan {
        kind: ScanKind::Sum,
        input: mask.clone(),
        output: output.clone(),
    });
    Ok(output)
}

/// An i64 vector of zeros in which each of `updates` is put at its index.
fn scattered(
    kernels: &mut KernelGraph,
    len: usize,
    indices: Operand,
    updates: Operand,
) -> Result<Operand> {
    let target = kernels.output(DType::I64, Shape::new([len])?)?;
    fill(kernels, &target, Scalar::Int(0))?;
    if indices.count() > 0 {
        kernels.emit(kernel::Scatter {
            updates,
            indices,
            mode: ScatterMode::Set,
            target: target.clone(),
        });
    }
    Ok(target)
}

/// The positions of the true elements of a bool vector, which has `count` of them.
fn true_positions(kernels: &mut KernelGraph, mask: &Operand, count: usize) -> Result<Operand> {
    // The nth true element goes to place n, and the false ones to place 0, which is then dropped.
    let ordinals = running_count(kernels, mask)?;
    let mut f = Formula::new(DType::I64);
    let ordinal = f.input(&ordinals);
    f.with_input(BinaryFn::Multiply, ordinal, mask);
    let places = f.finish(kernels, DType::I64)?;
    let positions = steps(kernels, DType::I64, [0, 1].map(Scalar::Int), mask.count())?;
    Ok(scattered(kernels, count + 1, places, positions)?.narrow(0, 1, count))
}

fields! {
    /// The indices of a bool tensor's true elements in row-major order, as `i64[count, rank]`.
    pub struct TrueIndices {
        pub mask: Value,
        /// How many true elements there are.
        pub count: Dim,
    }
}

impl Operation for TrueIndices {
    fn lower(&self, cx: &mut Lowering) -> Result<Operand> {
        let mask = cx.input(self.mask);
        let count = cx.dim(self.count) as usize;
        let output = cx.output(DType::I64, Shape::new([count, mask.rank()])?)?;
        if output.count() == 0 {
            return Ok(output);
        }
        let flat = flattened(cx, mask)?;
        let positions = true_positions(cx, &flat, count)?.insert_axis(1);
        let row_major = Layout::contiguous(mask.shape().clone());
        for (axis, (len, stride)) in row_major.axes().enumerate() {
            let mut f = Formula::new(DType::I64);
            let position = f.input(&positions);
            let stride = f.push(Node::Constant(Scalar::Int(stride as i128)));
            let line = f.binary(BinaryFn::FloorDivide, position, stride);
            let len = f.push(Node::Constant(Scalar::Int(len as i128)));
            f.binary(BinaryFn::Remainder, line, len);
            f.write(cx, &output.narrow(1, axis, 1))?;
        }
        Ok(output)
    }
}

fields! {
    /// Sorts all of the elements. The results are vectors: the sorted elements, their positions in
    /// the input, and whether each starts a run of equal ones. NaNs count as equal.
    pub struct SortRuns {
        pub input: Value,
    }
}

impl Operation for SortRuns {
    fn result_count(&self) -> usize {
        3
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Operand>> {
        let x = cx.typed(self.input, Class::Plain)?;
        let flat = flattened(cx, x)?;
        let sorted = cx.output(x.dtype, flat.shape().clone())?;
        let order = cx.output(DType::I64, flat.shape().clone())?;
        let starts = cx.output(DType::Bool, flat.shape().clone())?;
        let Some(pairs) = x.count().checked_sub(1) else {
            return Ok(vec![sorted, order, starts]);
        };
        cx.emit(kernel::Sort {
            input: flat,
            mask: None,
            descending: false,
            values: Some(sorted.clone()),
            indices: Some(order.clone()),
        });
        fill(cx, &starts.narrow(0, 0, 1), Scalar::Int(1))?;
        // NaNs come last, so only another NaN follows one.
        let mut f = Formula::new(x.dtype);
        let previous = f.input(&sorted.narrow(0, 0, pairs));
        let differs = f.with_input(BinaryFn::NotEqual, previous, &sorted.narrow(0, 1, pairs));
        let follows_number = f.binary(BinaryFn::Equal, previous, previous);
        f.binary(BinaryFn::And, differs, follows_number);
        f.write(cx, &starts.narrow(0, 1, pairs))?;
        Ok(vec![sorted, order, starts])
    }
}

fields! {
    /// From the results of [`SortRuns`]: the distinct values, the position of each one's first
    /// occurrence, each input element's place among them, and how often each occurs.
    pub struct UniqueOfRuns {
        /// What was sorted. Only its shape is used.
        pub like: Value,
        pub sorted: Value,
        pub order: Value,
        pub starts: Value,
        /// How many runs there are.
        pub count: Dim,
        /// How many of the four results are wanted, from the first.
        pub result_count: usize,
    }
}

impl Operation for UniqueOfRuns {
    fn result_count(&self) -> usize {
        self.result_count
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Operand>> {
        let [sorted, order, starts] = [self.sorted, self.order, self.starts].map(|x| cx.input(x));
        let count = cx.dim(self.count) as usize;
        let firsts = true_positions(cx, starts, count)?;
        let shape = cx.input(self.like).shape();
        let result = |nth| match nth {
            0 => pick(cx, sorted, &firsts),
            1 => pick(cx, order, &firsts),
            2 => run_of_each_element(cx, starts, order, shape),
            _ => run_lengths(cx, &firsts, sorted.count()),
        };
        (0..self.result_count).map(result).collect()
    }
}

fn pick(kernels: &mut KernelGraph, vector: &Operand, indices: &Operand) -> Result<Operand> {
    let first = vector.view(vector.layout.remove_axis(0));
    let stride = vector.layout.strides()[0];
    let shape = indices.shape().clone();
    gather(kernels, &first, indices, vector.count(), stride, shape)
}

fn run_of_each_element(
    kernels: &mut KernelGraph,
    starts: &Operand,
    order: &Operand,
    shape: &Shape,
) -> Result<Operand> {
    let ordinals = running_count(kernels, starts)?;
    let mut f = Formula::new(DType::I64);
    let ordinal = f.input(&ordinals);
    f.with_constant(BinaryFn::Subtract, ordinal, 1.0);
    let runs = f.finish(kernels, DType::I64)?;
    let unsorted = scattered(kernels, order.count(), order.clone(), runs)?;
    kernels.reshape(&unsorted, shape)
}

/// `firsts` has the position at which each run starts, among `total` elements.
fn run_lengths(kernels: &mut KernelGraph, firsts: &Operand, total: usize) -> Result<Operand> {
    let output = kernels.output(DType::I64, firsts.shape().clone())?;
    let Some(last) = firsts.count().checked_sub(1) else {
        return Ok(output);
    };
    let mut f = Formula::new(DType::I64);
    let next = f.input(&firsts.narrow(0, 1, last));
    f.with_input(BinaryFn::Subtract, next, &firsts.narrow(0, 0, last));
    f.write(kernels, &output.narrow(0, 0, last))?;

    let mut f = Formula::new(DType::I64);
    let end = f.push(Node::Constant(Scalar::Int(total as i128)));
    f.with_input(BinaryFn::Subtract, end, &firsts.narrow(0, last, 1));
    f.write(kernels, &output.narrow(0, last, 1))?;
    Ok(output)
}

#[cfg(test)]
mod tests {
    use crate::Graph;
    use crate::testing::{TestCpu, floats};

    #[test]
    fn unique_gives_values_first_indices_places_and_counts() {
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let unique = graph.begin_unique(x, 4, &graph.next_step()).unwrap();
        let results = graph.step_with_results(unique);
        let elements = floats(&[2, 3], [3.0, f32::NAN, -0.0, 3.0, 0.0, f32::NAN]);
        let got = TestCpu::new()
            .run_once(graph.returning(&results), &[elements])
            .unwrap();
        assert_eq!(
            format!("{:?}", got[0].elements::<f32>()),
            "[-0.0, 3.0, NaN]"
        );
        assert_eq!(got[1].elements::<i64>(), [2, 0, 1]);
        assert_eq!(got[2].elements::<i64>(), [1, 2, 0, 1, 0, 2]);
        assert_eq!(got[2].shape, [2, 3]);
        assert_eq!(got[3].elements::<i64>(), [2, 2, 2]);
    }
}
