//! Estimates how long a kernel takes on one CPU core, in nanoseconds, from its op, dtype and sizes.

use super::{
    BinaryFn, Compute, Kernel, Map, Node, Operand, PackedConv, ReduceKind, RowNormKind, UnaryFn,
};

/// A function that is a polynomial on vectors.
const VECTOR_FUNCTION_COST: f64 = 2.0;
/// A function that is called for each element.
const SCALAR_FUNCTION_COST: f64 = 20.0;

fn unary_cost(function: UnaryFn, compute: Compute) -> f64 {
    use UnaryFn::*;
    match function {
        Negative | Abs | Sign | IsFinite | Floor | Ceil | Round | Sqrt | Rsqrt | Reciprocal => 1.0,
        Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh => SCALAR_FUNCTION_COST,
        Exp | Expm1 | Log | Log1p | Sin | Cos | Tanh | Erf | Sigmoid | Silu | Gelu | GeluTanh => {
            match compute {
                Compute::F32 => VECTOR_FUNCTION_COST,
                _ => SCALAR_FUNCTION_COST,
            }
        }
    }
}

fn binary_cost(function: BinaryFn, compute: Compute) -> f64 {
    use BinaryFn::*;
    match (function, compute) {
        (Pow, Compute::F32) => 4.0 * VECTOR_FUNCTION_COST,
        (Pow, Compute::F64) | (Atan2, _) => 3.0 * SCALAR_FUNCTION_COST,
        (Pow, _) | (FloorDivide | Remainder | Fmod, Compute::F32 | Compute::F64) => {
            SCALAR_FUNCTION_COST
        }
        (FloorDivide | Remainder | Fmod, _) => 5.0,
        _ => 1.0,
    }
}

fn exp_cost(input: &Operand) -> f64 {
    unary_cost(UnaryFn::Exp, Compute::of(input.dtype))
}

/// How many `f32` multiply-adds take as long as one on this input.
fn product_factor(input: &Operand) -> f64 {
    match Compute::of(input.dtype) {
        Compute::F32 => 1.0,
        Compute::F64 => 2.0,
        _ if input.dtype.block_bytes() <= 4 => 2.0,
        _ => 8.0,
    }
}

impl Map {
    pub(super) fn cost_per_element(&self) -> f64 {
        let of_node = |node: &Node| match *node {
            Node::Unary(function, _) => unary_cost(function, self.compute),
            Node::Binary(function, ..) => binary_cost(function, self.compute),
            _ => 1.0,
        };
        self.expr.iter().map(of_node).sum()
    }
}

impl Kernel {
    /// Roughly how many nanoseconds it takes on one CPU core. Only scheduling depends on this.
    pub fn cost(&self) -> f64 {
        let count = |operand: &Operand| operand.layout.count() as f64;
        let last = |operand: &Operand| *operand.shape().last().unwrap_or(&1) as f64;
        let touched: f64 = self
            .inputs()
            .into_iter()
            .chain(self.outputs())
            .map(count)
            .sum();
        let products = |count: f64| touched / 4.0 + count / 16.0;
        let for_each_sum = self.epilogue().map_or(0.0, |epilogue| {
            2.0 + epilogue.map.as_ref().map_or(0.0, Map::cost_per_element)
        });
        match self {
            Self::Matmul(k) => {
                products(count(&k.output) * last(&k.a) * product_factor(&k.a))
                    + count(&k.output) * for_each_sum
            }
            Self::Attention(k) => {
                let texts = k.segments.as_ref().map_or(1.0, |all| count(all) - 1.0);
                let keys = k.key.shape()[k.key.rank() - 2] as f64 / texts;
                let queries = count(&k.output) / last(&k.output);
                let sums = (last(&k.query) + last(&k.output)) * product_factor(&k.query);
                products(queries * keys * (sums + 16.0 * exp_cost(&k.query)))
            }
            Self::Conv(k) => {
                let depth = count(&k.weight) / k.weight.shape()[0] as f64;
                products(count(&k.output) * depth * product_factor(&k.input))
                    + count(&k.output) * for_each_sum
            }
            Self::PackedConv(k) => k.cost(),
            Self::ConvChain(k) => k.stages.iter().map(PackedConv::cost).sum(),
            Self::Pool(k) => {
                // Each output row reads whole input rows, whatever the stride.
                let [down, along] = k.windows.map(|window| window.size as f64);
                let rows = count(&k.output) / last(&k.output);
                touched + rows * last(&k.input) * down + count(&k.output) * along
            }
            Self::IntegerConv(k) => {
                products(count(&k.output) * k.depth() as f64 / 2.0)
                    + count(&k.output) * for_each_sum
            }
            Self::Search(k) => count(&k.output) * 4.0 * (count(&k.sorted) + 2.0).log2(),
            Self::EmbeddingBag(k) => count(&k.output) + count(&k.indices) * (last(&k.table) + 20.0),
            // At worst every box is kept.
            Self::Nms(k) => count(&k.output) * (30.0 + last(&k.output) / 4.0),
            Self::Nearest(k) => k.cost(),
            Self::EncodeBits(k) => count(&k.vectors) * 4.0,
            Self::Det(k) => touched * (4.0 + last(&k.input) / 8.0),
            Self::Tokenize(k) => count(&k.rows) * 1000.0,
            Self::Detokenize(_) | Self::FindStrings(_) | Self::GroupTokens(_) => touched * 50.0,
            Self::DecodePicture(k) => count(&k.pixels) * 3.0,
            // A small file may hold a large picture, so none counts as quick work.
            Self::FitPictures(k) => count(&k.files) * 1e6 + count(&k.pixels),
            Self::Convert(k) if !k.output.dtype.is_plain() => touched * 30.0,
            Self::Sort(_) | Self::Random(_) | Self::Resample(_) => touched * 10.0,
            Self::Map(k) => count(&k.output) * k.cost_per_element(),
            Self::RowNorm(k)
                if matches!(k.kind, RowNormKind::Softmax | RowNormKind::LogSoftmax) =>
            {
                touched + count(&k.input) * exp_cost(&k.input)
            }
            Self::Reduce(k) => match k.kind {
                ReduceKind::Norm { p } | ReduceKind::Divisor { p, .. }
                    if p.is_finite() && ![0.0, 1.0, 2.0].contains(&p) =>
                {
                    touched + count(&k.input) * binary_cost(BinaryFn::Pow, Compute::F64)
                }
                _ => touched,
            },
            _ => touched,
        }
    }

    /// What each byte in the length of the longest string may add to [`Self::cost`].
    pub fn cost_per_string_byte(&self) -> f64 {
        let count = |operand: &Operand| operand.layout.count() as f64;
        match self {
            Self::JoinStrings(k) => count(&k.output) / 4.0,
            Self::PickStrings(k) => count(&k.output) / 4.0,
            Self::EqualStrings(k) => count(&k.output) / 8.0,
            Self::FindStrings(k) => count(&k.input) + count(&k.members),
            Self::Tokenize(k) => count(&k.rows) * 30.0,
            Self::GroupTokens(k) => count(&k.rows),
            Self::MeasurePicture(_) => 0.25,
            Self::DecodePicture(_) => 20.0,
            Self::FitPictures(k) => count(&k.files) * 20.0,
            _ => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::super::{Matmul, Slot};
    use super::*;
    use crate::tensor::{DType, Layout};
    use crate::testing::shape;

    fn square(dtype: DType) -> Operand {
        Operand {
            slot: Slot(0),
            dtype,
            layout: Layout::contiguous(shape(&[256, 256])),
        }
    }

    #[test]
    fn a_map_is_priced_by_its_function_and_dtype() {
        let cost = |function, dtype| {
            let map = Map {
                expr: smallvec![Node::Input(0), Node::Binary(function, 0, 0)],
                compute: Compute::of(dtype),
                inputs: smallvec![square(dtype)],
                output: square(dtype),
            };
            Kernel::from(map).cost()
        };
        let pow = cost(BinaryFn::Pow, DType::F64);
        assert!(pow > 20.0 * cost(BinaryFn::Add, DType::F64));
        assert!(pow > 4.0 * cost(BinaryFn::Pow, DType::F32));
    }

    #[test]
    fn a_product_is_priced_by_its_dtype() {
        let cost = |dtype| {
            let matmul = Matmul {
                a: square(dtype),
                b: square(dtype),
                scales: None,
                bias: None,
                fast: false,
                output: square(dtype),
                epilogue: None,
            };
            Kernel::from(matmul).cost()
        };
        assert!(cost(DType::F32) < cost(DType::F64) && cost(DType::F64) < cost(DType::I64));
    }
}
