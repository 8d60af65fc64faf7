//! A stored program's plans, one for each set of shapes that it has lately run with.
//!
//! The memory for the first plan is reserved when the program is stored. Further plans are charged
//! to its owner, and are dropped when other work needs the memory.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use tenside_core::kernel::Scalar;
use tenside_core::memory::{Budget, Evictable, HeapUse, HoldsMemory, Reservation};
use tenside_core::tensor::{DType, Device, Layout, Shape};

use crate::kernels::Origin;
use crate::lower::Argument;
use crate::plan::{Delivery, Executable, PlannedValue};
use crate::value::Value;

/// How many plans a program keeps besides its first.
const MAX_PLANS: usize = 64;
/// A program with many stages keeps this many for each.
const MAX_PLANS_PER_STAGE: usize = 4;
/// What an entry takes besides its key and its plan.
const ENTRY_BYTES: usize = 512;

/// Something that can be worked out again. It is charged to a budget, and dropped when other work
/// needs the memory.
pub struct Retained<T>(Evictable<Charged<T>>);

struct Charged<T> {
    value: Arc<T>,
    reservation: Reservation,
    _on_heap: HeapUse,
}

impl<T: Send + Sync + 'static> HoldsMemory for Charged<T> {
    fn held_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

impl<T: Send + Sync + 'static> Retained<T> {
    /// Gives `None` if the budget has no room.
    pub fn new(value: Arc<T>, bytes: usize, budget: &Arc<Budget>) -> Option<Self> {
        let mut reservation = budget.reserve_if_free(bytes as u64)?;
        reservation.set_lasting(true);
        let charged = Charged {
            value,
            _on_heap: HeapUse::new(reservation.bytes()),
            reservation,
        };
        Some(Self(Evictable::new(charged, budget, Duration::ZERO)))
    }

    /// Gives `None` once it has been dropped.
    pub fn get(&self) -> Option<Arc<T>> {
        self.0.touch(|charged| charged.value.clone())
    }
}

/// All that a stage's plan depends on. It depends on no tensor's elements.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct PlanKey {
    pub(crate) stage: usize,
    pub(crate) device: Device,
    pub(crate) is_timed: bool,
    pub(crate) arguments: Vec<ArgumentType>,
    /// The values that outlive the stage.
    pub(crate) outputs: Vec<(Value, Delivery)>,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum ArgumentType {
    Tensor(DType, Layout, Device),
    Offloaded(DType, Layout, Device),
    Literal {
        dtype: DType,
        given_as: DType,
        shape: Shape,
    },
    IntSize(i128, Device),
    /// The bits of an f64.
    FloatSize(u64, Device),
    Unbound,
}

impl ArgumentType {
    pub(crate) fn of(argument: &Argument) -> Self {
        match *argument {
            Argument::Tensor(ref tensor) => {
                Self::Tensor(tensor.dtype, tensor.layout.clone(), tensor.storage.device())
            }
            Argument::Offloaded(ref tensor, owner) => {
                Self::Offloaded(tensor.dtype, tensor.layout.clone(), owner)
            }
            Argument::Literal(ref literal) => Self::Literal {
                dtype: literal.dtype,
                given_as: literal.given_as,
                shape: literal.shape.clone(),
            },
            Argument::Size(Scalar::Int(size), device) => Self::IntSize(size, device),
            Argument::Size(Scalar::Float(size), device) => Self::FloatSize(size.to_bits(), device),
            Argument::Unbound => Self::Unbound,
        }
    }
}

/// It keeps no argument alive.
pub(crate) struct CachedPlan {
    pub(crate) key: PlanKey,
    pub(crate) executable: Arc<Executable>,
    /// The origins of the slots that come after the arguments'.
    pub(crate) own_origins: Vec<Origin>,
    pub(crate) outputs: Arc<[PlannedValue]>,
}

impl CachedPlan {
    /// Constants are left out, since they share the graph's bytes.
    fn size_bytes(&self) -> usize {
        ENTRY_BYTES
            + size_of_val(&*self.key.arguments)
            + size_of_val(&*self.key.outputs)
            + self.executable.size_bytes()
            + size_of_val(&*self.own_origins)
            + size_of_val(&*self.outputs)
    }
}

pub(crate) struct PlanCache {
    /// Is paid for with the program, so that a program with steady shapes never takes more.
    first: OnceLock<Arc<CachedPlan>>,
    pub(crate) prepaid_bytes: usize,
    /// By the hashes of their keys, so that a plan that is dropped takes its key with it.
    others: OnceLock<Mutex<Cache<u64, Retained<CachedPlan>>>>,
    max_others: usize,
    hasher: foldhash::quality::RandomState,
    /// Pays for the others.
    owner: Arc<Budget>,
}

impl PlanCache {
    pub(crate) fn new(owner: Arc<Budget>, prepaid_bytes: usize, stage_count: usize) -> Self {
        Self {
            first: OnceLock::new(),
            prepaid_bytes,
            others: OnceLock::new(),
            max_others: MAX_PLANS.max(MAX_PLANS_PER_STAGE * stage_count),
            hasher: Default::default(),
            owner,
        }
    }

    pub(crate) fn get(&self, key: &PlanKey) -> Option<Arc<CachedPlan>> {
        if let Some(first) = self.first.get().filter(|first| first.key == *key) {
            return Some(first.clone());
        }
        let others = self.others.get()?;
        let hash = self.hasher.hash_one(key);
        let found = others.lock().get(&hash)?.get()?;
        (found.key == *key).then_some(found)
    }

    /// Keeps the plan if there is room.
    pub(crate) fn insert(&self, plan: CachedPlan) {
        let bytes = plan.size_bytes();
        let plan = Arc::new(plan);
        if bytes <= self.prepaid_bytes && self.first.get_or_init(|| plan.clone()).key == plan.key {
            return;
        }
        let hash = self.hasher.hash_one(&plan.key);
        if let Some(retained) = Retained::new(plan, bytes, &self.owner) {
            let others = self
                .others
                .get_or_init(|| Mutex::new(Cache::new(self.max_others)));
            others.lock().insert(hash, retained);
        }
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::backend::Backend;
    use tenside_core::kernel::UnaryFn;

    use super::*;
    use crate::testing::{TestCpu, sample};
    use crate::{Graph, Program};

    fn stored(owner: &Arc<Budget>) -> Arc<Program> {
        let mut graph = Graph::default();
        let x = graph.parameter("x");
        let grown = graph.unary(UnaryFn::Exp, x);
        Arc::new(Program::with_plan_cache(
            graph.returning(&[grown]),
            owner.clone(),
        ))
    }

    fn executable(cpu: &TestCpu, program: &Arc<Program>, len: usize) -> Arc<Executable> {
        cpu.plan(program, &[sample(&[len])])
            .unwrap()
            .plan
            .executable
    }

    #[test]
    fn shapes_in_turn_are_each_planned_once() {
        let cpu = TestCpu::new();
        let program = stored(cpu.budget());
        let plan_all = || {
            (1..=16)
                .map(|len| executable(&cpu, &program, len))
                .collect::<Vec<_>>()
        };
        let first = plan_all();
        assert!(!Arc::ptr_eq(&first[0], &first[1]));
        assert!(
            first
                .iter()
                .zip(plan_all())
                .all(|(a, b)| Arc::ptr_eq(a, &b))
        );
    }

    #[test]
    fn the_first_plan_is_prepaid_and_the_others_are_charged_up_to_a_bound() {
        let cpu = TestCpu::new();
        let owner = cpu.budget();
        let program = stored(owner);
        executable(&cpu, &program, 1);
        assert_eq!(owner.used(), 0);
        executable(&cpu, &program, 2);
        let one_plan = owner.used();
        assert!(one_plan > 0);
        for len in 3..1000 {
            executable(&cpu, &program, len);
        }
        assert!(owner.used() <= MAX_PLANS as u64 * one_plan);
        drop(program);
        assert_eq!(owner.used(), 0);
    }

    #[test]
    fn cached_plans_give_way_to_other_work_and_a_full_owner_still_plans() {
        let cpu = TestCpu::new();
        let owner = cpu.budget().child("session", [1 << 20, 0]);
        let program = stored(&owner);
        for len in 1..10 {
            executable(&cpu, &program, len);
        }
        assert!(owner.used() > 0);
        let _everything = owner.reserve(1 << 20).unwrap();
        let [once, again] = [(); 2].map(|()| executable(&cpu, &program, 5));
        assert!(!Arc::ptr_eq(&once, &again));
    }
}
