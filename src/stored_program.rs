//! A program kept under a name: its steps as they were sent, and their optimised graph.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tenside_core::backend::Backends;
use tenside_core::error::{Result, bail, ensure};
use tenside_core::memory::Budget;
use tenside_graph::{Allowance, Graph, InputKind, Program, Retained, check_known_nodes, passes};

use crate::proto::{GetProgramResponse, RegisterProgramRequest, Step, TensorType};
use crate::wire::{GraphBuilder, callees_of};

/// Roughly what a name takes in the program's lists, besides its text.
const BYTES_PER_NAME: usize = 128;

/// A program as its author wrote it.
pub(crate) struct Definition {
    pub(crate) parameters: Vec<String>,
    pub(crate) parameter_types: BTreeMap<String, TensorType>,
    pub(crate) results: Vec<String>,
    pub(crate) step_count: usize,
    /// A `GetProgramResponse` with only its `steps`. It is a copy, since a decoded `data` is a slice
    /// of its request and would keep all of that alive. The graph's `data` are slices of this.
    encoded_steps: Bytes,
}

impl Definition {
    pub(crate) fn new(request: RegisterProgramRequest) -> Self {
        let step_count = request.steps.len();
        let message = GetProgramResponse {
            program: None,
            steps: request.steps,
        };
        let encoded_steps = Bytes::from(message.encode_to_vec());
        Self {
            parameters: request.parameters,
            parameter_types: request.parameter_types,
            results: request.results,
            step_count,
            encoded_steps,
        }
    }

    pub(crate) fn steps(&self) -> Vec<Step> {
        let message = GetProgramResponse::decode(self.encoded_steps.clone());
        message.expect("the steps were encoded here").steps
    }

    /// The graph before any pass. Its first inputs are the parameters, and its outputs the results.
    pub(crate) fn graph(&self) -> Result<Graph> {
        ensure!(
            !self.results.is_empty(),
            InvalidProgram,
            "a program needs at least one result"
        );
        check_names(&self.parameters, "parameter")?;
        check_names(&self.results, "result")?;
        let parameters = self.parameters.iter().cloned();
        let mut builder = GraphBuilder::new(parameters, &self.parameter_types)?;
        builder.add_steps(self.steps())?;
        Ok(builder.finish(self.results.iter().cloned()))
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
        let mut parameters = self.parameters.iter();
        if let Some(name) = parameters.find(|name| missing.contains(name.as_str())) {
            bail!(
                InvalidProgram,
                "the parameter {name:?} is in neither `inputs` nor `arguments`"
            );
        }
        Ok(())
    }

    pub(crate) fn encoded_steps_len(&self) -> usize {
        self.encoded_steps.len()
    }
}

fn check_names(names: &[String], what: &str) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        ensure!(!name.is_empty(), InvalidProgram, "a {what} has no name");
        ensure!(
            seen.insert(name),
            InvalidProgram,
            "the {what} {name:?} is given twice"
        );
    }
    Ok(())
}

pub(crate) struct StoredProgram {
    pub(crate) definition: Definition,
    /// If it has callees, it runs only once they have been inlined.
    pub(crate) program: Arc<Program>,
    /// The programs that its own steps call.
    pub(crate) callees: Vec<Arc<str>>,
    /// Pays for what is cached.
    pub(crate) owner: Arc<Budget>,
    /// Roughly the memory that its steps, or their graph, take before any pass.
    pub(crate) unoptimised_bytes: usize,
    result_indices: HashMap<String, usize>,
    linked: Mutex<Option<Linked>>,
}

/// The program with some versions of its callees inlined.
struct Linked {
    versions: Vec<u64>,
    program: Retained<Program>,
}

impl StoredProgram {
    /// Refuses a program that could never run.
    pub(crate) fn new(
        definition: Definition,
        backends: &dyn Backends,
        owner: Arc<Budget>,
    ) -> Result<Self> {
        let mut graph = definition.graph()?;
        check_known_nodes(&graph, Allowance::new(owner.clone(), 0))?;
        let unoptimised_bytes = graph.size_bytes()
            + graph.operand_count() * 2 * size_of::<String>()
            + definition.step_count * size_of::<Step>()
            + definition.encoded_steps.len();
        passes::optimise(&mut graph, backends, &owner);
        let callees = callees_of(&graph);
        Ok(Self {
            program: Arc::new(Program::with_plan_cache(graph, owner.clone())),
            callees,
            owner,
            unoptimised_bytes,
            result_indices: definition.results.iter().cloned().zip(0..).collect(),
            linked: Mutex::default(),
            definition,
        })
    }

    pub(crate) fn result_index(&self, name: &str) -> Option<usize> {
        self.result_indices.get(name).copied()
    }

    /// The tensors that each run looks up.
    pub(crate) fn resident_names(&self) -> impl Iterator<Item = &str> {
        let graph = self.program.graph();
        let residents = graph
            .inputs
            .iter()
            .filter(|input| input.kind == InputKind::Resident);
        residents.map(|input| graph.name_of(input.value))
    }

    /// The tensors and the programs that each run looks up.
    pub(crate) fn free_names(&self) -> impl Iterator<Item = &str> {
        self.resident_names()
            .chain(self.callees.iter().map(|name| &**name))
    }

    /// What was given to [`Self::keep_linked`] for these versions, unless it has been dropped.
    pub(crate) fn linked(&self, versions: &[u64]) -> Option<Arc<Program>> {
        let linked = self.linked.lock();
        linked
            .as_ref()
            .filter(|linked| linked.versions == versions)?
            .program
            .get()
    }

    /// Keeps the program with these versions of its callees inlined, if its owner has room. It keeps
    /// `borrowed_bytes` of theirs alive.
    pub(crate) fn keep_linked(
        &self,
        versions: Vec<u64>,
        program: Arc<Program>,
        borrowed_bytes: usize,
    ) {
        let stale = self.linked.lock().take();
        drop(stale);
        let bytes = program.size_bytes() + borrowed_bytes + size_of_val(&*versions);
        let retained = Retained::new(program, bytes, &self.owner);
        *self.linked.lock() = retained.map(|program| Linked { versions, program });
    }

    /// Roughly the memory that it holds, with one plan.
    pub(crate) fn size_bytes(&self) -> usize {
        let Definition {
            parameters,
            parameter_types,
            results,
            encoded_steps,
            ..
        } = &self.definition;
        let names = parameters.iter().chain(results).map(String::as_str);
        let names = names.chain(self.callees.iter().map(|name| &**name));
        let of_type = |(name, declared): (&String, &TensorType)| {
            (2 + declared.shape.len()) * BYTES_PER_NAME + name.len() + declared.encoded_len()
        };
        size_of::<Self>()
            + names
                .map(|name| BYTES_PER_NAME + 2 * name.len())
                .sum::<usize>()
            + parameter_types.iter().map(of_type).sum::<usize>()
            + encoded_steps.len()
            + self.program.size_bytes()
    }
}
