//! Rearranges the f32 weights of products and convolutions into the panels that the CPU multiplies
//! fastest. A packed weight replaces the file's, so the model holds one copy of it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use tenside_core::error::{Result, error};
use tenside_core::kernel::{PANEL_WIDTH, Provenance};
use tenside_core::tensor::{self, DType, Layout, Storage};
use tenside_graph::ops::{self, Op};
use tenside_graph::{Dim, Graph, Value};

use crate::builder::{Builder, Tensor};

/// A product with fewer columns than this is faster as dot products.
const MIN_PACKED_COLUMNS: usize = PANEL_WIDTH / 2;

/// How much memory packing may take.
#[derive(Clone, Copy)]
pub(crate) struct PackingLimits {
    /// A weight exists twice while it is packed, so a larger one stays as it is.
    pub(crate) max_weight_bytes: usize,
    /// For the zeros that fill up all the weights' last panels.
    pub(crate) padding_bytes: usize,
}

/// How an op uses a weight that it could take packed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    /// `[depth, columns]`
    Matrix,
    /// `[filters, channels / groups, spatial axes..]`
    Filters { groups: usize },
    /// It keeps its shape, and only loses its subnormals.
    Bias,
}

fn form_of(op: &Op, field: &str) -> Option<Form> {
    match (op, field) {
        (Op::Matmul(op), "b") => {
            // The builder gives a dtype unless both operands and the result have the same one.
            let is_plain = !op.transpose_a && !op.transpose_b && op.dtype.is_none();
            is_plain.then_some(Form::Matrix)
        }
        (Op::Conv(op), "weight") => Some(Form::Filters {
            groups: op.groups as usize,
        }),
        (Op::Matmul(_) | Op::Conv(_), "bias") => Some(Form::Bias),
        _ => None,
    }
}

/// The values of one graph that are read only as weights, and all in the same form.
fn forms_of(graph: &Graph) -> HashMap<Value, Form> {
    let mut forms = HashMap::new();
    for node in graph.nodes() {
        node.op.for_each_operand(|field, value| {
            let form = form_of(&node.op, field);
            if *forms.entry(value).or_insert(form) != form {
                forms.insert(value, None);
            }
        });
    }
    forms.extend(graph.outputs.iter().map(|output| (output.value, None)));
    let known = forms.into_iter();
    known.filter_map(|(x, form)| Some((x, form?))).collect()
}

/// Finds the storage that something else reads too, as a look-up does tied embeddings. Packing it
/// would make a second copy.
fn find_needed_storage(graph: &mut Graph, needed: &mut HashSet<*const Storage>) {
    let forms = forms_of(graph);
    for node in graph.nodes() {
        if let Op::Constant(ops::Constant { tensor }) = &node.op
            && !forms.contains_key(&node.results[0])
        {
            needed.insert(Arc::as_ptr(&tensor.storage));
        }
    }
    (graph.subgraphs_mut()).for_each(|subgraph| find_needed_storage(subgraph, needed));
}

/// `builder` only computes, and must fold without a limit on time.
pub(crate) fn pack_weights(
    graph: &mut Graph,
    builder: &Builder,
    limits: PackingLimits,
) -> Result<()> {
    let mut packer = Packer {
        builder,
        limits,
        needed: HashSet::new(),
        done: HashMap::new(),
    };
    find_needed_storage(graph, &mut packer.needed);
    packer.pack_graph(graph)?;
    if packer.done.keys().any(|(_, _, form)| *form != Form::Bias) {
        make_outputs_contiguous(graph)?;
    }
    Ok(())
}

/// So that the order in which packed kernels leave their results ends with the model.
fn make_outputs_contiguous(graph: &mut Graph) -> Result<()> {
    for nth in 0..graph.outputs.len() {
        let copy = ops::Copy {
            input: graph.outputs[nth].value,
            unless_contiguous: true,
        };
        graph.outputs[nth].value = graph.add_unnamed(copy, &Provenance::default())?;
    }
    Ok(())
}

struct Packer<'p, 'b> {
    builder: &'p Builder<'b>,
    limits: PackingLimits,
    needed: HashSet<*const Storage>,
    /// Weights that were shared stay shared. The weak reference keeps the address from being used
    /// again, but not the elements alive.
    done: HashMap<(*const Storage, Layout, Form), (Weak<Storage>, tensor::Tensor)>,
}

impl Packer<'_, '_> {
    fn pack_graph(&mut self, graph: &mut Graph) -> Result<()> {
        let forms = forms_of(graph);
        // The shape that each packed weight had before.
        let mut shapes = HashMap::new();
        for index in 0..graph.nodes().len() {
            let result = graph.nodes()[index].results.first().copied();
            let op = graph.op_mut(index);
            if let Op::Constant(ops::Constant { tensor }) = op
                && let Some(&form) = result.and_then(|value| forms.get(&value))
                && let Some(packed) = self.pack_once(tensor, form)?
            {
                shapes.extend(result.map(|value| (value, tensor.layout.shape().to_vec())));
                *tensor = packed;
            } else if let Some(packed) = packed_op(op, &shapes) {
                *op = packed;
            }
        }
        (graph.subgraphs_mut()).try_for_each(|subgraph| self.pack_graph(subgraph))
    }

    fn pack_once(&mut self, weight: &tensor::Tensor, form: Form) -> Result<Option<tensor::Tensor>> {
        let key = (Arc::as_ptr(&weight.storage), weight.layout.clone(), form);
        let stored_bytes = weight.storage.buffer().bytes().len();
        if weight.dtype != DType::F32
            || !(1..=stored_bytes.min(self.limits.max_weight_bytes)).contains(&weight.size_bytes())
            || self.needed.contains(&key.0)
        {
            return Ok(None);
        }
        if let Some((_, packed)) = self.done.get(&key) {
            return Ok(Some(packed.clone()));
        }
        let Some(packed) = self.pack(weight, form)? else {
            return Ok(None);
        };
        self.builder.begin_step(Provenance::default());
        let packed = packed.as_constant().cloned();
        let packed = packed.ok_or_else(|| error!(Internal, "a weight was not packed"))?;
        let storage = Arc::downgrade(&weight.storage);
        self.done.insert(key, (storage, packed.clone()));
        Ok(Some(packed))
    }

    fn pack(&mut self, weight: &tensor::Tensor, form: Form) -> Result<Option<Tensor>> {
        let b = self.builder;
        let sizes = &weight.layout.shape()[..];
        // `[filters, channels / groups, height, width]`
        let (layout, groups) = match (form, sizes) {
            (Form::Bias, _) => {
                return prepare(b, &[&Tensor::from_constant(weight.clone())]).map(Some);
            }
            (Form::Matrix, &[_, columns]) if columns >= MIN_PACKED_COLUMNS => {
                (weight.layout.swap(0, 1).insert_axis(2).insert_axis(2), 1)
            }
            (Form::Filters { groups }, [_, _, _]) => (weight.layout.insert_axis(2), groups),
            (Form::Filters { groups }, [_, _, _, _]) => (weight.layout.clone(), groups),
            _ => return Ok(None),
        };
        let [filters, channels] = [layout.shape()[0], layout.shape()[1]];
        let all = Tensor::from_constant(tensor::Tensor {
            layout,
            ..weight.clone()
        });
        if groups == filters && channels == 1 && filters >= PANEL_WIDTH {
            let taps = b.transpose(&all, &[2, 3, 1, 0])?;
            let shape = [all.dim(2)?, all.dim(3)?, all.dim(0)?];
            return b.reshape(&prepare(b, &[&taps])?, &shape).map(Some);
        } else if !filters.is_multiple_of(groups) {
            return Ok(None);
        }
        let missing = (filters / groups).next_multiple_of(PANEL_WIDTH) - filters / groups;
        let padding_bytes = weight.size_bytes() / filters * groups * missing;
        let Some(left) = self.limits.padding_bytes.checked_sub(padding_bytes) else {
            return Ok(None);
        };
        self.limits.padding_bytes = left;
        panels_of(b, &all, groups as i64).map(Some)
    }
}

/// One contiguous tensor of parts that differ only in the length of their second axis.
fn prepare(b: &Builder, parts: &[&Tensor]) -> Result<Tensor> {
    let values = parts.iter().map(|part| b.value(part));
    let op = ops::PrepareWeights {
        parts: values.collect::<Result<_>>()?,
    };
    b.emit(op, DType::F32, vec![None; parts[0].rank()])
}

/// Makes `[groups, panels, depth, PANEL_WIDTH]` of `[filters, channels / groups, height, width]`.
fn panels_of(b: &Builder, all: &Tensor, groups: i64) -> Result<Tensor> {
    const WIDTH: i64 = PANEL_WIDTH as i64;
    let with_filters = |sizes: &[i64]| -> Vec<Dim> {
        let leading = sizes.iter().copied().map(Dim::Fixed);
        leading.chain(all.shape()[1..].iter().copied()).collect()
    };
    let each = all.fixed_dim(0)? / groups;
    let grouped = b.reshape(all, &with_filters(&[groups, each]))?;
    // A view of `[groups, panels, height, width, channels, filters]`.
    let part = |first: i64, panels: i64, width: i64| {
        let filters = b.narrow(&grouped, 1, first, panels * width)?;
        let split = b.reshape(&filters, &with_filters(&[groups, panels, width]))?;
        b.transpose(&split, &[0, 1, 4, 5, 3, 2])
    };
    let whole = part(0, each / WIDTH, WIDTH)?;
    let panels = match each % WIDTH {
        0 => prepare(b, &[&whole])?,
        rest => {
            let last = part(each - rest, 1, rest)?;
            let zeros = [&last.shape()[..5], &[Dim::Fixed(WIDTH - rest)]].concat();
            let zeros = b.broadcast_to(&b.scalar(DType::F32, 0)?, &zeros)?;
            prepare(b, &[&whole, &b.concat(&[last, zeros], 5)?])?
        }
    };
    let depth = b.size_product(&all.shape()[1..])?;
    b.reshape(
        &panels,
        &[groups.into(), panels.dim(1)?, depth, WIDTH.into()],
    )
}

/// The op that takes the place of one whose weight has been packed.
fn packed_op(op: &Op, shapes: &HashMap<Value, Vec<usize>>) -> Option<Op> {
    Some(match op {
        Op::Matmul(op) => Op::PackedMatmul(ops::PackedMatmul {
            input: op.a,
            weight: op.b,
            bias: op.bias,
            columns: shapes.get(&op.b)?[1],
        }),
        Op::Conv(op) => {
            let shape = shapes.get(&op.weight)?;
            Op::PackedConv(ops::PackedConv {
                input: op.input,
                weight: op.weight,
                bias: op.bias,
                channels: shape[1] * op.groups as usize,
                filters: shape[0],
                kernel_size: shape[2..].to_vec(),
                stride: op.stride.clone(),
                padding: op.padding.clone(),
                dilation: op.dilation.clone(),
            })
        }
        _ => return None,
    })
}
