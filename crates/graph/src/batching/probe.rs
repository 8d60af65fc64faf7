//! Lowers a whole graph as a lone call would, to see its shapes and kernels.

use bytes::Bytes;
use tenside_core::error::{Result, error};
use tenside_core::tensor::{DType, Device, Shape};

use super::Resources;
use crate::graph::Graph;
use crate::lower::{Argument, Lowerer};
use crate::ops::Literal;
use crate::value::Value;

/// An argument that can be planned with, but has no elements.
pub(super) fn stand_in(dtype: DType, shape: Shape) -> Argument {
    Argument::Literal(Literal {
        dtype,
        shape,
        given_as: dtype,
        bytes: Bytes::new(),
    })
}

/// The graph must be one stage.
///
/// A lone call may or may not reuse the results of repeated steps, and the order of a sum can follow
/// from its operand's strides. So this refuses a graph whose strides depend on that choice.
pub(super) fn lower<'g>(
    graph: &'g Graph,
    device: Device,
    arguments: &[Argument],
    resources: Resources,
) -> Result<Lowerer<'g>> {
    let inputs = graph.inputs.iter().map(|input| input.value);
    let arguments: Vec<_> = inputs.zip(arguments.iter().cloned()).collect();
    let lower_all = |reuses_results| -> Result<_> {
        resources.cancel.check()?;
        let mut lowerer = Lowerer::new(graph, device, &arguments, resources.allowance())?;
        lowerer.reuses_results = reuses_results;
        lowerer.lower_all(graph.nodes.iter())?;
        Ok(lowerer)
    };
    let with_reuse = lower_all(true)?;
    if graph.earlier_equals.is_empty() {
        return Ok(with_reuse);
    }
    let as_written = lower_all(false)?;
    let differs = |&value: &Value| {
        let [a, b] = [&with_reuse, &as_written].map(|x| x.get(value).map(|x| &x.operand.layout));
        a != b
    };
    match (graph.nodes.iter()).find(|node| node.results.iter().any(differs)) {
        None => Ok(with_reuse),
        Some(node) => Err(node.provenance.locate(error!(
            Unsupported,
            "its result may lie in memory in more than one order"
        ))),
    }
}
