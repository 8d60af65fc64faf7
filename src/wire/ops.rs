//! Turns each op's message into the typed op, with its defaults filled in.

use tenside_core::error::{Result, bail};
use tenside_core::kernel::{
    BagMode, BinaryFn, Filter, PoolKind, ReduceKind, Scalar, ScatterMode, UnaryFn,
};
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{self, Frequencies, Op, PadMode, Predicate, Rounding, Term};

use super::GraphBuilder;
use super::fields::{WireTerm, choice, dtype_or};
use super::literal::Given;
use crate::proto::step::Op as Wire;
use crate::proto::{self, Precision, ResizeMode, RopeLayout, WireDType, arange, create, pad, rope};

impl GraphBuilder {
    /// `outputs` is how many results the step names. Any nodes that the op rests on are added.
    pub(super) fn typed_op(&mut self, op: Wire, outputs: usize) -> Result<Op> {
        Ok(match op {
            Wire::Create(m) => self.create(m)?,
            Wire::Arange(m) => self.arange(m)?,
            Wire::Linspace(m) => Op::from(ops::Linspace {
                dtype: dtype_or(m.dtype, DType::F32)?,
                start: m.start,
                stop: m.stop,
                count: self.dim("count", m.count, m.dynamic_count)?,
                exclude_stop: m.exclude_stop,
            }),
            Wire::Eye(m) => self.eye(m)?,
            Wire::RandomUniform(m) => Op::from(ops::RandomUniform {
                dtype: dtype_or(m.dtype, DType::F32)?,
                shape: self.dims("shape", m.shape, m.dynamic_shape)?,
                seed: m.seed,
                low: m.low,
                high: m.high.unwrap_or(1.0),
            }),
            Wire::RandomNormal(m) => Op::from(ops::RandomNormal {
                dtype: dtype_or(m.dtype, DType::F32)?,
                shape: self.dims("shape", m.shape, m.dynamic_shape)?,
                seed: m.seed,
                mean: m.mean,
                std: m.std.unwrap_or(1.0),
            }),
            Wire::SizeOf(m) => self.size_of(m)?,
            Wire::ToSize(m) => Op::from(ops::ToSize {
                input: self.operand(m.input)?,
                rounding: rounding(m.rounding)?,
            }),

            Wire::Transpose(m) => Op::from(ops::Transpose {
                input: self.operand(m.input)?,
                axes: m.axes,
            }),
            Wire::Slice(m) => Op::from(ops::Slice {
                input: self.operand(m.input)?,
                ranges: self.ranges(m.ranges)?,
            }),
            Wire::BroadcastTo(m) => Op::from(ops::BroadcastTo {
                input: self.operand(m.input)?,
                shape: self.dims("shape", m.shape, m.dynamic_shape)?,
                like: self.optional(m.like),
            }),
            Wire::Squeeze(m) => Op::from(ops::Squeeze {
                input: self.operand(m.input)?,
                axes: m.axes,
            }),
            Wire::ExpandDims(m) => Op::from(ops::ExpandDims {
                input: self.operand(m.input)?,
                axes: m.axes,
            }),
            Wire::Split(m) => Op::from(ops::Split {
                input: self.operand(m.input)?,
                axis: m.axis,
                parts: outputs,
                sizes: self.dims("sizes", m.sizes, m.dynamic_sizes)?,
            }),
            Wire::AsStrided(m) => Op::from(ops::AsStrided {
                input: self.operand(m.input)?,
                shape: self.dims("shape", m.shape, m.dynamic_shape)?,
                strides: m.strides,
                offset: m.offset,
            }),
            Wire::Bitcast(m) => Op::from(ops::Bitcast {
                input: self.operand(m.input)?,
                dtype: DType::from_wire(m.dtype)?,
            }),
            Wire::Reshape(m) => Op::from(ops::Reshape {
                input: self.operand(m.input)?,
                shape: self.dims("shape", m.shape, m.dynamic_shape)?,
                like: self.optional(m.like),
            }),
            Wire::Flatten(m) => Op::from(ops::Flatten {
                input: self.operand(m.input)?,
                start_axis: m.start_axis,
                end_axis: m.end_axis.unwrap_or(-1),
            }),
            Wire::Unflatten(m) => Op::from(ops::Unflatten {
                input: self.operand(m.input)?,
                axis: m.axis,
                sizes: self.dims("sizes", m.sizes, m.dynamic_sizes)?,
            }),

            Wire::Contiguous(m) => Op::from(ops::Copy {
                input: self.operand(m.input)?,
                unless_contiguous: true,
            }),
            Wire::Copy(m) => Op::from(ops::Copy {
                input: self.operand(m.input)?,
                unless_contiguous: false,
            }),
            Wire::ToDtype(m) => Op::from(ops::ToDtype {
                input: self.operand(m.input)?,
                dtype: DType::from_optional_wire(m.dtype)?,
                like: self.optional(m.like),
                saturate: m.saturate,
            }),
            Wire::ToDevice(m) => Op::from(ops::ToDevice {
                input: self.operand(m.input)?,
                device: m.device.parse()?,
            }),
            Wire::Concat(m) => self.join(m, false)?,
            Wire::Stack(m) => self.join(m, true)?,
            Wire::Pad(m) => self.pad(m)?,
            Wire::Tile(m) => Op::from(ops::Tile {
                input: self.operand(m.input)?,
                repetitions: self.dims("repetitions", m.repetitions, m.dynamic_repetitions)?,
            }),
            Wire::Tril(m) => Op::from(ops::Triangle {
                input: self.operand(m.input)?,
                diagonal: m.diagonal,
                keeps_lower: true,
            }),
            Wire::Triu(m) => Op::from(ops::Triangle {
                input: self.operand(m.input)?,
                diagonal: m.diagonal,
                keeps_lower: false,
            }),

            Wire::Take(m) => Op::from(ops::Take {
                input: self.operand(m.input)?,
                indices: self.operand(m.indices)?,
                axis: m.axis,
                dtype: DType::from_optional_wire(m.dtype)?,
            }),
            Wire::TakeAlongAxis(m) => Op::from(ops::TakeAlongAxis {
                input: self.operand(m.input)?,
                indices: self.operand(m.indices)?,
                axis: m.axis.unwrap_or(-1),
            }),
            Wire::Scatter(m) => Op::from(ops::Scatter {
                input: self.operand(m.input)?,
                indices: self.operand(m.indices)?,
                updates: self.operand(m.updates)?,
                axis: m.axis.unwrap_or(-1),
                mode: scatter_mode(m.mode)?,
            }),
            Wire::SliceUpdate(m) => Op::from(ops::SliceUpdate {
                input: self.operand(m.input)?,
                update: self.operand(m.update)?,
                ranges: self.ranges(m.ranges)?,
            }),
            Wire::EmbeddingBag(m) => Op::from(ops::EmbeddingBag {
                table: self.operand(m.table)?,
                indices: self.operand(m.indices)?,
                offsets: self.optional(m.offsets),
                weights: self.optional(m.weights),
                mode: bag_mode(m.mode)?,
                padding_index: m.padding_index,
            }),
            Wire::Nonzero(m) => {
                let input = self.operand(m.input)?;
                self.graph.begin_nonzero(input, &self.provenance)?
            }

            Wire::Negative(m) => self.unary(m, UnaryFn::Negative)?,
            Wire::Abs(m) => self.unary(m, UnaryFn::Abs)?,
            Wire::Sign(m) => self.unary(m, UnaryFn::Sign)?,
            Wire::Sqrt(m) => self.unary(m, UnaryFn::Sqrt)?,
            Wire::Rsqrt(m) => self.unary(m, UnaryFn::Rsqrt)?,
            Wire::Reciprocal(m) => self.unary(m, UnaryFn::Reciprocal)?,
            Wire::Exp(m) => self.unary(m, UnaryFn::Exp)?,
            Wire::Expm1(m) => self.unary(m, UnaryFn::Expm1)?,
            Wire::Log(m) => self.unary(m, UnaryFn::Log)?,
            Wire::Log1p(m) => self.unary(m, UnaryFn::Log1p)?,
            Wire::Sin(m) => self.unary(m, UnaryFn::Sin)?,
            Wire::Cos(m) => self.unary(m, UnaryFn::Cos)?,
            Wire::Tanh(m) => self.unary(m, UnaryFn::Tanh)?,
            Wire::Tan(m) => self.unary(m, UnaryFn::Tan)?,
            Wire::Asin(m) => self.unary(m, UnaryFn::Asin)?,
            Wire::Acos(m) => self.unary(m, UnaryFn::Acos)?,
            Wire::Atan(m) => self.unary(m, UnaryFn::Atan)?,
            Wire::Sinh(m) => self.unary(m, UnaryFn::Sinh)?,
            Wire::Cosh(m) => self.unary(m, UnaryFn::Cosh)?,
            Wire::Asinh(m) => self.unary(m, UnaryFn::Asinh)?,
            Wire::Acosh(m) => self.unary(m, UnaryFn::Acosh)?,
            Wire::Atanh(m) => self.unary(m, UnaryFn::Atanh)?,
            Wire::Erf(m) => self.unary(m, UnaryFn::Erf)?,
            Wire::Floor(m) => self.unary(m, UnaryFn::Floor)?,
            Wire::Ceil(m) => self.unary(m, UnaryFn::Ceil)?,
            Wire::Round(m) => self.unary(m, UnaryFn::Round)?,
            Wire::Sigmoid(m) => self.unary(m, UnaryFn::Sigmoid)?,
            Wire::Silu(m) => self.unary(m, UnaryFn::Silu)?,
            Wire::Gelu(m) => Op::from(ops::Unary {
                function: if m.approximate {
                    UnaryFn::GeluTanh
                } else {
                    UnaryFn::Gelu
                },
                input: self.operand(m.input)?,
            }),
            Wire::Isnan(m) => self.classify(m, Predicate::IsNan)?,
            Wire::Isfinite(m) => self.classify(m, Predicate::IsFinite)?,
            Wire::LogicalNot(m) => self.classify(m, Predicate::IsZero)?,
            Wire::BitwiseInvert(m) => Op::from(ops::BitwiseInvert {
                input: self.operand(m.input)?,
            }),
            Wire::Relu(m) => Op::from(ops::Relu {
                input: self.operand(m.input)?,
            }),
            Wire::LeakyRelu(m) => Op::from(ops::Rectifier {
                input: self.operand(m.input)?,
                curve: None,
                factor: m.negative_slope.unwrap_or(0.01),
            }),
            Wire::Elu(m) => Op::from(ops::Rectifier {
                input: self.operand(m.input)?,
                curve: Some(UnaryFn::Expm1),
                factor: m.alpha.unwrap_or(1.0),
            }),

            Wire::Add(m) => self.arithmetic(m, BinaryFn::Add)?,
            Wire::Subtract(m) => self.arithmetic(m, BinaryFn::Subtract)?,
            Wire::Multiply(m) => self.arithmetic(m, BinaryFn::Multiply)?,
            Wire::Divide(m) => self.arithmetic(m, BinaryFn::Divide)?,
            Wire::FloorDivide(m) => self.arithmetic(m, BinaryFn::FloorDivide)?,
            Wire::Remainder(m) => self.arithmetic(m, BinaryFn::Remainder)?,
            Wire::Pow(m) => self.arithmetic(m, BinaryFn::Pow)?,
            Wire::Maximum(m) => self.arithmetic(m, BinaryFn::Maximum)?,
            Wire::Minimum(m) => self.arithmetic(m, BinaryFn::Minimum)?,
            Wire::Fmod(m) => self.arithmetic(m, BinaryFn::Fmod)?,
            Wire::Atan2(m) => self.arithmetic(m, BinaryFn::Atan2)?,
            Wire::BitwiseAnd(m) => self.arithmetic(m, BinaryFn::BitwiseAnd)?,
            Wire::BitwiseOr(m) => self.arithmetic(m, BinaryFn::BitwiseOr)?,
            Wire::BitwiseXor(m) => self.arithmetic(m, BinaryFn::BitwiseXor)?,
            Wire::BitwiseLeftShift(m) => self.arithmetic(m, BinaryFn::ShiftLeft)?,
            Wire::BitwiseRightShift(m) => self.arithmetic(m, BinaryFn::ShiftRight)?,
            Wire::Equal(m) => self.compare(m, BinaryFn::Equal, false)?,
            Wire::NotEqual(m) => self.compare(m, BinaryFn::NotEqual, false)?,
            Wire::Less(m) => self.compare(m, BinaryFn::Less, false)?,
            Wire::LessEqual(m) => self.compare(m, BinaryFn::LessEqual, false)?,
            Wire::Greater(m) => self.compare(m, BinaryFn::Less, true)?,
            Wire::GreaterEqual(m) => self.compare(m, BinaryFn::LessEqual, true)?,
            Wire::LogicalAnd(m) => self.compare(m, BinaryFn::And, false)?,
            Wire::LogicalOr(m) => self.compare(m, BinaryFn::Or, false)?,
            Wire::LogicalXor(m) => self.compare(m, BinaryFn::Xor, false)?,
            Wire::Where(m) => Op::from(ops::Where {
                condition: self.operand(m.condition)?,
                a: self.term(m.if_true)?,
                b: self.term(m.if_false)?,
            }),
            Wire::Clip(m) => Op::from(ops::Clip {
                input: self.operand(m.input)?,
                min: self.optional_term(m.lower)?,
                max: self.optional_term(m.upper)?,
            }),

            Wire::Sum(m) => self.reduce(ReduceKind::Sum, m.input, m.axes, m.keepdims)?,
            Wire::Prod(m) => self.reduce(ReduceKind::Prod, m.input, m.axes, m.keepdims)?,
            Wire::Mean(m) => self.reduce(ReduceKind::Mean, m.input, m.axes, m.keepdims)?,
            Wire::Max(m) => self.reduce(ReduceKind::Max, m.input, m.axes, m.keepdims)?,
            Wire::Min(m) => self.reduce(ReduceKind::Min, m.input, m.axes, m.keepdims)?,
            Wire::Any(m) => self.reduce(ReduceKind::Any, m.input, m.axes, m.keepdims)?,
            Wire::All(m) => self.reduce(ReduceKind::All, m.input, m.axes, m.keepdims)?,
            Wire::Var(m) => {
                let correction = m.correction;
                self.reduce(ReduceKind::Var { correction }, m.input, m.axes, m.keepdims)?
            }
            Wire::VectorNorm(m) => {
                let p = m.p.unwrap_or(2.0);
                self.reduce(ReduceKind::Norm { p }, m.input, m.axes, m.keepdims)?
            }
            Wire::Argmax(m) => self.arg_reduce(m, ReduceKind::ArgMax)?,
            Wire::Argmin(m) => self.arg_reduce(m, ReduceKind::ArgMin)?,
            Wire::CumulativeSum(m) => Op::from(ops::CumulativeSum {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
            }),
            Wire::CumulativeProd(m) => Op::from(ops::CumulativeProd {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
            }),

            Wire::TopK(m) => Op::from(ops::TopK {
                input: self.operand(m.input)?,
                k: self.dim("k", m.k, m.dynamic_k)?,
                axis: m.axis.unwrap_or(-1),
                smallest: m.smallest,
                mask: self.optional(m.mask),
            }),
            Wire::Sort(m) => Op::from(ops::Sort {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
                descending: m.descending,
                gives_indices: false,
            }),
            Wire::Argsort(m) => Op::from(ops::Sort {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
                descending: m.descending,
                gives_indices: true,
            }),
            Wire::Unique(m) => {
                let input = self.operand(m.input)?;
                self.graph.begin_unique(input, outputs, &self.provenance)?
            }
            Wire::Searchsorted(m) => Op::from(ops::SearchSorted {
                sorted: self.operand(m.sorted)?,
                values: self.operand(m.values)?,
                right: m.right,
            }),
            Wire::Isin(m) => Op::from(ops::IsIn {
                input: self.operand(m.input)?,
                members: self.operand(m.members)?,
            }),
            Wire::Nms(m) => self.nms(m)?,

            Wire::Matmul(m) => Op::from(ops::Matmul {
                a: self.operand(m.a)?,
                b: self.operand(m.b)?,
                transpose_a: m.transpose_a,
                transpose_b: m.transpose_b,
                bias: self.optional(m.bias),
                b_scales: self.optional(m.b_scales),
                dtype: DType::from_optional_wire(m.dtype)?,
                fast: choice::<Precision>(m.precision, "precision")? == Precision::Fast,
            }),
            Wire::QuantizeRows(m) => Op::from(ops::QuantizeRows {
                input: self.operand(m.input)?,
            }),
            Wire::Det(m) => Op::from(ops::Det {
                input: self.operand(m.input)?,
            }),

            Wire::Softmax(m) => Op::from(ops::Softmax {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
                log: false,
            }),
            Wire::LogSoftmax(m) => Op::from(ops::Softmax {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
                log: true,
            }),
            Wire::LayerNorm(m) => Op::from(ops::LayerNorm {
                input: self.operand(m.input)?,
                weight: self.optional(m.weight),
                bias: self.optional(m.bias),
                axis: m.axis.unwrap_or(-1),
                eps: m.eps.unwrap_or(1e-5),
            }),
            Wire::RmsNorm(m) => Op::from(ops::RmsNorm {
                input: self.operand(m.input)?,
                weight: self.optional(m.weight),
                axis: m.axis.unwrap_or(-1),
                eps: m.eps,
            }),
            Wire::BatchNorm(m) => Op::from(ops::BatchNorm {
                input: self.operand(m.input)?,
                mean: self.operand(m.mean)?,
                variance: self.operand(m.variance)?,
                weight: self.optional(m.weight),
                bias: self.optional(m.bias),
                eps: m.eps.unwrap_or(1e-5),
            }),
            Wire::Normalize(m) => Op::from(ops::Normalize {
                input: self.operand(m.input)?,
                axis: m.axis.unwrap_or(-1),
                p: m.p.unwrap_or(2.0),
                eps: m.eps.unwrap_or(1e-12),
            }),

            Wire::Attention(m) => Op::from(ops::Attention {
                segments: None,
                query: self.operand(m.query)?,
                key: self.operand(m.key)?,
                value: self.operand(m.value)?,
                mask: self.optional(m.mask),
                heads: m.heads,
                causal: m.causal,
                causal_offset: m.causal_offset,
                scale: m.scale,
            }),
            Wire::Rope(m) => self.rope(m)?,
            Wire::LstmCell(m) => Op::from(ops::LstmCell {
                gates: self.operand(m.gates)?,
                cell: self.operand(m.cell)?,
            }),

            Wire::Conv1d(m) => self.conv(m, 1)?,
            Wire::Conv2d(m) => self.conv(m, 2)?,
            Wire::MaxPool1d(m) => self.max_pool(m, 1)?,
            Wire::MaxPool2d(m) => self.max_pool(m, 2)?,
            Wire::AvgPool1d(m) => self.avg_pool(m, 1)?,
            Wire::AvgPool2d(m) => self.avg_pool(m, 2)?,
            Wire::Resize(m) => Op::from(ops::Resize {
                input: self.operand(m.input)?,
                size: self.dims("size", m.size, m.dynamic_size)?,
                scale_factor: m.scale_factor,
                filter: filter(m.mode)?,
                align_corners: m.align_corners,
                antialias: m.antialias,
            }),

            Wire::Tokenize(m) => self.tokenize(m, outputs)?,
            Wire::Detokenize(m) => self.detokenize(m)?,
            Wire::DecodeImage(m) => self.decode_image(m)?,
            Wire::DecodeImages(m) => self.decode_images(m, outputs)?,

            Wire::Call(m) => self.call(m, outputs)?,

            Wire::TableColumn(m) => self.table_column(m),
            Wire::TableCount(m) => self.table_count(m),
            Wire::TableGet(m) => self.table_get(m)?,
            Wire::TableSearch(m) => self.table_search(m)?,
            Wire::TableUpsert(m) => self.table_upsert(m)?,
            Wire::TableDelete(m) => self.table_delete(m)?,
        })
    }

    fn create(&mut self, m: proto::Create) -> Result<Op> {
        let given = Given::new(
            m.data,
            m.values,
            m.int_values,
            m.string_values,
            m.bytes_values,
        )?;
        let mut dtype = DType::from_optional_wire(m.dtype)?;
        let mut shape = m.shape;
        if m.like.is_empty() && m.dynamic_shape.is_empty() && m.constant.is_none() {
            given.complete_strings(&mut dtype, &mut shape);
        }
        Ok(Op::from(ops::Create {
            dtype,
            shape: self.dims("shape", shape, m.dynamic_shape)?,
            like: self.optional(m.like),
            elements: given.into_elements()?,
            fill: m.constant.map(|constant| match constant {
                create::Constant::Fill(value) => Scalar::Float(value),
                create::Constant::IntFill(value) => Scalar::Int(value.into()),
            }),
        }))
    }

    fn arange(&mut self, m: proto::Arange) -> Result<Op> {
        let mut arange = ops::Arange {
            dtype: dtype_or(m.dtype, DType::I64)?,
            start: match m.first.map(WireTerm::from) {
                None => Term::Scalar(Scalar::Int(0)),
                Some(WireTerm::Scalar(number)) => Term::Scalar(number),
                Some(WireTerm::Name(name)) => Term::Value(self.whole_size(name)?),
            },
            step: match m.increment {
                None => Scalar::Int(1),
                Some(arange::Increment::Step(value)) => Scalar::Float(value),
                Some(arange::Increment::IntStep(value)) => Scalar::Int(value.into()),
            },
            stop: None,
            length: None,
        };
        arange.stop = match m.end {
            None => None,
            Some(arange::End::Stop(value)) => Some(Term::Scalar(Scalar::Float(value))),
            Some(arange::End::IntStop(value)) => Some(Term::Scalar(Scalar::Int(value.into()))),
            Some(arange::End::DynamicStop(name)) => Some(Term::Value(self.whole_size(name)?)),
            Some(arange::End::Length(axis)) => {
                let size_of = self.size_of(axis)?;
                arange.length = Some(Dim::Size(
                    self.graph.add_unnamed(size_of, &self.provenance)?,
                ));
                None
            }
        };
        Ok(arange.into())
    }

    fn eye(&mut self, m: proto::Eye) -> Result<Op> {
        let rows = self.dim("rows", m.rows, m.dynamic_rows)?;
        let columns = self.optional_dim("columns", m.columns, m.dynamic_columns)?;
        Ok(Op::from(ops::Eye {
            dtype: dtype_or(m.dtype, DType::F32)?,
            rows,
            columns: columns.unwrap_or(rows),
            diagonal: m.diagonal,
        }))
    }

    fn size_of(&mut self, m: proto::AxisOf) -> Result<Op> {
        let input = self.operand(m.input)?;
        Ok(Op::from(ops::SizeOf {
            input,
            axis: m.axis,
        }))
    }

    fn join(&mut self, m: proto::Join, on_new_axis: bool) -> Result<Op> {
        let inputs = m.inputs.into_iter().map(|name| self.operand(name));
        Ok(Op::from(ops::Join {
            inputs: inputs.collect::<Result<_>>()?,
            axis: m.axis,
            on_new_axis,
        }))
    }

    fn nms(&mut self, m: proto::Nms) -> Result<Op> {
        let float = |number| Term::Scalar(Scalar::Float(number));
        let integer = |number: i64| Term::Scalar(Scalar::Int(number.into()));
        let nms = ops::Nms {
            boxes: self.operand(m.boxes)?,
            scores: self.operand(m.scores)?,
            classes: self.optional(m.classes),
            batched: false,
            iou_threshold: float(m.iou_threshold),
            score_threshold: m.score_threshold.map(float),
            max_count: m.max_count.map(integer),
        };
        self.graph.begin_nms(nms, &self.provenance)
    }

    fn pad(&mut self, m: proto::Pad) -> Result<Op> {
        let input = self.operand(m.input)?;
        let border = |border: proto::Border| {
            Ok(ops::Border {
                axis: border.axis,
                before: self.dim("before", border.before, border.dynamic_before)?,
                after: self.dim("after", border.after, border.dynamic_after)?,
            })
        };
        Ok(Op::from(ops::Pad {
            input,
            borders: m.borders.into_iter().map(border).collect::<Result<_>>()?,
            mode: match choice(m.mode, "pad mode")? {
                proto::PadMode::Unspecified | proto::PadMode::Constant => PadMode::Constant,
                proto::PadMode::Reflect => PadMode::Reflect,
                proto::PadMode::Edge => PadMode::Edge,
                proto::PadMode::Wrap => PadMode::Wrap,
            },
            fill: match m.constant {
                None => Scalar::Int(0),
                Some(pad::Constant::Fill(value)) => Scalar::Float(value),
                Some(pad::Constant::IntFill(value)) => Scalar::Int(value.into()),
            },
        }))
    }

    fn unary(&mut self, m: proto::Unary, function: UnaryFn) -> Result<Op> {
        let input = self.operand(m.input)?;
        Ok(ops::Unary { function, input }.into())
    }

    fn classify(&mut self, m: proto::Unary, predicate: Predicate) -> Result<Op> {
        let input = self.operand(m.input)?;
        Ok(ops::Classify { predicate, input }.into())
    }

    fn arithmetic(&mut self, m: proto::Binary, function: BinaryFn) -> Result<Op> {
        let a = self.term(m.left)?;
        let b = self.term(m.right)?;
        Ok(ops::Arithmetic { function, a, b }.into())
    }

    fn compare(&mut self, m: proto::Binary, function: BinaryFn, swapped: bool) -> Result<Op> {
        Ok(Op::from(ops::Compare {
            function,
            a: self.term(m.left)?,
            b: self.term(m.right)?,
            swapped,
        }))
    }

    fn reduce(
        &mut self,
        kind: ReduceKind,
        input: String,
        axes: Vec<i64>,
        keepdims: bool,
    ) -> Result<Op> {
        Ok(Op::from(ops::Reduce {
            kind,
            input: self.operand(input)?,
            axes,
            keepdims,
        }))
    }

    fn arg_reduce(&mut self, m: proto::ArgReduce, kind: ReduceKind) -> Result<Op> {
        self.reduce(kind, m.input, m.axis.into_iter().collect(), m.keepdims)
    }

    fn rope(&mut self, m: proto::Rope) -> Result<Op> {
        Ok(Op::from(ops::Rope {
            input: self.operand(m.input)?,
            positions: self.operand(m.positions)?,
            frequencies: match m.spectrum {
                None => bail!(InvalidAttribute, "give `base` or `frequencies`"),
                Some(rope::Spectrum::Base(base)) => Frequencies::Base(base),
                Some(rope::Spectrum::Frequencies(name)) => Frequencies::Given(self.operand(name)?),
            },
            interleaved: match choice(m.layout, "rope layout")? {
                RopeLayout::Unspecified => {
                    bail!(InvalidAttribute, "choose a `layout`; models differ")
                }
                RopeLayout::Interleaved => true,
                RopeLayout::HalfSplit => false,
            },
        }))
    }

    fn conv(&mut self, m: proto::Conv, rank: usize) -> Result<Op> {
        Ok(Op::from(ops::Conv {
            rank,
            input: self.operand(m.input)?,
            weight: self.operand(m.weight)?,
            bias: self.optional(m.bias),
            weight_scales: self.optional(m.weight_scales),
            stride: m.stride,
            padding: m.padding,
            dilation: m.dilation,
            groups: m.groups.unwrap_or(1),
        }))
    }

    fn max_pool(&mut self, m: proto::MaxPool, rank: usize) -> Result<Op> {
        Ok(Op::from(ops::Pool {
            kind: PoolKind::Max,
            rank,
            input: self.operand(m.input)?,
            kernel_size: m.kernel_size,
            stride: m.stride,
            padding: m.padding,
            dilation: m.dilation,
            ceil_mode: m.ceil_mode,
        }))
    }

    fn avg_pool(&mut self, m: proto::AvgPool, rank: usize) -> Result<Op> {
        let exclude_padding = m.exclude_padding;
        Ok(Op::from(ops::Pool {
            kind: PoolKind::Mean { exclude_padding },
            rank,
            input: self.operand(m.input)?,
            kernel_size: m.kernel_size,
            stride: m.stride,
            padding: m.padding,
            dilation: m.dilation,
            ceil_mode: m.ceil_mode,
        }))
    }

    fn call(&mut self, m: proto::Call, result_count: usize) -> Result<Op> {
        let argument = |(parameter, name): (String, String)| {
            Ok(ops::CallArgument {
                parameter: parameter.into(),
                value: self.operand(name)?,
            })
        };
        Ok(Op::from(ops::Call {
            program: m.program.into(),
            arguments: m
                .arguments
                .into_iter()
                .map(argument)
                .collect::<Result<_>>()?,
            results: m.results.into_iter().map(Into::into).collect(),
            result_count,
        }))
    }
}

fn scatter_mode(number: i32) -> Result<ScatterMode> {
    Ok(match choice(number, "scatter mode")? {
        proto::ScatterMode::Unspecified | proto::ScatterMode::Set => ScatterMode::Set,
        proto::ScatterMode::Add => ScatterMode::Add,
        proto::ScatterMode::Multiply => ScatterMode::Multiply,
        proto::ScatterMode::Max => ScatterMode::Max,
        proto::ScatterMode::Min => ScatterMode::Min,
    })
}

fn bag_mode(number: i32) -> Result<BagMode> {
    Ok(match choice(number, "bag mode")? {
        proto::BagMode::Unspecified | proto::BagMode::Mean => BagMode::Mean,
        proto::BagMode::Sum => BagMode::Sum,
        proto::BagMode::Max => BagMode::Max,
    })
}

fn rounding(field: i32) -> Result<Rounding> {
    Ok(match choice(field, "rounding")? {
        proto::Rounding::Unspecified => Rounding::Exact,
        proto::Rounding::Floor => Rounding::Floor,
        proto::Rounding::Ceil => Rounding::Ceil,
        proto::Rounding::Nearest => Rounding::Nearest,
        proto::Rounding::Truncate => Rounding::Truncate,
    })
}

fn filter(field: i32) -> Result<Filter> {
    Ok(match choice(field, "resize mode")? {
        ResizeMode::Unspecified => bail!(InvalidAttribute, "choose a `mode`"),
        ResizeMode::Nearest => Filter::Nearest,
        ResizeMode::NearestExact => Filter::NearestExact,
        ResizeMode::Bilinear => Filter::Linear,
        ResizeMode::Bicubic => Filter::Cubic,
    })
}
