//! Run: the road that every computation takes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Call;
use super::extract::Form;
use super::handles::{tensor_handle, view_handle};
use super::info::wire_duration;
use crate::arena::{Changes, Value, is_shared};
use crate::error::{Result, bail, ensure, error};
use crate::kernel::{Operand, Origin};
use crate::memory::Room;
use crate::ops::Literal;
use crate::program::{Checker, Payer, Plan, Results, StoredProgram, free_names};
use crate::proto::step::Op;
use crate::proto::{RunRequest, RunResponse, Step, TensorData};
use crate::tensor::{Device, Tensor};

/// Roughly the memory that the checked form of a step takes, for each operand and output.
const BYTES_PER_OPERAND: usize = 256;
/// Roughly the nanoseconds that checking takes, for each operand and output.
const COST_PER_OPERAND: f64 = 500.0;
/// Checking of up to this many nanoseconds is not handed over, since the run will be.
const INLINE_CHECKING: f64 = 1e6;

/// A request, and what its names referred to when it came.
struct Resolved {
    request: RunRequest,
    program: Option<Arc<StoredProgram>>,
    tensors: HashMap<String, Tensor>,
}

/// What to do with a program's results.
struct Delivery {
    /// Each value's name, and the value.
    fetched: Vec<(String, Operand)>,
    /// In the order of the request's `keep`.
    kept: Vec<Operand>,
    request: RunRequest,
    _transit: Option<Room>,
}

fn supplied(request: &RunRequest) -> impl Iterator<Item = &str> {
    request
        .inputs
        .keys()
        .chain(request.arguments.keys())
        .map(String::as_str)
}

fn wanted(request: &RunRequest) -> impl Iterator<Item = &str> {
    request
        .fetch
        .iter()
        .chain(request.keep.keys())
        .map(String::as_str)
}

impl Resolved {
    fn steps(&self) -> &[Step] {
        self.program
            .as_ref()
            .map_or(&self.request.steps, |program| &program.steps)
    }

    /// How many operands and outputs there are to check. 32 values count as one.
    fn size(&self) -> usize {
        let of_step =
            |step: &Step| step.outputs.len() + step.op.as_ref().map_or(0, |op| op.operands().len());
        let inputs = self.request.inputs.values();
        let inputs = inputs.map(|input| 1 + (input.values.len() + input.int_values.len()) / 32);
        self.steps()
            .iter()
            .map(of_step)
            .chain(inputs)
            .sum::<usize>()
            + self.request.keep.len()
    }

    /// The values in sight once the steps have run.
    fn check(&self, device: Device) -> Result<Checker<'_>> {
        let mut checker = Checker::default();
        let Checker { graph, values, .. } = &mut checker;
        graph.device = device;
        values.extend(
            self.tensors
                .iter()
                .map(|(name, tensor)| (name.as_str(), graph.resident(tensor.clone()))),
        );
        let arguments = self.request.arguments.iter();
        let arguments =
            arguments.map(|(parameter, name)| (parameter.as_str(), values[name.as_str()].clone()));
        values.extend(arguments.collect::<Vec<_>>());
        for (name, input) in &self.request.inputs {
            let value = Literal::from_wire(graph, input)
                .map_err(|error| error.context(format!("input {name:?}")))?;
            values.insert(name, value);
        }
        let Some(program) = &self.program else {
            checker.add_steps(&self.request.steps)?;
            return Ok(checker);
        };
        let mut outside = values.clone();
        checker.add_steps(&program.steps)?;
        for name in &program.results {
            let result = checker.values.remove_entry(name.as_str());
            outside.extend([result.ok_or_else(|| error!(NameNotFound, "{name:?} is not bound"))?]);
        }
        checker.values = outside;
        Ok(checker)
    }
}

impl Call {
    pub(crate) async fn run(&self, request: RunRequest) -> Result<RunResponse> {
        if !request.discard.is_empty() {
            self.scope.commit(Changes {
                release: &request.discard,
                ..Changes::default()
            })?;
        }
        let device = self.device(&request.device)?;
        let resolved = self.resolve(request)?;
        for step in resolved.steps() {
            // Opening a GPU takes too long for planning, which reports any failure with its step.
            if let Some(Op::ToDevice(target)) = &step.op
                && self.device(&target.device).is_err()
            {
                break;
            }
        }
        let (budget, size) = (self.scope.budget(), resolved.size());
        let bookkeeping = budget.reserve((size * BYTES_PER_OPERAND) as u64)?;
        let cost = Some(size as f64 * COST_PER_OPERAND).filter(|&cost| cost > INLINE_CHECKING);
        let call = self.clone();
        let planning = move |_: &_| Ok((call.plan(resolved, device)?, bookkeeping));
        let ((plan, delivery), bookkeeping) = self.compute(cost.unwrap_or(0.0), planning).await?;
        match plan {
            Planned::Dry(reply) => Ok(reply),
            Planned::Real(plan, staged) => {
                let results = self.execute(plan, &budget, staged, bookkeeping).await?;
                self.deliver(results, delivery)
            }
        }
    }

    fn resolve(&self, request: RunRequest) -> Result<Resolved> {
        self.limits().check_steps(request.steps.len())?;
        self.scope.check_bindable(request.keep.values())?;
        self.scope
            .check_room(request.keep.values(), &request.release)?;
        ensure!(
            request.program.is_empty() || request.steps.is_empty(),
            InvalidRequest,
            "give `steps` or `program`, not both"
        );
        if let Some(name) = request
            .arguments
            .keys()
            .find(|name| request.inputs.contains_key(*name))
        {
            bail!(
                InvalidProgram,
                "{name:?} is in both `inputs` and `arguments`"
            );
        }
        let free = free_names(supplied(&request), &request.steps, wanted(&request))?;
        let (program, tensors) = self.scope.read(&request.if_version, |names| {
            let named = Some(&request.program).filter(|name| !name.is_empty());
            let program = named
                .map(|name| names.find(name)?.program(name).cloned())
                .transpose()?;
            let mut tensors = HashMap::new();
            for name in request.arguments.values() {
                tensors.insert(name.clone(), names.find(name)?.tensor(name)?.clone());
            }
            // One that is not bound is reported by the step that needs it.
            let of_program = program
                .iter()
                .flat_map(|program| &program.free_names)
                .map(String::as_str);
            let is_result = |name: &&str| {
                program
                    .as_ref()
                    .is_some_and(|program| program.has_result(name))
            };
            for name in free
                .into_iter()
                .filter(|name| !is_result(name))
                .chain(of_program)
            {
                if let Some(binding) = names.get(name) {
                    tensors.insert(name.into(), binding.tensor(name)?.clone());
                }
            }
            Ok((program, tensors))
        })?;
        program
            .as_ref()
            .map_or(Ok(()), |program| program.check_supplied(supplied(&request)))?;
        Ok(Resolved {
            request,
            program,
            tensors,
        })
    }

    fn plan(&self, resolved: Resolved, device: Device) -> Result<(Planned, Delivery)> {
        let (
            Checker {
                mut graph, values, ..
            },
            request,
        ) = (resolved.check(device)?, &resolved.request);
        let value = |name: &String| {
            values
                .get(name.as_str())
                .cloned()
                .ok_or_else(|| error!(NameNotFound, "{name:?} is neither a result nor bound"))
        };
        let names = match &resolved.program {
            Some(program) if request.fetch.is_empty() && request.keep.is_empty() => {
                &program.results
            }
            _ => &request.fetch,
        };
        let fetched: BTreeMap<_, _> = names
            .iter()
            .map(|name| Ok((name, value(name)?)))
            .collect::<Result<_>>()?;
        let _transit = self.make_room_to_fetch(request, fetched.values())?;
        let form = Form::new(request.as_values);
        let stage = |(name, value): (&String, Operand)| {
            let staged = form
                .stage(&mut graph, &value)
                .map_err(|error| error.context(format!("fetching {name:?}")))?;
            Ok(((name.clone(), value), staged))
        };
        let (fetched, staged): (Vec<_>, Vec<_>) =
            fetched.into_iter().map(stage).collect::<Result<_>>()?;
        let kept: Vec<_> = request.keep.keys().map(value).collect::<Result<_>>()?;

        let mut reply = RunResponse::default();
        if request.dry_run {
            for ((key, name), value) in request.keep.iter().zip(&kept) {
                let mut handle = view_handle(
                    name.clone(),
                    value.dtype,
                    &value.layout,
                    graph.device_of(value.slot),
                );
                (handle.storage_bytes, handle.mapped) = match &graph.slots[value.slot.0] {
                    Origin::Resident(storage) => {
                        (storage.buffer().len() as u64, storage.buffer().is_mapped())
                    }
                    origin => (origin.own_bytes() as u64, false),
                };
                reply.tensors.insert(key.clone(), handle);
            }
            reply.outputs = fetched
                .iter()
                .map(|(name, value)| (name.clone(), described(value)))
                .collect();
        }
        let payer = |name: &String| {
            if is_shared(name) {
                Payer::Server
            } else {
                Payer::Caller
            }
        };
        let results = kept
            .iter()
            .map(|value| value.slot)
            .zip(request.keep.values().map(payer));
        let results = results.chain(staged.iter().map(|staged| (staged.slot, Payer::Caller)));
        if !request.time_steps {
            graph.fuse(results.clone().map(|(slot, _)| slot));
        }
        let mut plan = Plan::new(&self.engine.devices, graph, results)?;
        if request.time_steps {
            plan.timed_steps = resolved.steps().len();
        }
        reply.peak_bytes = plan.peak_bytes();
        let planned = if request.dry_run {
            Planned::Dry(reply)
        } else {
            Planned::Real(plan, staged)
        };
        Ok((
            planned,
            Delivery {
                fetched,
                kept,
                request: resolved.request,
                _transit,
            },
        ))
    }

    fn make_room_to_fetch<'v>(
        &self,
        request: &RunRequest,
        values: impl Iterator<Item = &'v Operand>,
    ) -> Result<Option<Room>> {
        let (asked, most) = (
            request.max_fetch_bytes,
            self.limits().max_message_bytes as u64,
        );
        ensure!(
            asked <= most,
            LimitExceeded,
            "`max_fetch_bytes` is past the message limit of {most}"
        );
        let allowed = if asked == 0 {
            self.limits().default_fetch_bytes as u64
        } else {
            asked
        };
        let sizes =
            values.map(|value| Form::new(request.as_values).wire_bytes(value.dtype, value.count()));
        let size = sizes.fold(0, usize::saturating_add) as u64;
        ensure!(
            size <= allowed || request.dry_run,
            FetchTooLarge,
            "`fetch` would return {size} bytes, and {allowed} are allowed; use `keep` and then Download, or raise `max_fetch_bytes`"
        );
        self.engine
            .transit
            .reserve(if request.dry_run { 0 } else { size as usize })
    }

    fn deliver(
        &self,
        mut results: Results,
        Delivery {
            fetched,
            kept,
            request,
            ..
        }: Delivery,
    ) -> Result<RunResponse> {
        let mut reply = RunResponse::default();
        reply
            .step_times
            .extend(results.step_times.drain(..).filter_map(wire_duration));
        for ((name, value), bytes) in fetched.into_iter().zip(results.fetched.drain(..)) {
            let mut output = described(&value);
            Form::new(request.as_values).fill(&mut output, bytes, value.dtype)?;
            reply.outputs.insert(name, output);
        }
        if kept.is_empty() && request.release.is_empty() {
            return Ok(reply);
        }
        let (keys, names): (Vec<_>, Vec<_>) = request.keep.into_iter().unzip();
        let values = kept
            .iter()
            .map(|value| Value::Tensor(results.tensor(value)));
        let committed = self.scope.commit(Changes {
            conditions: Some(&request.if_version),
            release: &request.release,
            release_prefix: None,
            bind: names.into_iter().zip(values).collect(),
        })?;
        for (key, (name, binding)) in keys.into_iter().zip(committed.bound) {
            let tensor = binding.tensor(&name)?;
            reply
                .tensors
                .insert(key, tensor_handle(name, binding.version, tensor));
        }
        Ok(reply)
    }
}

enum Planned {
    Dry(RunResponse),
    /// With what is sent for each fetched value.
    Real(Plan, Vec<Operand>),
}

/// A value's dtype and shape, without its elements.
fn described(value: &Operand) -> TensorData {
    TensorData {
        dtype: value.dtype.to_wire().into(),
        shape: value.shape().to_wire(),
        ..TensorData::default()
    }
}
