//! A program kept under a name. Only its form is checked here, since shapes differ from run to run.

use std::collections::HashSet;

use prost::Message;

use super::free_names;
use crate::error::{Result, bail, ensure};
use crate::proto::Step;

pub(crate) struct StoredProgram {
    pub(crate) parameters: Vec<String>,
    pub(crate) steps: Vec<Step>,
    pub(crate) results: Vec<String>,
    /// What each run looks up.
    pub(crate) free_names: Vec<String>,
    result_set: HashSet<String>,
}

impl StoredProgram {
    pub(crate) fn new(
        parameters: Vec<String>,
        steps: Vec<Step>,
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
        let result_set = results.iter().cloned().collect();
        Ok(Self {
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

    /// Roughly the memory that it holds.
    pub(crate) fn size_bytes(&self) -> usize {
        let names = self
            .parameters
            .iter()
            .chain(&self.results)
            .chain(&self.free_names)
            .chain(&self.result_set);
        let names: usize = names.map(|name| size_of::<String>() + name.len()).sum();
        let steps = self.steps.iter().map(|step| {
            let operands = step.op.as_ref().map_or(0, |op| op.operands().len());
            size_of::<Step>()
                + step.encoded_len()
                + (operands + step.outputs.len()) * 2 * size_of::<String>()
        });
        names + steps.sum::<usize>()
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
