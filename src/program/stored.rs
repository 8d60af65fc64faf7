//! A program kept under a name. Only its form is checked here, since shapes differ from run to run.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tenside_core::error::{Result, bail, ensure};

use super::{BYTES_PER_OPERAND, Precedent, Signature, count_operands, free_names};
use crate::proto::Step;
use crate::proto::step::Op;

pub(crate) struct StoredProgram {
    pub(crate) parameters: Vec<String>,
    pub(crate) steps: Vec<Step>,
    pub(crate) results: Vec<String>,
    /// What each run looks up.
    pub(crate) free_names: Vec<String>,
    /// As [`count_operands`] gives them.
    pub(crate) operands: usize,
    result_set: HashSet<String>,
    precedent: Mutex<Option<Arc<Precedent>>>,
}

/// Leaves a step with no more memory than its contents. Decoded `data` is a slice of the request,
/// and would keep all of that alive.
fn compact(step: &mut Step) {
    if let Some(Op::Create(create)) = &mut step.op {
        create.data = Bytes::copy_from_slice(&create.data);
        create.values.shrink_to_fit();
        create.int_values.shrink_to_fit();
    }
}

/// Roughly what a step's names, attributes and elements take.
fn contents_bytes(step: &Step) -> usize {
    let elements = match &step.op {
        Some(Op::Create(create)) => {
            create.data.len() + size_of_val(&*create.values) + size_of_val(&*create.int_values)
        }
        _ => 0,
    };
    (2 * step.encoded_len()).max(elements)
}

impl StoredProgram {
    pub(crate) fn new(
        parameters: Vec<String>,
        mut steps: Vec<Step>,
        results: Vec<String>,
    ) -> Result<Self> {
        ensure!(
            !results.is_empty(),
            InvalidProgram,
            "a program needs at least one result"
        );
        for (names, what) in [(&parameters, "parameter"), (&results, "result")] {
            let mut seen = HashSet::new();
            for name in names {
                ensure!(!name.is_empty(), InvalidProgram, "a {what} has no name");
                ensure!(
                    seen.insert(name),
                    InvalidProgram,
                    "the {what} {name:?} is given twice"
                );
            }
        }
        let [given, wanted] = [&parameters, &results].map(|names| names.iter().map(String::as_str));
        let free_names = free_names(given, &steps, wanted)?
            .into_iter()
            .map(String::from)
            .collect();
        steps.shrink_to_fit();
        steps.iter_mut().for_each(compact);
        let result_set = results.iter().cloned().collect();
        Ok(Self {
            operands: count_operands(&steps),
            precedent: Mutex::default(),
            parameters,
            steps,
            results,
            free_names,
            result_set,
        })
    }

    pub(crate) fn has_result(&self, name: &str) -> bool {
        self.result_set.contains(name)
    }

    pub(crate) fn precedent(&self, signature: &Signature) -> Option<Arc<Precedent>> {
        let last = self.precedent.lock().clone();
        last.filter(|last| last.signature == *signature)
    }

    pub(crate) fn set_precedent(&self, precedent: Precedent) {
        // The last one is freed outside the lock.
        let _last = self.precedent.lock().replace(Arc::new(precedent));
    }

    /// Roughly the memory that it holds, with a precedent.
    pub(crate) fn size_bytes(&self) -> usize {
        let lists = [&self.parameters, &self.results, &self.free_names];
        let names = lists.into_iter().flatten();
        let names = names.map(|name| BYTES_PER_OPERAND + 4 * name.len());
        let steps = self.steps.iter();
        let steps = steps.map(|step| size_of::<Step>() + contents_bytes(step));
        let operands = self.operands * (BYTES_PER_OPERAND + 2 * size_of::<String>());
        names.chain(steps).sum::<usize>() + operands
    }

    /// Refuses a run that does not supply exactly the parameters. `supplied` has no repeats.
    pub(crate) fn check_supplied<'a>(&self, supplied: impl Iterator<Item = &'a str>) -> Result<()> {
        let mut missing: HashSet<&str> = self.parameters.iter().map(String::as_str).collect();
        for name in supplied {
            ensure!(
                missing.remove(name),
                InvalidProgram,
                "the program has no parameter {name:?}, only {:?}",
                self.parameters
            );
        }
        if let Some(name) = self
            .parameters
            .iter()
            .find(|name| missing.contains(name.as_str()))
        {
            bail!(
                InvalidProgram,
                "the parameter {name:?} is in neither `inputs` nor `arguments`"
            );
        }
        Ok(())
    }
}
