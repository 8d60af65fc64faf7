//! Run: the road that every computation takes.

use std::collections::BTreeMap;

use super::Call;
use super::extract::Form;
use super::handles::{tensor_handle, view_handle};
use super::info::wire_duration;
use super::planning::{Planned, Resolved, wanted};
use crate::arena::{Changes, Value};
use crate::error::{Result, bail, ensure};
use crate::kernel::{Operand, Origin};
use crate::program::{BYTES_PER_OPERAND, Outputs, Results, free_names};
use crate::proto::step::Op;
use crate::proto::{RunRequest, RunResponse, TensorData};
use crate::tensor::Device;

/// Roughly the nanoseconds that checking takes, for each operand and output.
const COST_PER_OPERAND: f64 = 500.0;
/// Checking of up to this many nanoseconds is not handed over, since the run will be.
const INLINE_CHECKING: f64 = 1e6;

fn supplied(request: &RunRequest) -> impl Iterator<Item = &str> {
    request
        .inputs
        .keys()
        .chain(request.arguments.keys())
        .map(String::as_str)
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
        let resolved = self.resolve(request, device)?;
        for step in resolved.steps_to_check() {
            // Opening a GPU takes too long for planning, which reports any failure with its step.
            if let Some(Op::ToDevice(target)) = &step.op
                && self.device(&target.device).is_err()
            {
                break;
            }
        }
        let (budget, [size, unchecked]) = (self.scope.budget(), resolved.sizes());
        let bookkeeping = budget.reserve((size * BYTES_PER_OPERAND) as u64)?;
        let cost = Some(unchecked as f64 * COST_PER_OPERAND).filter(|&cost| cost > INLINE_CHECKING);
        let call = self.clone();
        let planning = move |_: &_| Ok((call.plan(resolved)?, bookkeeping));
        let (planned, bookkeeping) = self.compute(cost.unwrap_or(0.0), planning).await?;
        if planned.request.dry_run {
            return Ok(foretell(&planned));
        }
        let Planned {
            request,
            plan,
            mut outputs,
            room: _room,
        } = planned;
        let staged = std::mem::take(&mut outputs.staged);
        let results = self.execute(plan, &budget, staged, bookkeeping).await?;
        self.deliver(request, results, outputs)
    }

    fn resolve(&self, request: RunRequest, device: Device) -> Result<Resolved> {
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
            let mut tensors = BTreeMap::new();
            for (parameter, name) in &request.arguments {
                tensors.insert(parameter.clone(), names.find(name)?.tensor(name)?.clone());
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
        Ok(Resolved::new(request, device, program, tensors))
    }

    fn deliver(
        &self,
        request: RunRequest,
        mut results: Results,
        Outputs { fetched, kept, .. }: Outputs,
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

/// A dry run's answer.
fn foretell(
    Planned {
        request,
        plan,
        outputs,
        ..
    }: &Planned,
) -> RunResponse {
    let kept = request.keep.iter().zip(&outputs.kept);
    let handles = kept.map(|((key, name), value)| {
        let device = plan.device_of(value.slot);
        let mut handle = view_handle(name.clone(), value.dtype, &value.layout, device);
        (handle.storage_bytes, handle.mapped) = match plan.origin(value.slot) {
            Origin::Resident(storage) => {
                (storage.buffer().len() as u64, storage.buffer().is_mapped())
            }
            origin => (origin.own_bytes() as u64, false),
        };
        (key.clone(), handle)
    });
    let fetched = outputs.fetched.iter();
    RunResponse {
        tensors: handles.collect(),
        outputs: fetched
            .map(|(name, value)| (name.clone(), described(value)))
            .collect(),
        peak_bytes: plan.peak_bytes(),
        ..RunResponse::default()
    }
}

/// A value's dtype and shape, without its elements.
fn described(value: &Operand) -> TensorData {
    TensorData {
        dtype: value.dtype.to_wire().into(),
        shape: value.shape().to_wire(),
        ..TensorData::default()
    }
}
