//! Takes a request from its bytes to its results, on one thread and with no session.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tenside_core::backend::{Backend, Cancel};
use tenside_core::error::Result;
use tenside_core::memory::{Budget, Pool};
use tenside_cpu::{Cpu, InstructionSet};

use super::expect_no_bug;
use crate::devices::Devices;
use crate::ops::Literal;
use crate::program::{Checker, Payer, Plan, free_names};
use crate::proto::RunRequest;
use crate::proto::WireDType;
use crate::server::grpc::decode_within;

/// Small, so that some requests are too heavy.
const DECODING_ROOM: usize = 16 << 10;
const MEMORY_BYTES: u64 = 4 << 20;
/// A plan of up to this many nanoseconds gets no deadline, so one that is far dearer than its
/// estimate shows as a hang.
const SMALL_COST: f64 = 1e5;
/// What any other plan gets, so a kernel that never looks at its deadline shows as a hang too.
const RUN_TIME: Duration = Duration::from_millis(2);

static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let pool = Pool::new(Budget::server(MEMORY_BYTES));
    Devices::new(Cpu::new(InstructionSet::Avx512, 1, pool), None)
});

/// Decodes a `RunRequest`, then checks, plans and runs its steps on its inputs.
pub fn run(bytes: &[u8]) {
    let request = decode_within(Bytes::copy_from_slice(bytes), DECODING_ROOM, Ok);
    expect_no_bug(request.and_then(|(request, _)| execute(&request)));
    assert_eq!(DEVICES.cpu.budget().used(), 0, "memory is still reserved");
}

fn execute(request: &RunRequest) -> Result<()> {
    free_names([], &request.steps, [])?;
    let mut checker = Checker::default();
    for (name, input) in &request.inputs {
        let value = Literal::from_wire(&mut checker.graph, input)?;
        checker.values.insert(name, value);
    }
    checker.add_steps(&request.steps)?;
    let wanted = request.fetch.iter().chain(request.keep.keys());
    let results = wanted
        .filter_map(|name| checker.values.get(name.as_str()))
        .map(|value| (value.slot, Payer::Caller));
    let plan = Plan::new(&DEVICES, checker.graph, results)?;
    let deadline = (plan.cost() > SMALL_COST).then(|| Instant::now() + RUN_TIME);
    let reserved = plan.reserve(DEVICES.cpu.budget())?;
    reserved.execute(&[], &Cancel::at(deadline)).map(drop)
}
