//! Checks a run's request as far as that needs no name, and turns its steps into a graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenside_core::error::{Result, bail, ensure};
use tenside_core::strings;
use tenside_core::tensor::{DType, Device, Layout, Storage, Tensor};
use tenside_graph::{Argument, Delivery, Form, Mode, Payer, Program, StopAt};

use crate::arena::is_shared;
use crate::engine::Call;
use crate::engine::reply_form::ReplyForm;
use crate::proto::step::Op;
use crate::proto::{self, RunRequest, Step, TensorData};
use crate::wire::{self, GivenTensor, GraphBuilder, callees_of};

/// Roughly the memory that planning takes for each operand and result.
pub(super) const BYTES_PER_OPERAND: usize = 256;
/// A graph of up to this size is built before it is paid for.
const MAX_UNRESERVED_BYTES: usize = 256 << 10;
/// Roughly the nanoseconds that it takes to check a number.
const COST_PER_NUMBER: f64 = 4.0;
/// Preparing a run for up to this many nanoseconds is not handed to another thread, since running
/// it will be.
const MAX_INLINE_COST: f64 = 1e6;

/// The cost to schedule the preparation of a run with.
pub(super) fn preparation_cost(nanoseconds: f64) -> f64 {
    if nanoseconds > MAX_INLINE_COST {
        nanoseconds
    } else {
        0.0
    }
}

pub(super) struct Request {
    /// Its steps and inputs have been taken out, and its `fetch` and `intermediates` are sorted and
    /// have no repeats.
    pub(super) message: Box<RunRequest>,
    pub(super) device: Device,
    pub(super) inputs: BTreeMap<String, Argument>,
    /// `None` if the request names a stored program.
    pub(super) steps: Option<OwnSteps>,
    /// How many numbers it spells out as `values` or `int_values`. The strings of its steps count
    /// too, by their size.
    number_count: usize,
}

/// The steps that came with a request.
pub(super) struct OwnSteps {
    /// Its outputs are the request's [wanted](Request::wanted) values.
    pub(super) program: Arc<Program>,
    pub(super) callees: Vec<Arc<str>>,
    pub(super) count: usize,
}

impl Request {
    fn new(
        call: &Call,
        mut message: Box<RunRequest>,
        device: Device,
        number_count: usize,
    ) -> Result<Self> {
        message.fetch.sort_unstable();
        message.fetch.dedup();
        message.intermediates.sort_unstable();
        message.intermediates.dedup();
        let steps = std::mem::take(&mut message.steps);
        let mut inputs = BTreeMap::new();
        for (name, tensor) in std::mem::take(&mut message.inputs) {
            let argument = call.argument_from(tensor);
            let argument = argument.map_err(|error| error.context(format!("input {name:?}")))?;
            inputs.insert(name, argument);
        }
        let mut request = Self {
            message,
            device,
            inputs,
            steps: None,
            number_count,
        };
        if request.message.program.is_empty() {
            request.steps = Some(request.read_steps(steps)?);
        }
        Ok(request)
    }

    fn read_steps(&self, steps: Vec<Step>) -> Result<OwnSteps> {
        let count = steps.len();
        let parameters = self.supplied().map(String::from);
        let mut builder = GraphBuilder::new(parameters, &self.message.parameter_types)?;
        builder.add_steps(steps)?;
        let graph = builder.finish(self.wanted().map(|(name, _)| name.clone()));
        Ok(OwnSteps {
            callees: callees_of(&graph),
            program: Arc::new(Program::new(graph)),
            count,
        })
    }

    /// The names of its inputs and arguments.
    pub(super) fn supplied(&self) -> impl Iterator<Item = &str> {
        let names = self.inputs.keys().chain(self.message.arguments.keys());
        names.map(String::as_str)
    }

    pub(super) fn mode(&self) -> Mode {
        match self.message.stop_at() {
            proto::StopAt::Nan => Mode::Checked(StopAt::Nan),
            proto::StopAt::NanOrInfinity => Mode::Checked(StopAt::NanOrInfinity),
            proto::StopAt::Unspecified if self.message.time_steps => Mode::Timed,
            proto::StopAt::Unspecified if self.message.profile => Mode::Profiled,
            proto::StopAt::Unspecified => Mode::Fast,
        }
    }

    /// Whether it needs a stored program's graph as it was before the passes.
    pub(super) fn runs_as_written(&self) -> bool {
        matches!(self.mode(), Mode::Timed | Mode::Checked(_))
            || !self.message.intermediates.is_empty()
    }

    pub(super) fn form(&self) -> Form {
        Form::new(self.message.as_values)
    }

    /// The values in `fetch`, and then those in `keep`.
    pub(super) fn wanted(&self) -> impl Iterator<Item = (&String, Delivery)> {
        let fetched = self.message.fetch.iter();
        let fetched = fetched.map(|name| (name, Delivery::Fetch(self.form())));
        let kept = self.message.keep.iter().map(|(value, name)| {
            let payer = if is_shared(name) {
                Payer::Server
            } else {
                Payer::Caller
            };
            (value, Delivery::Keep(payer))
        });
        fetched.chain(kept)
    }

    /// What the storage of its inputs takes. Only strings have any.
    pub(super) fn string_bytes(&self) -> u64 {
        self.inputs.values().map(Argument::nameless_bytes).sum()
    }

    /// Roughly the memory that it holds, with a plan for its own steps.
    pub(super) fn size_bytes(&self) -> usize {
        let of_steps = self
            .steps
            .as_ref()
            .map_or(0, |steps| steps.program.operand_count());
        let operands = of_steps + self.inputs.len() + self.message.keep.len();
        let numbers = self.number_count * size_of::<f64>() / BYTES_PER_OPERAND;
        (operands + numbers) * BYTES_PER_OPERAND
    }
}

fn count_numbers(message: &RunRequest) -> usize {
    let of_steps = message.steps.iter().map(|step| match &step.op {
        Some(Op::Create(create)) => {
            let strings = string_words(&create.string_values) + string_words(&create.bytes_values);
            create.values.len() + create.int_values.len() + strings
        }
        _ => 0,
    });
    let of_inputs = message.inputs.values();
    let of_inputs = of_inputs.map(|input| input.values.len() + input.int_values.len());
    of_steps.chain(of_inputs).sum()
}

/// How many numbers would take as much memory as these strings.
fn string_words(strings: &[impl AsRef<[u8]>]) -> usize {
    let words = |string: &[u8]| 1 + string.len() / size_of::<f64>();
    strings.iter().map(|string| words(string.as_ref())).sum()
}

impl Call {
    /// Strings go into storage at once, since a plan must not depend on their lengths.
    fn argument_from(&self, tensor: TensorData) -> Result<Argument> {
        let (shape, all) = match wire::read_tensor(tensor)? {
            GivenTensor::Numbers(literal) => return Ok(Argument::Literal(literal)),
            GivenTensor::Strings(shape, all) => (shape, all),
        };
        let len = strings::len_for(&all)?;
        let reservation = self.scope.budget().reserve_pooled(len as u64)?;
        let mut buffer = self.engine.pool.allocate(len)?;
        strings::write_all(&all, buffer.bytes_mut());
        Ok(Argument::Tensor(Tensor {
            storage: Arc::new(Storage::unnamed(Device::Cpu, buffer, reservation)),
            dtype: DType::String,
            layout: Layout::contiguous(shape),
        }))
    }

    /// Checks what it can at once, and reads the rest when it is awaited.
    pub(super) fn read_request(
        &self,
        message: Box<RunRequest>,
    ) -> Result<impl Future<Output = Result<Box<Request>>>> {
        let device = self.device(&message.device)?;
        self.check_form(&message)?;
        let numbers = count_numbers(&message);
        let items = wire::count_items(&message.steps);
        let graph_bytes =
            Some(items * wire::BYTES_PER_ITEM).filter(|&bytes| bytes > MAX_UNRESERVED_BYTES);
        let reserve = |bytes| self.scope.budget().reserve(bytes as u64);
        let memory = graph_bytes.map(reserve).transpose()?;
        let of_input = |input: &TensorData| {
            string_words(&input.string_values) + string_words(&input.bytes_values)
        };
        let words = numbers + message.inputs.values().map(of_input).sum::<usize>();
        let read = move |call: &Call, _: &_| {
            let _memory = memory;
            Request::new(call, message, device, numbers).map(Box::new)
        };
        let cost = items as f64 * wire::COST_PER_ITEM + words as f64 * COST_PER_NUMBER;
        Ok(self.compute_with_call(preparation_cost(cost), read))
    }

    fn check_form(&self, message: &RunRequest) -> Result<()> {
        self.limits().check_steps(message.steps.len())?;
        self.scope.check_bindable(message.keep.values())?;
        if !message.dry_run {
            self.scope.check_releasable(&message.release)?;
        }
        self.scope
            .check_room(message.keep.values(), &message.release)?;
        ensure!(
            message.program.is_empty() || message.steps.is_empty(),
            InvalidRequest,
            "give `steps` or `program`, not both"
        );
        ensure!(
            message.program.is_empty() || message.parameter_types.is_empty(),
            InvalidRequest,
            "`parameter_types` is for `steps`; a stored program has its own"
        );
        self.limits().check_steps(message.intermediates.len())?;
        ensure!(
            !message.program.is_empty() || message.intermediates.is_empty(),
            InvalidRequest,
            "`intermediates` is for a stored program; `fetch` can name any value of `steps`"
        );
        ensure!(
            proto::StopAt::try_from(message.stop_at).is_ok(),
            InvalidRequest,
            "`stop_at` has the unknown value {}",
            message.stop_at
        );
        let modes = [message.stop_at != 0, message.time_steps, message.profile];
        ensure!(
            modes.iter().filter(|&&is_set| is_set).count() <= 1,
            InvalidRequest,
            "give at most one of `stop_at`, `time_steps` and `profile`"
        );
        if let Some(name) = message
            .arguments
            .keys()
            .find(|name| message.inputs.contains_key(*name))
        {
            bail!(
                InvalidProgram,
                "{name:?} is in both `inputs` and `arguments`"
            );
        }
        Ok(())
    }
}
