//! A stored program's last plan, which serves for as long as its runs are alike.

use std::collections::BTreeSet;
use std::sync::Arc;

use tenside_core::kernel::{Operand, Origin};
use tenside_core::tensor::{DType, Device, Layout};

use super::plan::Schedule;
use super::{Payer, Plan};

/// All that a run of a stored program brings to its planning.
#[derive(PartialEq)]
pub(crate) struct Signature {
    pub(crate) device: Device,
    pub(crate) tensors: Vec<(String, DType, Layout, Device)>,
    /// Each one's name, dtype and shape as they were sent, and its length in each form.
    pub(crate) inputs: Vec<(String, i32, Vec<i64>, [usize; 3])>,
    pub(crate) fetch: BTreeSet<String>,
    pub(crate) keep: Vec<(String, Payer)>,
    pub(crate) as_values: bool,
}

/// Where the values that a request wants will be.
#[derive(Clone)]
pub(crate) struct Outputs {
    /// Each value's name, and the value.
    pub(crate) fetched: Vec<(String, Operand)>,
    /// What is sent for each of those.
    pub(crate) staged: Vec<Operand>,
    /// In the order of the request's `keep`.
    pub(crate) kept: Vec<Operand>,
}

/// It keeps none of the run's tensors or inputs alive.
pub(crate) struct Precedent {
    pub(super) signature: Signature,
    schedule: Arc<Schedule>,
    /// Of the slots that the steps added.
    origins: Vec<Origin>,
    pub(crate) outputs: Outputs,
}

impl Precedent {
    /// The plan's first `given` slots are the run's tensors and inputs.
    pub(crate) fn new(signature: Signature, plan: &Plan, given: usize, outputs: Outputs) -> Self {
        Self {
            signature,
            schedule: plan.schedule.clone(),
            origins: plan.origins[given..].to_vec(),
            outputs,
        }
    }

    /// For the tensors and inputs of a run with the same signature.
    pub(crate) fn plan(&self, mut given: Vec<Origin>) -> Plan {
        given.extend_from_slice(&self.origins);
        Plan {
            schedule: self.schedule.clone(),
            origins: given,
            timed_steps: 0,
        }
    }
}
