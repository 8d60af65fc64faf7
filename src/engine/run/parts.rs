//! Tells GetProgram where each part of a program runs.

use tenside_core::error::{Reason, Result};
use tenside_graph::Part;

use super::link::Linked;
use super::request::preparation_cost;
use super::stages::COST_PER_OPERAND;
use crate::engine::Call;
use crate::proto::ProgramPart;
use crate::stored_program::StoredProgram;

/// The most that finding and describing the parts takes for each operand and result.
const BYTES_PER_OPERAND: usize = 128;

impl Call {
    /// Looks up what a run would, so the answer is for the callees and tensors of this moment.
    pub(in crate::engine) async fn describe_parts(
        &self,
        name: &str,
        stored: &StoredProgram,
    ) -> Result<Vec<ProgramPart>> {
        let (
            request,
            Linked {
                resolved,
                graph_memory,
            },
        ) = match self.link_sample_run(name, stored).await {
            Ok(linked) => linked,
            Err(error) if error.is_temporary() || error.reason == Reason::Internal => {
                return Err(error);
            }
            // A run would fail in the same way, as it does while a callee is not bound.
            Err(_) => return Ok(Vec::new()),
        };
        let device = resolved.device(&request);
        let operands = resolved.program.operand_count();
        let memory = (self.scope.budget()).reserve((operands * BYTES_PER_OPERAND) as u64)?;
        let find = move |_: &_| {
            let _memory = (memory, graph_memory);
            let parts = resolved.program.parts(&resolved.arguments, device);
            Ok(parts.into_iter().map(to_wire).collect())
        };
        self.compute(preparation_cost(operands as f64 * COST_PER_OPERAND), find)
            .await
    }
}

fn to_wire(part: Part) -> ProgramPart {
    ProgramPart {
        device: part.device.to_string(),
        first_step: part.first_step as u64,
        last_step: part.last_step as u64,
        ops: part.ops.into_iter().map(String::from).collect(),
    }
}
