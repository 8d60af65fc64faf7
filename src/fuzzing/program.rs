//! Takes a request from its bytes to its results, on one thread and with no session.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::{Result, error};
use tenside_core::memory::{Budget, Pool};
use tenside_core::tensor::{DType, Device};
use tenside_cpu::{Cpu, InstructionSet};
use tenside_graph::ops::{Elements, Literal};
use tenside_graph::{
    Allowance, Argument, Delivery, Evaluation, Graph, Mode, Payer, Program, check_known_nodes,
    passes,
};

use super::expect_no_bug;
use crate::devices::Devices;
use crate::proto::{RunRequest, TensorData};
use crate::server::grpc::decode_within;
use crate::wire::{GivenTensor, GraphBuilder, read_tensor};

/// Small, so that some requests are too heavy.
const DECODING_ROOM: usize = 16 << 10;
const MEMORY_BYTES: u64 = 4 << 20;
/// A plan of up to this many nanoseconds gets no deadline, so one that is far dearer than its
/// estimate shows as a hang.
const SMALL_COST: f64 = 1e5;
/// What any other plan gets, so a kernel that never looks at its deadline shows as a hang too.
const RUN_TIME: Duration = Duration::from_millis(2);

pub(super) static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let pool = Pool::new(Budget::server(MEMORY_BYTES));
    Devices::new(Cpu::new(InstructionSet::Avx512, 1, pool), None)
});

/// Decodes a `RunRequest`, then checks, optimises, plans and runs its steps on its inputs.
pub fn run(bytes: &[u8]) {
    let request = decode_within(Bytes::copy_from_slice(bytes), DECODING_ROOM, Ok);
    expect_no_bug(request.and_then(|(request, _)| execute(request)));
    assert_eq!(DEVICES.cpu.budget().used(), 0, "memory is still reserved");
}

fn execute(request: RunRequest) -> Result<()> {
    let budget = DEVICES.cpu.budget();
    let allowance = || Allowance::new(budget.clone(), 0);
    let mut builder = GraphBuilder::new(request.inputs.keys().cloned(), &request.parameter_types)?;
    builder.add_steps(request.steps)?;
    let graph = builder.finish(request.fetch.into_iter().chain(request.keep.into_keys()));
    let mut graph = passes::inline_calls(&graph, &mut |name| {
        Err(error!(NameNotFound, "{name:?} is not bound"))
    })?;
    check_known_nodes(&graph, allowance())?;
    // A timed run has no passes, so the flag chooses whether this one has.
    if !request.time_steps {
        passes::optimise(&mut graph, &*DEVICES, budget);
    }
    let literals = request.inputs.into_values().map(literal);
    let mut arguments: Vec<_> = literals
        .map(|x| x.map(Argument::Literal))
        .collect::<Result<_>>()?;
    arguments.resize(graph.inputs.len(), Argument::Unbound);
    evaluate(graph, arguments)
}

/// Plans and runs each stage of a graph, for all of its outputs.
pub(super) fn evaluate(graph: Graph, arguments: Vec<Argument>) -> Result<()> {
    let budget = DEVICES.cpu.budget();
    let allowance = || Allowance::new(budget.clone(), 0);
    let output_count = graph.outputs.len();
    let mut evaluation = Evaluation::new(
        Program::new(graph).into(),
        arguments,
        Device::Cpu,
        Mode::Fast,
    );
    for index in 0..output_count {
        evaluation.want_output(String::new(), index, Delivery::Keep(Payer::Caller));
    }
    loop {
        let planned;
        (evaluation, planned) = evaluation.begin_stage().plan(&*DEVICES, allowance())?;
        let fetch = planned.views_to_fetch();
        let deadline = (planned.plan.cost() > SMALL_COST).then(|| Instant::now() + RUN_TIME);
        let results = planned
            .plan
            .reserve(budget)?
            .execute(&fetch, &Cancel::at(deadline))?;
        if evaluation.is_at_last_stage() {
            return Ok(());
        }
        evaluation.end_stage(&planned.outputs, &results);
    }
}

pub(super) fn literal(tensor: TensorData) -> Result<Literal> {
    match read_tensor(tensor)? {
        GivenTensor::Numbers(literal) => Ok(literal),
        GivenTensor::Strings(shape, all) => {
            Literal::new(DType::String, shape, Elements::from_strings(&all)?)
        }
    }
}
