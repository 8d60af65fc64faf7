//! Branches and loops. They make no kernels: each ends a stage, and the evaluation then runs the
//! stages of a subgraph.

use std::fmt::{self, Write};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tenside_core::error::{Error, Reason, Result, bail};

use super::fields::{Field, debug_fields, fields};
use super::lowering::{Lowering, Operation, Results};
use crate::value::Value;

/// A graph that is nested in the node's own, and that no other node runs.
#[derive(Clone, Copy, Debug)]
pub struct Subgraph(pub(crate) usize);

impl Field for Subgraph {
    fn print(&self, text: &mut String) -> fmt::Result {
        write!(text, "#{}", self.0)
    }
}

fields! {
    /// A subgraph, and the outer values that it reads. One that is a size stays a size.
    pub struct Closure {
        pub graph: Subgraph,
        /// The arguments for the graph's last inputs.
        pub captured: Vec<Value>,
    }
}

fields! {
    /// Runs one of two subgraphs, and gives its outputs as tensors.
    pub struct If {
        /// One element, which is true unless it is 0.
        pub condition: Value,
        pub then: Closure,
        pub otherwise: Closure,
        pub result_count: usize,
    }
}

impl Operation for If {
    fn result_count(&self) -> usize {
        self.result_count
    }

    fn lower(&self, _: &mut Lowering) -> Result<Results> {
        bail!(Internal, "a branch has no kernels")
    }
}

fields! {
    /// Runs a subgraph again and again. Gives the last carried values, and then the gathered ones.
    ///
    /// The body's inputs are the trip's number as an `i64` tensor, the carried values, and the
    /// captured ones. Its outputs are the next condition if the loop has one, the next carried
    /// values, and a piece of each gathered value.
    pub struct Loop {
        /// One element.
        pub max_trips: Option<Value>,
        /// One element, which says whether to make the first trip.
        pub condition: Option<Value>,
        /// The first trip's. Their shapes may change from one trip to the next.
        pub carried: Vec<Value>,
        pub gathered: Vec<Gathered>,
        pub body: Closure,
    }
}

fields! {
    /// A loop's result that is the concatenation of a piece from each trip.
    pub struct Gathered {
        pub axis: i64,
        /// The result of a loop that makes no trip.
        pub if_empty: Value,
    }
}

impl Operation for Loop {
    fn result_count(&self) -> usize {
        self.carried.len() + self.gathered.len()
    }

    fn lower(&self, _: &mut Lowering) -> Result<Results> {
        bail!(Internal, "a loop has no kernels")
    }
}

debug_fields!(Reason);

fields! {
    /// Fails the run. It stands for a branch that no operands could suit.
    pub struct Fail {
        pub reason: Reason,
        pub message: Arc<str>,
        pub result_count: usize,
    }
}

impl Operation for Fail {
    fn result_count(&self) -> usize {
        self.result_count
    }

    fn lower(&self, _: &mut Lowering) -> Result<Results> {
        Err(Error::new(self.reason, &*self.message))
    }
}

impl super::Op {
    /// Whether it runs subgraphs.
    pub fn is_control(&self) -> bool {
        matches!(self, Self::If(_) | Self::Loop(_))
    }

    /// Whether its results come from outside any plan, so that its stage must end with it.
    pub(crate) fn ends_stage(&self) -> bool {
        self.is_control() || matches!(self, Self::TableOp(_))
    }

    /// Whether it writes to a table, or calls a program that may.
    pub fn may_write(&self) -> bool {
        match self {
            Self::TableOp(op) => op.action.is_write(),
            _ => matches!(self, Self::Call(_)),
        }
    }

    pub fn closures(&self) -> SmallVec<[&Closure; 2]> {
        match self {
            Self::If(op) => smallvec![&op.then, &op.otherwise],
            Self::Loop(op) => smallvec![&op.body],
            _ => SmallVec::new(),
        }
    }

    pub(crate) fn closures_mut(&mut self) -> SmallVec<[&mut Closure; 2]> {
        match self {
            Self::If(op) => smallvec![&mut op.then, &mut op.otherwise],
            Self::Loop(op) => smallvec![&mut op.body],
            _ => SmallVec::new(),
        }
    }

    /// The operands whose one element decides what runs next.
    pub(crate) fn conditions_mut(&mut self) -> SmallVec<[&mut Value; 2]> {
        match self {
            Self::If(op) => smallvec![&mut op.condition],
            Self::Loop(op) => op.max_trips.iter_mut().chain(&mut op.condition).collect(),
            _ => SmallVec::new(),
        }
    }
}
