//! What a graph says about batching before any shape is known: where its parameters have their rows.

use foldhash::HashMap;
use tenside_core::error::{Error, Reason, Result, bail, ensure};
use tenside_core::tensor::{DType, Shape};

use super::probe::stand_in;
use super::texts::Network;
use crate::graph::{Graph, InputKind, Node};
use crate::lower::Argument;
use crate::ops::{AxisType, Op};

/// The lengths that are tried for free axes other than the rows, where there is no call to go by.
pub(super) const SAMPLE_LENS: [usize; 3] = [64, 224, 16];

pub(super) struct Outline {
    /// For each input that a caller must supply.
    declared: Vec<Option<Declared>>,
    /// For each input, the axis along which its rows lie, if it has rows.
    pub(super) row_axes: Vec<Option<usize>>,
    pub(super) network: Option<Network>,
    /// Only such weights can be shared on the CPU.
    pub(super) has_packed_weights: bool,
}

/// A parameter's type, from the program's own signature or from that of a program that it calls.
#[derive(Clone)]
struct Declared {
    dtype: DType,
    axes: Vec<AxisType>,
    /// The index of the signature's node, within which named sizes are numbered.
    signature: usize,
}

impl Outline {
    pub(super) fn of(graph: &Graph) -> Result<Self> {
        let is_on_table = |node: &&Node| matches!(node.op, Op::TableOp(_));
        if let Some(node) = graph.nodes.iter().find(is_on_table) {
            let cause = "it works on a table, whose concurrent searches share their reads instead";
            return Err(node
                .provenance
                .locate(Error::new(Reason::Unsupported, cause)));
        }
        let declared = declared_types(graph)?;
        let row_axes = row_axes(&declared)?;
        let network = Network::find(graph, &row_axes)?;
        let is_packed = |node: &Node| node.op.has_packed_weights();
        Ok(Self {
            has_packed_weights: network.is_some() || graph.nodes.iter().any(is_packed),
            declared,
            row_axes,
            network,
        })
    }

    pub(super) fn has_other_free_axes(&self) -> bool {
        let mut inputs = self.declared.iter().zip(&self.row_axes);
        inputs.any(|(declared, row_axis)| {
            let axes = declared.iter().flat_map(|declared| &declared.axes);
            axes.filter(|axis| is_free(axis)).count() > usize::from(row_axis.is_some())
        })
    }

    /// `arguments`, with a stand-in of one row for each parameter. Other free axes have this length.
    pub(super) fn samples(&self, arguments: &[Argument], len: usize) -> Result<Vec<Argument>> {
        let sample = |(index, argument): (usize, &Argument)| {
            let Some(declared) = &self.declared[index] else {
                return Ok(argument.clone());
            };
            let len_of = |(axis, declared): (usize, &AxisType)| match *declared {
                AxisType::Fixed(fixed) => fixed,
                _ if self.row_axes[index] == Some(axis) => 1,
                _ => len,
            };
            let shape = Shape::new(declared.axes.iter().enumerate().map(len_of))?;
            Ok(stand_in(declared.dtype, shape))
        };
        arguments.iter().enumerate().map(sample).collect()
    }
}

impl Op {
    pub(super) fn has_packed_weights(&self) -> bool {
        matches!(
            self,
            Self::PackedMatmul(_) | Self::PackedConv(_) | Self::IntegerProduct(_)
        )
    }
}

fn is_free(axis: &AxisType) -> bool {
    !matches!(axis, AxisType::Fixed(_))
}

fn declared_types(graph: &Graph) -> Result<Vec<Option<Declared>>> {
    let mut by_value = HashMap::default();
    for (signature, node) in graph.nodes.iter().enumerate() {
        let Op::CheckSignature(check) = &node.op else {
            continue;
        };
        for parameter in &check.parameters {
            if let (Some(dtype), Some(axes)) = (parameter.dtype, &parameter.shape) {
                by_value.entry(parameter.value).or_insert_with(|| Declared {
                    dtype,
                    axes: axes.clone(),
                    signature,
                });
            }
        }
    }
    let mut all = Vec::with_capacity(graph.inputs.len());
    for input in &graph.inputs {
        let is_parameter = input.kind == InputKind::Parameter;
        let declared = by_value.remove(&input.value).filter(|_| is_parameter);
        ensure!(
            declared.is_some() || !is_parameter,
            Unsupported,
            "the parameter {:?} has no declared dtype and shape",
            graph.name_of(input.value)
        );
        all.push(declared);
    }
    Ok(all)
}

/// The rows are the first free axis that any parameter starts with. Another parameter has them
/// wherever it has that axis's name, or else on a free first axis that is not known to be another.
fn row_axes(all: &[Option<Declared>]) -> Result<Vec<Option<usize>>> {
    let starts_free = |declared: &&Declared| declared.axes.first().is_some_and(is_free);
    let Some(first) = all.iter().flatten().find(starts_free) else {
        bail!(Unsupported, "no parameter has a first axis of any length");
    };
    let row_axis = |declared: &Declared| match (first.axes[0], declared.axes.first()?) {
        (AxisType::Named(rows), leading) if declared.signature == first.signature => {
            let is_rows = |axis: &AxisType| matches!(axis, AxisType::Named(own) if *own == rows);
            let named = declared.axes.iter().position(is_rows);
            named.or(matches!(leading, AxisType::Any).then_some(0))
        }
        (_, leading) => is_free(leading).then_some(0),
    };
    Ok(all.iter().map(|x| row_axis(x.as_ref()?)).collect())
}
