//! A call of another program, which [`inline_calls`](crate::passes::inline_calls) replaces.

use std::sync::Arc;

use tenside_core::error::{Result, bail, ensure};

use super::fields::fields;
use super::lowering::{Lowering, Operation, Results};
use crate::value::Value;

fields! {
    pub struct Call {
        pub program: Arc<str>,
        pub arguments: Vec<CallArgument>,
        /// The names of the results to take. None takes all of them, in their order, if it takes any.
        pub results: Vec<Arc<str>>,
        pub result_count: usize,
    }
}

fields! {
    pub struct CallArgument {
        pub parameter: Arc<str>,
        pub value: Value,
    }
}

impl Operation for Call {
    fn check(&self) -> Result<()> {
        ensure!(
            !self.program.is_empty(),
            InvalidProgram,
            "it names no `program`"
        );
        ensure!(
            self.results.is_empty() || self.results.len() == self.result_count,
            InvalidProgram,
            "it needs an output for each result that it takes"
        );
        Ok(())
    }

    fn result_count(&self) -> usize {
        self.result_count
    }

    fn lower(&self, _: &mut Lowering) -> Result<Results> {
        bail!(Internal, "the call was not inlined")
    }
}
