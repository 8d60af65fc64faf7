//! What a front end for another protocol needs besides Run: the stored programs, and a thread for
//! converting a large request.

use std::sync::Arc;

use tenside_core::error::Result;

use super::Call;
use crate::arena::{Binding, Conditions, Value};
use crate::stored_program::StoredProgram;

/// A conversion of up to this many nanoseconds is not handed to another thread, since the run that
/// follows will be.
const MAX_INLINE_COST: f64 = 1e6;
/// Commits wait while names are read, so a listing reads no more than this many at a time.
const NAMES_PER_PAGE: usize = 1000;

/// One version of a stored program.
pub(crate) struct NamedProgram {
    pub(crate) name: String,
    pub(crate) version: u64,
    pub(crate) program: Arc<StoredProgram>,
}

pub(crate) struct ProgramPage {
    pub(crate) programs: Vec<NamedProgram>,
    /// The name after which the next page starts, unless this is the last.
    pub(crate) next_after: Option<String>,
}

impl NamedProgram {
    fn of(name: &str, binding: &Binding) -> Option<Self> {
        let Value::Program(program) = &binding.value else {
            return None;
        };
        Some(Self {
            name: name.into(),
            version: binding.version,
            program: program.clone(),
        })
    }
}

impl Call {
    /// `None` if the name is not bound to a program.
    pub(crate) fn find_program(&self, name: &str) -> Result<Option<NamedProgram>> {
        self.scope.read(&Conditions::new(), |names| {
            Ok(names.get(name).and_then(|own| NamedProgram::of(name, own)))
        })
    }

    /// The programs among the next names that start with `prefix` and come after `after`.
    pub(crate) fn list_programs(&self, prefix: &str, after: &str) -> Result<ProgramPage> {
        self.scope.read(&Conditions::new(), |names| {
            let page: Vec<_> = names.list(prefix, after).take(NAMES_PER_PAGE).collect();
            let programs = page.iter();
            let programs = programs.filter_map(|(name, binding)| NamedProgram::of(name, binding));
            Ok(ProgramPage {
                programs: programs.collect(),
                next_after: page.get(NAMES_PER_PAGE - 1).map(|&(name, _)| name.clone()),
            })
        })
    }

    /// Does `work`, which takes about `cost` nanoseconds, where it holds up no other call.
    pub(crate) async fn convert<T: Send + 'static>(
        &self,
        cost: f64,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if cost <= MAX_INLINE_COST {
            return work();
        }
        self.compute(cost, move |_: &_| work()).await
    }
}
