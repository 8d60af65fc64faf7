//! Looks up all of the names that a run uses, in one snapshot.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tenside_core::error::{Result, ensure};
use tenside_graph::ops::Literal;
use tenside_graph::{Argument, Delivery, InputKind, MAX_TABLES, Program};

use super::request::Request;
use crate::arena::{Binding, Conditions, LockMode, Snapshot, Value, is_shared};
use crate::engine::Call;
use crate::engine::tables::RunTables;
use crate::stored_program::StoredProgram;

/// The programs that a run can reach through calls. A name that is not bound has `None`.
pub(crate) type Callees = BTreeMap<Arc<str>, Option<Binding>>;

pub(super) fn stored_callees(callees: &Callees) -> impl Iterator<Item = &StoredProgram> {
    callees
        .values()
        .flatten()
        .filter_map(|binding| match &binding.value {
            Value::Program(callee) => Some(&**callee),
            _ => None,
        })
}

/// What a request's names referred to at one time.
pub(super) struct Resolved {
    pub(super) program: Arc<Program>,
    /// Is set if the program is a stored one, and has its version.
    pub(super) stored: Option<(Arc<StoredProgram>, u64)>,
    /// One for each of the program's inputs.
    pub(super) arguments: Vec<Argument>,
    pub(super) callees: Callees,
    /// The tensors that the callees name.
    pub(super) callee_tensors: HashMap<String, Argument>,
    pub(super) wanted: Vec<(String, Delivery, Source)>,
    /// The names that the run both reads and changes, with the versions that it read.
    pub(super) updated: Conditions,
    /// Those names, and the tables that it writes to without reading them.
    pub(super) locks: BTreeMap<String, LockMode>,
    pub(super) tables: RunTables,
}

pub(in crate::engine) fn check_table_count(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_TABLES,
        LimitExceeded,
        "a program may use up to {MAX_TABLES} tables"
    );
    Ok(())
}

/// Where a wanted value comes from.
pub(super) enum Source {
    /// The program's output with this index.
    Output(usize),
    /// Something that is fetched or kept along with a stored program's results.
    Given(Argument),
}

/// Reads tensors from a snapshot, and notes those that the run will change.
struct Reader<'a> {
    request: &'a Request,
    names: &'a Snapshot<'a>,
    changed: &'a HashSet<&'a str>,
    updated: Conditions,
    /// The tables that the run writes to.
    written: Vec<Arc<str>>,
}

impl Reader<'_> {
    fn tensor(&mut self, name: &str, binding: &Binding) -> Result<Argument> {
        if self.changed.contains(name) {
            self.updated.insert(name.into(), binding.version);
        }
        Ok(Argument::Tensor(binding.tensor(name)?.clone()))
    }

    /// A name that is not bound is reported by the step that needs it.
    fn resident(&mut self, name: &str) -> Result<Argument> {
        match self.names.get(name) {
            Some(binding) => self.tensor(name, binding),
            None => Ok(Argument::Unbound),
        }
    }

    /// What the request supplies under this name, or else the resident tensor.
    fn supplied(&mut self, name: &str) -> Result<Argument> {
        if let Some(argument) = self.request.inputs.get(name) {
            return Ok(argument.clone());
        }
        match self.request.message.arguments.get(name) {
            Some(bound) => self.tensor(bound, self.names.find(bound)?),
            None => self.resident(name),
        }
    }

    fn arguments(&mut self, program: &Program) -> Result<Vec<Argument>> {
        let graph = program.graph();
        let mut arguments = Vec::with_capacity(graph.inputs.len());
        for input in &graph.inputs {
            let name = graph.name_of(input.value);
            arguments.push(match input.kind {
                InputKind::Optional if !self.request.supplied().any(|given| given == name) => {
                    Argument::Literal(Literal::empty_string())
                }
                InputKind::Parameter | InputKind::Optional => self.supplied(name)?,
                InputKind::Resident => self.resident(name)?,
            });
        }
        Ok(arguments)
    }

    fn callee_tensors(&mut self, callees: &Callees) -> Result<HashMap<String, Argument>> {
        let mut tensors = HashMap::new();
        for name in stored_callees(callees).flat_map(StoredProgram::resident_names) {
            tensors.insert(name.into(), self.resident(name)?);
        }
        Ok(tensors)
    }

    fn tables(&mut self, program: &Program, callees: &Callees) -> Result<RunTables> {
        let programs = stored_callees(callees).map(|callee| &*callee.program);
        let uses = programs.chain([program]).flat_map(Program::tables);
        let mut tables = RunTables::default();
        let mut read = HashSet::new();
        for each in uses {
            let name = &each.name;
            let table = self.names.find(name)?.table(name)?;
            tables.snapshot.insert(name.clone(), table.clone());
            check_table_count(tables.snapshot.len())?;
            read.extend(each.is_read.then_some(&**name));
            self.written.extend(each.is_written.then(|| name.clone()));
        }
        for name in &self.written {
            ensure!(
                !self.changed.contains(&**name),
                InvalidProgram,
                "the run writes to the table {name:?}, and also binds or releases that name"
            );
        }
        for name in read {
            if self.changed.contains(name) || self.written.iter().any(|own| **own == *name) {
                let version = self.names.find(name)?.version;
                self.updated.insert(name.into(), version);
            }
        }
        Ok(tables)
    }

    fn locks(&self) -> BTreeMap<String, LockMode> {
        if self.request.message.dry_run {
            return BTreeMap::new();
        }
        let written = (self.written.iter()).map(|name| (name.to_string(), LockMode::Shared));
        let updated = (self.updated.keys()).map(|name| (name.clone(), LockMode::Exclusive));
        let mut locks: BTreeMap<_, _> = updated.collect();
        for (name, mode) in written {
            locks.entry(name).or_insert(mode);
        }
        locks
    }

    fn wanted(
        &mut self,
        stored: Option<&StoredProgram>,
    ) -> Result<Vec<(String, Delivery, Source)>> {
        let request = self.request;
        let mut wanted = Vec::new();
        let intermediates = &request.message.intermediates;
        for (index, (name, delivery)) in request.wanted().enumerate() {
            // Linking puts the intermediates after the results.
            let output_of = |stored: &StoredProgram| {
                let nth = || intermediates.binary_search(name).ok();
                let intermediate = || Some(stored.definition.results.len() + nth()?);
                stored.result_index(name).or_else(intermediate)
            };
            let source = match stored.map(output_of) {
                None => Source::Output(index),
                Some(Some(result)) => Source::Output(result),
                Some(None) => Source::Given(self.supplied(name)?),
            };
            wanted.push((name.clone(), delivery, source));
        }
        if let (true, Some(stored)) = (wanted.is_empty(), stored) {
            let delivery = Delivery::Fetch(request.form());
            let results = stored.definition.results.iter().chain(intermediates);
            let results = results.enumerate();
            wanted.extend(
                results.map(|(index, name)| (name.clone(), delivery, Source::Output(index))),
            );
        }
        Ok(wanted)
    }
}

impl Call {
    pub(super) fn resolve(&self, request: &Request) -> Result<Box<Resolved>> {
        let message = &request.message;
        let changed = message.keep.values().chain(&message.release);
        let changed = match message.dry_run {
            true => HashSet::new(),
            false => changed.map(String::as_str).collect(),
        };
        self.scope.read(&message.if_version, |names| {
            let (program, direct_callees, stored) = match &request.steps {
                Some(steps) => (&steps.program, &steps.callees, None),
                None => {
                    let binding = names.find(&message.program)?;
                    let stored = binding.program(&message.program)?;
                    if let Some(facts) = &self.facts {
                        facts.note_found();
                    }
                    stored.definition.check_supplied(request.supplied())?;
                    (
                        &stored.program,
                        &stored.callees,
                        Some((stored.clone(), binding.version)),
                    )
                }
            };
            let callees = self.find_callees(names, direct_callees)?;
            let mut reader = Reader {
                request,
                names,
                changed: &changed,
                updated: Conditions::new(),
                written: Vec::new(),
            };
            let tables = reader.tables(program, &callees)?;
            if reader.written.iter().any(|name| is_shared(name)) {
                self.scope.check_may_change_shared()?;
            }
            Ok(Box::new(Resolved {
                program: program.clone(),
                arguments: reader.arguments(program)?,
                callee_tensors: reader.callee_tensors(&callees)?,
                wanted: reader.wanted(stored.as_ref().map(|(stored, _)| &**stored))?,
                locks: reader.locks(),
                updated: reader.updated,
                tables,
                callees,
                stored,
            }))
        })
    }

    /// Refuses a filter that may have been made from another version of its table. The program has no calls.
    pub(super) fn check_filters(&self, request: &Request, resolved: &Resolved) -> Result<()> {
        let program = &resolved.program;
        for name in program.tables_filtered_from_outside(&resolved.arguments) {
            ensure!(
                request.message.if_version.contains_key(name),
                InvalidProgram,
                "a search's `where` has a list that was not made from the columns of {name:?} in this run, and may fit another version of it; compute it in the run, or give the version that it fits in `if_version`"
            );
        }
        Ok(())
    }

    /// The programs with these names, those that they call, and so on.
    pub(in crate::engine) fn find_callees(
        &self,
        names: &Snapshot<'_>,
        direct: &[Arc<str>],
    ) -> Result<Callees> {
        let mut callees = Callees::new();
        let mut unvisited = direct.to_vec();
        let mut step_count = 0;
        while let Some(name) = unvisited.pop() {
            if callees.contains_key(&name) {
                continue;
            }
            let binding = names.get(&name);
            if let Some(Value::Program(callee)) = binding.map(|binding| &binding.value) {
                // Each of its inputs is looked up while no other call can commit.
                let graph = callee.program.graph();
                let names = graph.inputs.len().max(graph.outputs.len());
                step_count += callee.written_steps().max(names);
                self.check_called_steps(step_count)?;
                unvisited.extend_from_slice(&callee.callees);
            }
            callees.insert(name, binding.cloned());
        }
        Ok(callees)
    }

    pub(super) fn check_called_steps(&self, count: usize) -> Result<()> {
        let max_steps = self.limits().max_steps;
        ensure!(
            count <= max_steps,
            LimitExceeded,
            "the programs that are called have more than the limit of {max_steps} steps, counting each call"
        );
        Ok(())
    }
}
