//! Tells GetProgram whether a program batches.

use tenside_core::error::{Reason, Result, error};

use super::super::link::Linked;
use super::member::Invocation;
use super::proof_cost;
use crate::engine::Call;
use crate::proto::Batching;
use crate::stored_program::StoredProgram;

/// How much of an obstacle's text is sent. It may quote names and labels.
const MAX_OBSTACLE_BYTES: usize = 2048;

impl Call {
    /// Looks up what a run would, so the answer is for the callees and tensors of this moment.
    pub(in crate::engine) async fn describe_batching(
        &self,
        name: &str,
        stored: &StoredProgram,
    ) -> Result<Batching> {
        let obstacle = match self.find_obstacle(name, stored).await {
            Ok(obstacle) => obstacle,
            Err(error) if error.is_temporary() || error.reason == Reason::Internal => {
                return Err(error);
            }
            // A run would fail in the same way, as it does while a callee is not bound.
            Err(error) => Some(error.message),
        };
        let batches = obstacle.is_none();
        let mut obstacle = obstacle.unwrap_or_default();
        obstacle.truncate(obstacle.floor_char_boundary(MAX_OBSTACLE_BYTES));
        Ok(Batching { batches, obstacle })
    }

    async fn find_obstacle(&self, name: &str, stored: &StoredProgram) -> Result<Option<String>> {
        let (
            request,
            Linked {
                resolved,
                graph_memory,
            },
        ) = self.link_sample_run(name, stored).await?;
        let invocation = Invocation::new(&request, &resolved);
        let invocation = invocation.ok_or_else(|| error!(Internal, "no program was found"))?;
        let cost = proof_cost(&invocation.program);
        let find = self.with_resources(self.scope.budget(), move |resources| {
            let _memory = graph_memory;
            invocation.candidate().obstacle(resources)
        });
        self.compute_in_turn(cost, find).await
    }
}
