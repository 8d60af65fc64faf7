//! From a request whose names have been looked up, to a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenside_core::error::{Result, error};
use tenside_core::memory::ReplyRoom;
use tenside_core::tensor::{Device, Tensor};

use super::Call;
use super::extract::Form;
use crate::arena::is_shared;
use crate::ops::Literal;
use crate::program::{
    Checker, Outputs, Payer, Plan, Precedent, Signature, StoredProgram, count_operands,
    operands_for_numbers,
};
use crate::proto::WireDType;
use crate::proto::{RunRequest, Step};

/// A request, and what its names referred to when it came.
pub(super) struct Resolved {
    request: Arc<RunRequest>,
    device: Device,
    program: Option<Arc<StoredProgram>>,
    /// An argument has its parameter's name.
    tensors: BTreeMap<String, Tensor>,
    /// Set if the run's plan is one to keep.
    signature: Option<Signature>,
    /// Set if the program has been planned for a run like this one.
    precedent: Option<Arc<Precedent>>,
}

pub(super) struct Planned {
    pub(super) plan: Plan,
    pub(super) outputs: Outputs,
    /// For the reply.
    pub(super) room: Option<ReplyRoom>,
}

pub(super) fn wanted(request: &RunRequest) -> impl Iterator<Item = &str> {
    let names = request.fetch.iter().chain(request.keep.keys());
    names.map(String::as_str)
}

fn payer(name: &str) -> Payer {
    match is_shared(name) {
        true => Payer::Server,
        false => Payer::Caller,
    }
}

impl Resolved {
    pub(super) fn new(
        request: Arc<RunRequest>,
        device: Device,
        program: Option<Arc<StoredProgram>>,
        tensors: BTreeMap<String, Tensor>,
    ) -> Self {
        let mut resolved = Self {
            request,
            device,
            program,
            tensors,
            signature: None,
            precedent: None,
        };
        resolved.signature = resolved.sign();
        let signed = resolved.program.as_ref().zip(resolved.signature.as_ref());
        resolved.precedent = signed.and_then(|(program, signature)| program.precedent(signature));
        resolved
    }

    /// A signature has only the program's own names, so the program has paid for it.
    fn sign(&self) -> Option<Signature> {
        let (request, program) = (&*self.request, self.program.as_deref()?);
        if request.dry_run
            || request.time_steps
            || !wanted(request).all(|name| program.has_result(name))
        {
            return None;
        }
        let tensors = self.tensors.iter();
        let tensors =
            tensors.map(|(name, x)| (name.clone(), x.dtype, x.layout.clone(), x.storage.device()));
        let inputs = request.inputs.iter().map(|(name, x)| {
            let lengths = [x.data.len(), x.values.len(), x.int_values.len()];
            (name.clone(), x.dtype, x.shape.clone(), lengths)
        });
        let keep = request.keep.iter();
        Some(Signature {
            device: self.device,
            tensors: tensors.collect(),
            inputs: inputs.collect(),
            fetch: request.fetch.iter().cloned().collect(),
            keep: keep.map(|(key, name)| (key.clone(), payer(name))).collect(),
            as_values: request.as_values,
        })
    }

    pub(super) fn steps_to_check(&self) -> &[Step] {
        match (&self.program, &self.precedent) {
            (Some(program), None) => &program.steps,
            _ => &self.request.steps,
        }
    }

    /// How many operands and outputs there are, and how many of them are still to be checked.
    pub(super) fn sizes(&self) -> [usize; 2] {
        let request = &self.request;
        let inputs = request.inputs.values();
        let inputs = inputs
            .map(|input| 1 + operands_for_numbers(input.values.len() + input.int_values.len()));
        let own = inputs.sum::<usize>() + count_operands(&request.steps) + request.keep.len();
        let all = own + self.program.as_ref().map_or(0, |program| program.operands);
        [all, if self.precedent.is_some() { own } else { all }]
    }

    /// The values in sight before any step has run.
    fn given(&self) -> Result<Checker<'_>> {
        let mut checker = Checker::default();
        let Checker { graph, values, .. } = &mut checker;
        graph.device = self.device;
        for (name, tensor) in &self.tensors {
            values.insert(name, graph.resident(tensor.clone()));
        }
        for (name, input) in &self.request.inputs {
            let value = Literal::from_wire(graph, input)
                .map_err(|error| error.context(format!("input {name:?}")))?;
            values.insert(name, value);
        }
        Ok(checker)
    }

    /// Of a stored program's values, only its results stay in sight.
    fn check<'r>(&'r self, checker: &mut Checker<'r>) -> Result<()> {
        let Some(program) = &self.program else {
            return checker.add_steps(&self.request.steps);
        };
        let mut outside = checker.values.clone();
        checker.add_steps(&program.steps)?;
        for name in &program.results {
            let result = checker.values.remove_entry(name.as_str());
            outside.extend([result.ok_or_else(|| error!(NameNotFound, "{name:?} is not bound"))?]);
        }
        checker.values = outside;
        Ok(())
    }

    fn names_to_fetch(&self) -> &[String] {
        match &self.program {
            Some(program) if wanted(&self.request).next().is_none() => &program.results,
            _ => &self.request.fetch,
        }
    }
}

impl Call {
    pub(super) fn plan(&self, mut resolved: Resolved) -> Result<Planned> {
        let signature = resolved.signature.take();
        let (plan, outputs, room) = match &resolved.precedent {
            Some(precedent) => {
                let plan = precedent.plan(resolved.given()?.graph.slots);
                let Outputs { fetched, kept, .. } = &precedent.outputs;
                let room = self.reserve_reply(
                    &resolved.request,
                    fetched
                        .iter()
                        .map(|(name, x)| (name, (x, plan.device_of(x.slot)))),
                    kept.iter().map(|x| (x, plan.device_of(x.slot))),
                    0,
                )?;
                (plan, precedent.outputs.clone(), room)
            }
            None => self.plan_afresh(&resolved, signature)?,
        };
        Ok(Planned {
            plan,
            outputs,
            room,
        })
    }

    fn plan_afresh(
        &self,
        resolved: &Resolved,
        signature: Option<Signature>,
    ) -> Result<(Plan, Outputs, Option<ReplyRoom>)> {
        let (request, mut checker) = (&resolved.request, resolved.given()?);
        let given = checker.graph.slots.len();
        resolved.check(&mut checker)?;
        let Checker {
            mut graph, values, ..
        } = checker;
        let value = |name: &String| {
            let value = values.get(name.as_str()).cloned();
            value.ok_or_else(|| error!(NameNotFound, "{name:?} is neither a result nor bound"))
        };
        let names = resolved.names_to_fetch().iter();
        let fetched: BTreeMap<_, _> = names
            .map(|name| Ok((name.clone(), value(name)?)))
            .collect::<Result<_>>()?;
        let kept: Vec<_> = request.keep.keys().map(value).collect::<Result<_>>()?;
        let room = self.reserve_reply(
            request,
            fetched
                .iter()
                .map(|(name, x)| (name, (x, graph.device_of(x.slot)))),
            kept.iter().map(|x| (x, graph.device_of(x.slot))),
            resolved.steps_to_check().len(),
        )?;
        let stage = |(name, value)| {
            let staged = Form::new(request.as_values).stage(&mut graph, value);
            staged.map_err(|error| error.context(format!("fetching {name:?}")))
        };
        let outputs = Outputs {
            staged: fetched.iter().map(stage).collect::<Result<_>>()?,
            fetched: fetched.into_iter().collect(),
            kept,
        };

        let kept = outputs.kept.iter().zip(request.keep.values());
        let kept = kept.map(|(value, name)| (value.slot, payer(name)));
        let results = kept.chain(outputs.staged.iter().map(|x| (x.slot, Payer::Caller)));
        if !request.time_steps {
            graph.fuse(results.clone().map(|(slot, _)| slot));
        }
        let mut plan = Plan::new(&self.engine.devices, graph, results)?;
        if request.time_steps {
            plan.timed_steps = resolved.steps_to_check().len();
        }
        if let (Some(program), Some(signature)) = (&resolved.program, signature) {
            program.set_precedent(Precedent::new(signature, &plan, given, outputs.clone()));
        }
        Ok((plan, outputs, room))
    }
}
