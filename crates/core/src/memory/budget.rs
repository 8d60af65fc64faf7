//! Limits on memory, and the reservations held against them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::eviction::Candidates;
use super::footprint::{Footprint, Tier};
use crate::error::{Error, Result, error};

/// A limit in bytes. What a child reserves also counts against its parent.
pub struct Budget {
    owner: &'static str,
    /// For errors, as in " on cuda:0"; empty for the host.
    device_suffix: String,
    limit: AtomicU64,
    /// The fraction of the server's limit on each device that [`Self::set_share`] allows.
    share: Mutex<f64>,
    used: AtomicU64,
    /// The part of `used` that stays after the calls in flight end.
    lasting: AtomicU64,
    enclosing: Enclosing,
    /// The same owner's limit on each GPU, and its budgets on those that it has used.
    gpu_limit: u64,
    on_gpus: Mutex<Vec<Arc<Budget>>>,
}

/// What else a budget's bytes count against.
enum Enclosing {
    Parent(Arc<Budget>),
    Host {
        footprint: Arc<Footprint>,
        tier: Tier,
        evictables: Arc<Candidates<Budget>>,
    },
    Gpu(Candidates<Budget>),
}

/// Why a reservation does not fit.
struct Shortage<'a> {
    /// The budget that is full, or `None` for the host's footprint.
    budget: Option<&'a Budget>,
    used: u64,
    limit: u64,
    /// What calls in flight hold, and will give back as they end.
    temporary: u64,
}

impl Shortage<'_> {
    fn missing(&self, wanted: u64) -> u64 {
        self.used.saturating_add(wanted) - self.limit
    }

    fn into_error(self, wanted: u64) -> Error {
        let Self { used, limit, .. } = self;
        let error = match self.budget {
            Some(Budget {
                owner,
                device_suffix,
                ..
            }) => error!(
                MemoryLimit,
                "{wanted} bytes wanted{device_suffix}, but the {owner} uses {used} of the {limit} allowed"
            ),
            None => error!(
                MemoryLimit,
                "{wanted} bytes wanted, but the server uses {used} of the {limit} allowed, counting messages in flight and the heap's overhead"
            ),
        };
        let retry_margin = self.temporary.checked_sub(self.missing(wanted));
        Error {
            retry_margin,
            ..error
        }
        .with_figure("wanted_bytes", wanted)
        .with_figure("used_bytes", used)
        .with_figure("allowed_bytes", limit)
    }
}

impl Budget {
    /// The server's budget for the tensors, names and programs in the host's memory.
    pub fn server(limit: u64) -> Arc<Self> {
        let enclosing = Enclosing::Host {
            footprint: Footprint::new(limit),
            tier: Tier::Tensors,
            evictables: Arc::default(),
        };
        Self::new("server", String::new(), [limit, 0], enclosing)
    }

    /// The server's budget on one GPU.
    pub fn device(name: impl Display, limit: u64) -> Arc<Self> {
        let enclosing = Enclosing::Gpu(Candidates::default());
        Self::new("server", format!(" on {name}"), [limit, 0], enclosing)
    }

    /// A budget within this one, which errors call `owner`. `limits` has its limit on the host, and
    /// then its limit on each GPU.
    pub fn child(self: &Arc<Self>, owner: &'static str, limits: [u64; 2]) -> Arc<Self> {
        let enclosing = Enclosing::Parent(self.clone());
        Self::new(owner, self.device_suffix.clone(), limits, enclosing)
    }

    /// A budget with a limit of its own, whose bytes count against the same footprint as this one's.
    pub(super) fn sibling(&self, limit: u64, tier: Tier) -> Arc<Self> {
        let Enclosing::Host {
            footprint,
            evictables,
            ..
        } = &self.enclosing
        else {
            unreachable!("only the server's budget on the host has siblings")
        };
        let enclosing = Enclosing::Host {
            footprint: footprint.clone(),
            tier,
            evictables: evictables.clone(),
        };
        Self::new("server", String::new(), [limit, 0], enclosing)
    }

    fn new(
        owner: &'static str,
        device_suffix: String,
        [limit, gpu_limit]: [u64; 2],
        enclosing: Enclosing,
    ) -> Arc<Self> {
        Arc::new(Self {
            owner,
            device_suffix,
            limit: AtomicU64::new(limit),
            share: Mutex::new(1.0),
            used: AtomicU64::new(0),
            lasting: AtomicU64::new(0),
            enclosing,
            gpu_limit,
            on_gpus: Mutex::default(),
        })
    }

    fn parent(&self) -> Option<&Arc<Self>> {
        match &self.enclosing {
            Enclosing::Parent(parent) => Some(parent),
            _ => None,
        }
    }

    /// This budget, its parent, and so on.
    fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.parent().map(Arc::as_ref))
    }

    /// `None` on a GPU.
    pub(super) fn footprint(&self) -> Option<&Arc<Footprint>> {
        match &self.enclosing {
            Enclosing::Parent(parent) => parent.footprint(),
            Enclosing::Host { footprint, .. } => Some(footprint),
            Enclosing::Gpu(_) => None,
        }
    }

    pub(super) fn evictables(&self) -> &Candidates<Budget> {
        match &self.enclosing {
            Enclosing::Parent(parent) => parent.evictables(),
            Enclosing::Host { evictables, .. } => evictables,
            Enclosing::Gpu(evictables) => evictables,
        }
    }

    /// The same owner's budget on a device, given the server's budget there.
    pub fn on_device(self: &Arc<Self>, device_budget: &Arc<Self>) -> Arc<Self> {
        let is_on_device = |budget: &Arc<Self>| {
            let mut ancestors = budget.ancestors();
            ancestors.any(|ancestor| std::ptr::eq(ancestor, &**device_budget))
        };
        let Some(parent) = self.parent() else {
            return device_budget.clone();
        };
        if is_on_device(self) {
            return self.clone();
        }
        let mut known = self.on_gpus.lock();
        if let Some(budget) = known.iter().find(|budget| is_on_device(budget)) {
            return budget.clone();
        }
        let limit = self.gpu_limit.min(device_budget.limit());
        let parent = parent.on_device(device_budget);
        let budget = parent.child(self.owner, [limit, 0]);
        let share = *self.share.lock();
        if share < 1.0 {
            budget.set_share(share);
        }
        known.push(budget.clone());
        budget
    }

    /// Limits a child to a fraction of its parent's limit on each device, in place of its own limits.
    /// From 1 up only the parent's limit applies. What is reserved already stays so.
    pub fn set_share(&self, fraction: f64) {
        let on_gpus = self.on_gpus.lock();
        *self.share.lock() = fraction;
        let limit = match self.parent() {
            Some(parent) if fraction < 1.0 => (parent.limit() as f64 * fraction).round() as u64,
            Some(_) => u64::MAX,
            None => self.limit(),
        };
        self.limit.store(limit, Relaxed);
        on_gpus.iter().for_each(|budget| budget.set_share(fraction));
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// What the host's memory holds besides reservations, measured now.
    pub fn overhead(&self) -> u64 {
        let footprint = self.footprint();
        footprint.map_or(0, |footprint| footprint.measured_overhead())
    }

    /// Checks that the host has room for `bytes` of new tensors, and reserves nothing. This is for
    /// long-lived heap memory that has no reservation, and is measured as overhead instead.
    pub fn check_overhead_room(&self, bytes: u64) -> Result<()> {
        let unlimited = self.sibling(u64::MAX, Tier::Tensors);
        unlimited.reserve(bytes).map(drop)
    }

    /// Reserves `bytes`. Evicts cached plans, stalled streams and interrupted uploads if that makes
    /// the bytes fit.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation> {
        let reservation = self.reserve_pooled(bytes)?;
        if let Some(footprint) = self.footprint() {
            footprint.shrink_pool();
        }
        Ok(reservation)
    }

    /// As [`Self::reserve`], but evicts nothing. This is for caches.
    pub fn reserve_if_free(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        let reservation = self.reserve_pooled_if_free(bytes)?;
        if let Some(footprint) = self.footprint() {
            footprint.shrink_pool();
        }
        Some(reservation)
    }

    /// As [`Self::reserve_pooled`], but evicts nothing.
    pub fn reserve_pooled_if_free(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        self.take(bytes).ok()?;
        Some(Reservation {
            budget: self.clone(),
            bytes,
            is_lasting: false,
        })
    }

    /// As [`Self::reserve`], for bytes that will come from the pool. Its idle buffers stay for now,
    /// since they may be the ones that are wanted.
    pub fn reserve_pooled(self: &Arc<Self>, bytes: u64) -> Result<Reservation> {
        if let Err(shortage) = self.take(bytes) {
            let would_help = |holder: &Self| match shortage.budget {
                Some(full) => holder.ancestors().any(|budget| std::ptr::eq(budget, full)),
                None => true,
            };
            if !self.evictables().evict(shortage.missing(bytes), would_help) {
                return Err(shortage.into_error(bytes));
            }
            // Some of what was evicted is freed only as its call ends, which a retry will see.
            self.take(bytes).map_err(|shortage| Error {
                retry_margin: Some(u64::MAX),
                ..shortage.into_error(bytes)
            })?;
        }
        Ok(Reservation {
            budget: self.clone(),
            bytes,
            is_lasting: false,
        })
    }

    /// Decides again whether waiting would cure a refusal, now that the refused work has freed what it
    /// held. This is for work that reserves as it goes, and so cannot say how much that was.
    pub fn recount_refusal(&self, mut error: Error) -> Error {
        let figures = ["wanted_bytes", "used_bytes", "allowed_bytes"];
        let [Some(wanted), Some(used), Some(limit)] = figures.map(|key| error.figures.get(key))
        else {
            return error;
        };
        // A session's limit may equal the server's, whose budget then fills first.
        let full = self.ancestors().filter(|budget| budget.limit() == *limit);
        let full = full.last();
        let (reserved, lasting) = match (full, self.footprint()) {
            (Some(budget), _) => (&budget.used, &budget.lasting),
            (None, Some(footprint)) => (&footprint.reserved, &footprint.lasting),
            (None, None) => return error,
        };
        let of_others = reserved.load(Relaxed).saturating_sub(lasting.load(Relaxed));
        let missing = used.saturating_add(*wanted).saturating_sub(*limit);
        error.retry_margin = error.retry_margin.and(of_others.checked_sub(missing));
        error
    }

    fn take(&self, bytes: u64) -> Result<(), Shortage<'_>> {
        if bytes == 0 {
            return Ok(());
        }
        let limit = self.limit();
        let within = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= limit);
        if let Err(used) = self.used.fetch_update(Relaxed, Relaxed, within) {
            return Err(Shortage {
                budget: Some(self),
                used,
                limit,
                temporary: used.saturating_sub(self.lasting.load(Relaxed)),
            });
        }
        let taken = match &self.enclosing {
            Enclosing::Parent(parent) => parent.take(bytes),
            Enclosing::Host {
                footprint, tier, ..
            } => footprint.take(bytes, *tier).map_err(|used| Shortage {
                budget: None,
                used,
                limit: footprint.limit,
                temporary: (footprint.reserved.load(Relaxed))
                    .saturating_sub(footprint.lasting.load(Relaxed)),
            }),
            Enclosing::Gpu(_) => Ok(()),
        };
        if taken.is_err() {
            self.used.fetch_sub(bytes, Relaxed);
        }
        taken
    }

    /// The counts of used bytes, from this budget's up to the footprint's.
    fn used_counts(&self) -> impl Iterator<Item = &AtomicU64> {
        let footprint = self.footprint().map(|footprint| &footprint.reserved);
        self.ancestors().map(|budget| &budget.used).chain(footprint)
    }

    /// The counts of lasting bytes, from this budget's up to the footprint's.
    fn lasting_counts(&self) -> impl Iterator<Item = &AtomicU64> {
        let footprint = self.footprint().map(|footprint| &footprint.lasting);
        self.ancestors()
            .map(|budget| &budget.lasting)
            .chain(footprint)
    }
}

/// Bytes that count against a budget until this drops.
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
    is_lasting: bool,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Sets whether the bytes outlast their call. A refusal is temporary only if bytes that are not
    /// lasting would cover it.
    pub fn set_lasting(&mut self, is_lasting: bool) {
        if std::mem::replace(&mut self.is_lasting, is_lasting) == is_lasting {
            return;
        }
        for count in self.budget.lasting_counts() {
            match is_lasting {
                true => count.fetch_add(self.bytes, Relaxed),
                false => count.fetch_sub(self.bytes, Relaxed),
            };
        }
    }

    /// Moves some of the bytes into a reservation of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        debug_assert!(bytes <= self.bytes, "more was used than was reserved");
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            budget: self.budget.clone(),
            bytes,
            is_lasting: self.is_lasting,
        }
    }

    /// Resizes the reservation, ignoring the limits. This is for the reply to a call that has
    /// already taken effect.
    pub(super) fn force_to(&mut self, bytes: u64) {
        debug_assert!(!self.is_lasting);
        for count in self.budget.used_counts() {
            count.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        }
        self.bytes = bytes;
    }

    /// From now on the bytes count against the server alone.
    pub fn hand_to_server(&mut self) {
        while let Some(parent) = self.budget.parent().cloned() {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
            if self.is_lasting {
                self.budget.lasting.fetch_sub(self.bytes, Relaxed);
            }
            self.budget = parent;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let lasting = self.budget.lasting_counts().filter(|_| self.is_lasting);
        for count in lasting.chain(self.budget.used_counts()) {
            count.fetch_sub(self.bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_refusal_by_the_server_leaves_the_session_as_it_was() {
        let server = Budget::server(100);
        let session = server.child("session", [100; 2]);
        let _other = server.reserve(60).unwrap();
        let refusal = session.reserve(50).err().unwrap();
        assert_eq!(refusal.figures["used_bytes"], 60);
        assert_eq!((session.used(), server.used()), (0, 60));
    }

    #[test]
    fn bytes_handed_to_the_server_leave_the_session() {
        let server = Budget::server(100);
        let session = server.child("session", [50; 2]);
        let mut whole = session.reserve(40).unwrap();
        let mut part = whole.split_off(30);
        part.hand_to_server();
        assert_eq!((session.used(), server.used()), (10, 40));
        drop((whole, part));
        assert_eq!((session.used(), server.used()), (0, 0));
    }

    #[test]
    fn a_refusal_is_temporary_only_if_calls_in_flight_hold_what_is_missing() {
        let server = Budget::server(100);
        let mut weights = server.reserve(60).unwrap();
        weights.set_lasting(true);
        let _running = server.reserve(30).unwrap();
        let is_temporary = |bytes| server.reserve(bytes).err().unwrap().is_temporary();
        assert_eq!([11, 40, 41].map(is_temporary), [true, true, false]);
        let refusal = server.reserve(20).err().unwrap();
        assert!(refusal.clone().while_holding(20).is_temporary());
        assert!(!refusal.while_holding(21).is_temporary());
    }

    #[test]
    fn a_full_server_leaves_room_for_messages_and_they_leave_room_for_calls() {
        const MIB: u64 = 1 << 20;
        let server = Budget::server(100 * MIB);
        let messages = server.sibling(u64::MAX, Tier::LargeMessages);
        let calls = server.sibling(u64::MAX, Tier::ShortCalls);
        let mut tensors = server.reserve(100 * MIB).unwrap();
        let _in_flight = messages.reserve(22 * MIB).unwrap();
        assert!(messages.reserve(1).is_err());
        assert!(calls.reserve(8 * MIB).is_ok());
        drop(tensors.split_off(10 * MIB));
        assert!(server.reserve(1).is_err());
    }

    #[test]
    fn a_session_has_one_budget_on_a_gpu_within_both_limits() {
        let session = Budget::server(100).child("session", [100, 70]);
        let gpu = Budget::device("cuda:0", 50);
        let on_gpu = session.on_device(&gpu);
        assert!(Arc::ptr_eq(&on_gpu, &session.on_device(&gpu)));
        assert_eq!(on_gpu.limit(), 50);
        let _held = on_gpu.reserve(40).unwrap();
        assert_eq!([session.used(), gpu.used()], [0, 40]);
    }

    #[test]
    fn a_share_bounds_its_sessions_together_on_each_device_and_can_change() {
        let server = Budget::server(100);
        let gpu = Budget::device("cuda:0", 40);
        let identity = server.child("identity", [u64::MAX; 2]);
        identity.set_share(0.5);
        let sessions = [(); 2].map(|()| identity.child("session", [100; 2]));
        for (device, half) in [(&server, 50), (&gpu, 20)] {
            let [first, second] = sessions.each_ref().map(|each| each.on_device(device));
            let _held = first.reserve(half).unwrap();
            let refusal = second.reserve(1).err().unwrap();
            assert!(refusal.message.contains("the identity uses"), "{refusal}");
            identity.set_share(1.0);
            assert!(second.reserve(half).is_ok());
            identity.set_share(0.5);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_counts_always_equal_what_is_held(
            actions in proptest::collection::vec((0..7u8, 0..100usize, 0..50u64), 0..60),
        ) {
            let server = Budget::server(100);
            let sessions = [(); 2].map(|()| server.child("session", [60; 2]));
            let mut held: Vec<Reservation> = Vec::new();
            for (action, choice, bytes) in actions {
                if action < 3 || held.is_empty() {
                    let session = &sessions[choice % 2];
                    let fits = session.used() + bytes <= 60 && server.used() + bytes <= 100;
                    let reservation = session.reserve(bytes);
                    prop_assert_eq!(reservation.is_ok(), fits);
                    held.extend(reservation);
                } else {
                    let mut chosen = held.swap_remove(choice % held.len());
                    match action {
                        3 => held.push(chosen.split_off(bytes.min(chosen.bytes()))),
                        4 => chosen.set_lasting(bytes % 2 == 0),
                        5 => chosen.hand_to_server(),
                        _ => continue,
                    }
                    held.push(chosen);
                }
                for budget in sessions.iter().chain([&server]) {
                    let is_server = Arc::ptr_eq(budget, &server);
                    let own = || held.iter().filter(|r| is_server || Arc::ptr_eq(&r.budget, budget));
                    let lasting = own().filter(|r| r.is_lasting).map(Reservation::bytes);
                    prop_assert_eq!(budget.used(), own().map(Reservation::bytes).sum::<u64>());
                    prop_assert_eq!(budget.lasting.load(Relaxed), lasting.sum::<u64>());
                }
            }
            drop(held);
            let mut counts = server.used_counts().chain(server.lasting_counts());
            prop_assert!(counts.all(|count| count.load(Relaxed) == 0));
        }
    }
}
