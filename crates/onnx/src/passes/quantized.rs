//! Moves what follows an integer product into it: offsets, scales, a bias, quantisation and a
//! residual. Also keeps codes as they are where dequantising and quantising would cancel, and makes
//! one op of each conversion that is left.

use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, PoolKind, Requantization, ResidualSum, Rounding, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::ops::{
    Arithmetic, Dequantize, IntegerProduct, Join, Op, Pool, Quantize, Relu, Term, ToDtype, Unary,
};
use tenside_graph::{Dim, Value};

use super::rewriter::{Rewriter, either_order, values_of, want};
use crate::builder::Tensor;

/// With a scale in this range, no ratio of two scales and no code's number overflows or underflows.
const USUAL_SCALES: std::ops::RangeInclusive<f32> = 1e-18..=1e18;

/// A product whose result has this dtype, and that only one operand reads.
fn product_of(graph: &Rewriter, value: Value, dtype: DType) -> Option<IntegerProduct> {
    match graph.sole_producer(value)? {
        Op::IntegerProduct(product) if product.dtype == dtype => Some(product),
        _ => None,
    }
}

/// The input of an op that converts it to `wanted`.
fn converted(op: &Op, wanted: DType) -> Option<Value> {
    match *op {
        Op::ToDtype(ToDtype { input, dtype, .. }) if dtype == Some(wanted) => Some(input),
        _ => None,
    }
}

/// For an op that applies `function` to a value and a term, both ways of naming the two.
fn value_and_term(op: &Op, wanted: BinaryFn) -> Vec<(Value, Term)> {
    let named = |(own, other)| match own {
        Term::Value(value) => Some((value, other)),
        Term::Scalar(_) => None,
    };
    match *op {
        Op::Arithmetic(Arithmetic { function, a, b }) if function == wanted => {
            [(a, b), (b, a)].into_iter().filter_map(named).collect()
        }
        _ => Vec::new(),
    }
}

/// The value and the number, if an op is `function(value, number)`.
fn with_number(op: &Op, wanted: BinaryFn) -> Option<(Value, f32)> {
    match *op {
        Op::Arithmetic(Arithmetic {
            function,
            a: Term::Value(value),
            b: Term::Scalar(number),
        }) if function == wanted => Some((value, number.to_f64() as f32)),
        _ => None,
    }
}

/// A term as a vector for the product's filters, if it varies along no other axis of the result.
fn for_each_filter(
    graph: &Rewriter,
    product: &IntegerProduct,
    term: Term,
    [sums, result]: [&Tensor; 2],
) -> Result<Option<Value>> {
    let b = graph.builder;
    want!(sums.shape() == result.shape());
    let filters = result.dim(product.channel_axis())?;
    let own = match term {
        Term::Scalar(number) => b.scalar(result.dtype(), number)?,
        Term::Value(value) => {
            want!(Some(own) = graph.tensor(value));
            own
        }
    };
    let is_along_filters = own.dim(product.channel_axis()).ok() == Some(filters)
        && own.fixed_count().map(Dim::Fixed) == Some(filters);
    let fits = is_along_filters || own.fixed_count() == Some(1);
    want!(fits);
    let mut vector = b.broadcast_to(&b.flatten(&own)?, &[filters])?;
    if vector.as_constant().is_some() {
        vector = b.contiguous(&vector)?;
    }
    b.value(&vector).map(Some)
}

/// A product plus a number for each filter: i32 offsets, or an f32 bias.
pub(super) fn bias(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(matches!(result.dtype(), DType::I32 | DType::F32));
    for (value, term) in value_and_term(op, BinaryFn::Add) {
        if let Some(mut product) = product_of(graph, value, result.dtype())
            && let Some(sums) = graph.tensor(value)
            && let Some(vector) = for_each_filter(graph, &product, term, [&sums, result])?
        {
            let field = match result.dtype() {
                DType::I32 => &mut product.offsets,
                _ => &mut product.bias,
            };
            want!(field.replace(vector).is_none());
            return graph.builder.emit_like(product, result).map(Some);
        }
    }
    Ok(None)
}

/// A product's sums as f32, times a number for each filter.
pub(super) fn scales(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    for (value, term) in value_and_term(op, BinaryFn::Multiply) {
        if let Some(sums) = (graph.sole_producer(value)).and_then(|op| converted(&op, DType::F32))
            && let Some(mut product) = product_of(graph, sums, DType::I32)
            && let Some(sums) = graph.tensor(sums)
            && let Some(vector) = for_each_filter(graph, &product, term, [&sums, result])?
        {
            product.scales = Some(vector);
            product.dtype = DType::F32;
            return graph.builder.emit_like(product, result).map(Some);
        }
    }
    Ok(None)
}

/// The lowest and the highest code.
fn code_range(dtype: DType) -> Option<[f32; 2]> {
    match dtype {
        DType::U8 => Some([0.0, 255.0]),
        DType::I8 => Some([-128.0, 127.0]),
        _ => None,
    }
}

fn is_code(number: f32, dtype: DType) -> bool {
    code_range(dtype)
        .is_some_and(|[min, max]| (min..=max).contains(&number) && number.fract() == 0.0)
}

/// Ops that quantise f32 with one constant scale and zero point.
struct Quantizer {
    input: Value,
    scale: f32,
    rounding: Rounding,
}

impl Quantizer {
    /// `op` is the last of them, and nothing else reads what they pass on.
    fn ending_in(graph: &Rewriter, op: &Op, dtype: DType) -> Option<Self> {
        let [min_code, max_code] = code_range(dtype)?;
        let undo = |value: Value, function: BinaryFn, neutral: f32| {
            let own = graph.sole_producer(value);
            (own.and_then(|op| with_number(&op, function))).unwrap_or((value, neutral))
        };
        let (rounded, zero_point) = undo(converted(op, dtype)?, BinaryFn::Add, 0.0);
        let Op::Unary(Unary {
            function: UnaryFn::Round,
            input: steps,
        }) = graph.sole_producer(rounded)?
        else {
            return None;
        };
        let (input, scale) = undo(steps, BinaryFn::Divide, 1.0);
        let is_usual = is_code(zero_point, dtype)
            && USUAL_SCALES.contains(&scale)
            && graph.tensor(input)?.dtype() == DType::F32;
        let rounding = Rounding {
            min_steps: (min_code - zero_point) as i16,
            max_steps: (max_code - zero_point) as i16,
            zero_point: zero_point as i16,
        };
        is_usual.then_some(Self {
            input,
            scale,
            rounding,
        })
    }

    /// Takes in the ops that clip its input, which only narrow the range of codes.
    fn with_clipping(mut self, graph: &Rewriter) -> Self {
        let mut range = [self.rounding.min_steps, self.rounding.max_steps];
        while let Some((input, end, limit)) = graph.sole_producer(self.input).and_then(clipping) {
            range[end] = ((limit / self.scale).round_ties_even() as i16).clamp(range[0], range[1]);
            self.input = input;
        }
        [self.rounding.min_steps, self.rounding.max_steps] = range;
        self
    }
}

/// The input and the limit of an op that clips, with 0 for a lower limit and 1 for an upper one.
fn clipping(op: Op) -> Option<(Value, usize, f32)> {
    if let Op::Relu(Relu { input }) = op {
        return Some((input, 0, 0.0));
    }
    let mut ends = [BinaryFn::Maximum, BinaryFn::Minimum]
        .into_iter()
        .enumerate();
    ends.find_map(|(end, function)| {
        let (input, limit) = with_number(&op, function)?;
        (!limit.is_nan()).then_some((input, end, limit))
    })
}

/// Ops that dequantise codes to f32 with one constant scale and zero point.
struct Dequantizer {
    codes: Value,
    scale: f32,
    zero_point: i16,
    /// Whether only one operand reads each of their results.
    is_sole: bool,
}

impl Dequantizer {
    fn giving(graph: &Rewriter, numbers: Value, dtype: DType) -> Option<Self> {
        let mut own = Self::ending_in(graph, &graph.producer(numbers)?, dtype)?;
        own.is_sole &= graph.sole_producer(numbers).is_some();
        Some(own)
    }

    fn ending_in(graph: &Rewriter, op: &Op, dtype: DType) -> Option<Self> {
        let (steps, scale) = with_number(op, BinaryFn::Multiply)?;
        let centring = with_number(&graph.producer(steps)?, BinaryFn::Subtract);
        let (wide, zero_point) = centring.unwrap_or((steps, 0.0));
        let codes = converted(&graph.producer(wide)?, DType::F32)?;
        let is_usual = graph.tensor(codes)?.dtype() == dtype
            && is_code(zero_point, dtype)
            && USUAL_SCALES.contains(&scale);
        let mut results = [steps, wide].into_iter();
        is_usual.then_some(Self {
            codes,
            scale,
            zero_point: zero_point as i16,
            is_sole: results.all(|value| graph.sole_producer(value).is_some()),
        })
    }
}

/// A product's f32 result, quantised.
pub(super) fn requantize(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    want!(Some(quantizer) = Quantizer::ending_in(graph, op, result.dtype()));
    let quantizer = quantizer.with_clipping(graph);
    want!(Some(mut product) = product_of(graph, quantizer.input, DType::F32));
    let b = graph.builder;
    for vector in [&mut product.scales, &mut product.bias]
        .into_iter()
        .flatten()
    {
        want!(Some(own) = graph.tensor(*vector));
        *vector = b.value(&b.div(own, f64::from(quantizer.scale))?)?;
    }
    product.dtype = result.dtype();
    product.requantization = Some(Requantization {
        residual: None,
        rounding: quantizer.rounding,
    });
    b.emit_like(product, result).map(Some)
}

/// The quantised sum of a product's codes and other codes of the same shape.
pub(super) fn residual(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let dtype = result.dtype();
    want!(Some(quantizer) = Quantizer::ending_in(graph, op, dtype));
    let quantizer = quantizer.with_clipping(graph);
    want!(Some(sum) = graph.sole_producer(quantizer.input));
    want!(Some(terms) = values_of(&sum, BinaryFn::Add));
    let has_shape = |value| (graph.tensor(value)).is_some_and(|x| x.shape() == result.shape());
    want!(terms.into_iter().all(has_shape));
    for terms in either_order(terms) {
        want!([Some(own), Some(other)] = terms.map(|term| Dequantizer::giving(graph, term, dtype)));
        if let Some(mut product) = product_of(graph, own.codes, dtype).filter(|_| own.is_sole)
            && let Some(Requantization {
                residual: None,
                rounding,
            }) = product.requantization
            && rounding.zero_point == own.zero_point
        {
            let sum = ResidualSum {
                rounding,
                factor: own.scale / quantizer.scale,
                zero_point: other.zero_point,
                residual_factor: other.scale / quantizer.scale,
            };
            product.residual = Some(other.codes);
            product.requantization = Some(Requantization {
                residual: Some(sum),
                rounding: quantizer.rounding,
            });
            return graph.builder.emit_like(product, result).map(Some);
        }
    }
    Ok(None)
}

/// Codes that are dequantised, perhaps pooled by their maximum, and quantised as they were before.
pub(super) fn same_codes(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let b = graph.builder;
    want!(b.is_for_cpu());
    want!(Some(quantizer) = Quantizer::ending_in(graph, op, result.dtype()));
    let pool = match graph.sole_producer(quantizer.input) {
        Some(Op::Pool(pool)) if matches!(pool.kind, PoolKind::Max) => Some(pool),
        _ => None,
    };
    let numbers = pool.as_ref().map_or(quantizer.input, |pool| pool.input);
    want!(Some(source) = Dequantizer::giving(graph, numbers, result.dtype()));
    let Quantizer {
        scale, rounding, ..
    } = quantizer;
    want!(source.scale == scale && source.zero_point == rounding.zero_point);
    let input = source.codes;
    match pool {
        Some(pool) => b.emit_like(Pool { input, ..pool }, result).map(Some),
        None => Ok(graph.tensor(input)),
    }
}

/// Dequantisation that no product took in.
pub(super) fn dequantize(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let mut dtypes = [DType::U8, DType::I8].into_iter();
    want!(Some(own) = dtypes.find_map(|dtype| Dequantizer::ending_in(graph, op, dtype)));
    let dequantize = Dequantize {
        input: own.codes,
        scale: own.scale.into(),
        zero_point: own.zero_point.into(),
    };
    graph.builder.emit_like(dequantize, result).map(Some)
}

/// Quantisation that no product took in. The parts of a join are quantised before they are joined.
pub(super) fn quantize(graph: &Rewriter, op: &Op, result: &Tensor) -> Result<Option<Tensor>> {
    let b = graph.builder;
    want!(Some(own) = Quantizer::ending_in(graph, op, result.dtype()));
    let quantize = Quantize {
        input: own.input,
        scale: own.scale.into(),
        zero_point: own.rounding.zero_point.into(),
        dtype: result.dtype(),
    };
    let Some(Op::Join(join)) = graph.sole_producer(own.input) else {
        return b.emit_like(quantize, result).map(Some);
    };
    let mut inputs = Vec::new();
    for part in join.inputs {
        want!(Some(codes) = codes_of_part(graph, part, &quantize)?);
        inputs.push(b.value(&codes)?);
    }
    b.emit_like(Join { inputs, ..join }, result).map(Some)
}

fn codes_of_part(graph: &Rewriter, part: Value, quantize: &Quantize) -> Result<Option<Tensor>> {
    let b = graph.builder;
    want!(Some(mut numbers) = graph.tensor(part));
    if let Some(Op::Dequantize(source)) = graph.producer(part) {
        want!(Some(codes) = graph.tensor(source.input));
        let is_same = codes.dtype() == quantize.dtype
            && source.scale == quantize.scale
            && source.zero_point == quantize.zero_point;
        if is_same {
            return Ok(Some(codes));
        }
        // Side by side, the two become one kernel.
        numbers = b.emit_like(source, &numbers)?;
    }
    let own = Quantize {
        input: b.value(&numbers)?,
        ..*quantize
    };
    (b.emit(own, quantize.dtype, numbers.shape().to_vec())).map(Some)
}
