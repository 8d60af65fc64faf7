//! A bias, a residual and a cheap activation, in one pass over the sums. It rounds as the map that
//! it stands for would.

use pulp::Simd;
use tenside_core::kernel::{BinaryFn, Node, NodeId};

use super::{Input, Sums, constant};
use crate::operands::strided::RectangleMut;
use crate::simd::isa::{Isa, vectorized};

/// `activation(sum + bias + residual)`
#[derive(Clone, Copy)]
pub(super) struct OnePass<'a> {
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    activation: Activation,
}

#[derive(Clone, Copy)]
enum Activation {
    None,
    /// As ReLU.
    AtLeast(f32),
    /// As ReLU6.
    Between(f32, f32),
    /// `x * clip(x * slope + offset, low, high)`, as hard swish.
    Gated([f32; 4]),
}

/// The two operands of a node, if it applies this function.
fn operands(expr: &[Node], node: NodeId, wanted: BinaryFn) -> Option<[NodeId; 2]> {
    match expr[node] {
        Node::Binary(function, a, b) if function == wanted => Some([a, b]),
        _ => None,
    }
}

/// The `x` and the `number` of a node that is `function(x, number)`.
fn with_number(expr: &[Node], node: NodeId, function: BinaryFn) -> Option<(NodeId, f32)> {
    let [x, other] = operands(expr, node, function)?;
    match expr[other] {
        Node::Constant(value) if !constant(value).is_nan() => Some((x, constant(value))),
        _ => None,
    }
}

fn clipped(expr: &[Node], node: NodeId) -> Option<(NodeId, f32, f32)> {
    let (raised, high) = with_number(expr, node, BinaryFn::Minimum)?;
    let (x, low) = with_number(expr, raised, BinaryFn::Maximum)?;
    Some((x, low, high))
}

/// The activation that ends an expression, and the nodes that must all be its argument.
fn activation_of(expr: &[Node]) -> (Activation, [NodeId; 2]) {
    let last = expr.len() - 1;
    let gated = |[x, gate]: [NodeId; 2]| {
        let (shifted, low, high) = clipped(expr, gate)?;
        let (scaled, offset) = with_number(expr, shifted, BinaryFn::Add)?;
        let (same, slope) = with_number(expr, scaled, BinaryFn::Multiply)?;
        Some((Activation::Gated([slope, offset, low, high]), [x, same]))
    };
    if let Some((x, low, high)) = clipped(expr, last) {
        (Activation::Between(low, high), [x; 2])
    } else if let Some((x, low)) = with_number(expr, last, BinaryFn::Maximum) {
        (Activation::AtLeast(low), [x; 2])
    } else {
        let factors = operands(expr, last, BinaryFn::Multiply);
        let found = factors.and_then(|[a, b]| gated([a, b]).or(gated([b, a])));
        found.unwrap_or((Activation::None, [last; 2]))
    }
}

impl<'a> OnePass<'a> {
    pub(super) fn adding(bias: Option<&'a [f32]>) -> Self {
        Self {
            bias,
            residual: None,
            activation: Activation::None,
        }
    }

    pub(super) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    /// Takes in a map of the biased sums, if that has the right form.
    pub(super) fn followed_by(self, expr: &[Node], inputs: &[Input<'a>]) -> Option<Self> {
        let input = |node: NodeId| match expr[node] {
            Node::Input(nth) => Some(&inputs[nth]),
            _ => None,
        };
        let is_sums = |node| matches!(input(node), Some(Input::Sums));
        let (activation, [x, same]) = activation_of(expr);
        let residual = if is_sums(x) && is_sums(same) {
            None
        } else {
            let terms = operands(expr, x, BinaryFn::Add).filter(|_| x == same)?;
            match terms.map(input) {
                [Some(Input::Sums), Some(&Input::Matrix(residual))]
                | [Some(&Input::Matrix(residual)), Some(Input::Sums)] => Some(residual),
                _ => return None,
            }
        };
        Some(Self {
            residual,
            activation,
            ..self
        })
    }

    /// Writes the results to `output`, or else over the sums. Each pixel has `filters` columns.
    #[inline]
    pub(super) fn apply(
        &self,
        isa: Isa,
        sums: Sums<'_>,
        filters: usize,
        output: Option<RectangleMut<'_, f32>>,
    ) {
        vectorized!(isa, |simd| self.apply_in(simd, sums, filters, output));
    }

    #[inline(always)]
    fn apply_in<S: Simd>(
        &self,
        simd: S,
        sums: Sums<'_>,
        filters: usize,
        output: Option<RectangleMut<'_, f32>>,
    ) {
        macro_rules! with {
            (|$x:ident| $result:expr) => {
                self.each_vector(
                    simd,
                    sums,
                    filters,
                    output,
                    #[inline(always)]
                    |$x| $result,
                )
            };
        }
        match self.activation {
            Activation::None => with!(|x| x),
            Activation::AtLeast(low) => with!(|x| at_least(simd, x, low)),
            Activation::Between(low, high) => {
                with!(|x| at_most(simd, at_least(simd, x, low), high))
            }
            Activation::Gated([slope, offset, low, high]) => with!(|x| {
                let scaled = simd.mul_f32s(x, simd.splat_f32s(slope));
                let shifted = simd.add_f32s(scaled, simd.splat_f32s(offset));
                simd.mul_f32s(x, at_most(simd, at_least(simd, shifted, low), high))
            }),
        }
    }

    #[inline(always)]
    fn each_vector<S: Simd>(
        &self,
        simd: S,
        sums: Sums<'_>,
        filters: usize,
        mut output: Option<RectangleMut<'_, f32>>,
        activation: impl Fn(S::f32s) -> S::f32s,
    ) {
        let lanes = size_of::<S::f32s>() / size_of::<f32>();
        let (rows, columns) = (sums.pixels.len(), sums.columns.len());
        assert!(columns.next_multiple_of(lanes) <= sums.width);
        assert!(output.as_ref().is_none_or(|to| to.covers(rows, columns)));
        let block = sums.data[..rows * sums.width].as_mut_ptr();
        let bias = self.bias.map(|all| all[sums.columns.clone()].as_ptr());
        let whole = columns - columns % lanes;
        for (row, pixel) in sums.pixels.enumerate() {
            let first = pixel * filters + sums.columns.start;
            let residual = self.residual.map(|all| all[first..][..columns].as_ptr());
            let own = block.wrapping_add(row * sums.width);
            let to = output.as_mut().map_or(own, |to| to.row_start(row));
            macro_rules! result {
                ($column:expr, |$from:ident| $load:expr) => {{
                    let mut x = own.add($column).cast::<S::f32s>().read_unaligned();
                    if let Some($from) = bias {
                        x = simd.add_f32s(x, $load);
                    }
                    if let Some($from) = residual {
                        x = simd.add_f32s(x, $load);
                    }
                    activation(x)
                }};
            }
            // SAFETY: the row of sums has whole vectors. The bias, the residual and the output have
            // `columns` elements each, and the last vector touches only those.
            unsafe {
                let mut column = 0;
                while column < whole {
                    let x = result!(column, |all| (all.add(column).cast::<S::f32s>())
                        .read_unaligned());
                    to.add(column).cast::<S::f32s>().write_unaligned(x);
                    column += lanes;
                }
                if whole < columns {
                    let len = columns - whole;
                    let rest = |all: *const f32| std::slice::from_raw_parts(all.add(whole), len);
                    let x = result!(whole, |all| simd.partial_load_f32s(rest(all)));
                    simd.partial_store_f32s(std::slice::from_raw_parts_mut(to.add(whole), len), x);
                }
            }
        }
    }
}

/// Keeps a NaN, and gives the bound for an `x` that equals it, as `Maximum` does.
#[inline(always)]
fn at_least<S: Simd>(simd: S, x: S::f32s, bound: f32) -> S::f32s {
    let bound = simd.splat_f32s(bound);
    simd.select_f32s(simd.less_than_or_equal_f32s(x, bound), bound, x)
}

#[inline(always)]
fn at_most<S: Simd>(simd: S, x: S::f32s, bound: f32) -> S::f32s {
    let bound = simd.splat_f32s(bound);
    simd.select_f32s(simd.less_than_or_equal_f32s(bound, x), bound, x)
}
