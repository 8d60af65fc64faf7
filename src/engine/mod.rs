//! What each call does: resolve its names, reserve its memory, run, and commit.

mod answer;
mod download;
mod extract;
mod handles;
mod info;
mod load;
mod lookup;
mod metrics;
mod one_step;
mod planning;
mod preload;
mod reply_size;
mod resumable;
mod run;
mod save;
mod scheduler;
mod sessions;
mod upload;
mod volumes;

use std::convert::Infallible;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub(crate) use self::answer::Answer;
pub(crate) use self::download::DownloadPart;
use self::load::ResumableLoads;
pub(crate) use self::metrics::GaugeHold;
use self::metrics::Metrics;
pub(crate) use self::one_step::OneStep;
use self::resumable::Resumables;
use self::scheduler::{Scheduler, waiting_for};
pub(crate) use self::volumes::VolumeSpec;
use self::volumes::Volumes;
use crate::arena::{Arena, Caller, Limits, Scope};
use crate::devices::Devices;
use tenside_core::backend::Backend;
use tenside_core::error::{Error, Result, error};
use tenside_core::memory::{Pool, Transit};
use tenside_core::tensor::Device;
use tenside_cpu::{Cpu, InstructionSet};

pub(crate) struct Settings {
    pub(crate) replica: String,
    pub(crate) is_in_pool: bool,
    pub(crate) limits: Limits,
    pub(crate) threads: usize,
    pub(crate) max_instruction_set: InstructionSet,
    pub(crate) device: Device,
    pub(crate) device_memory_bytes: Option<u64>,
    pub(crate) volumes: Vec<VolumeSpec>,
}

pub(crate) struct Engine {
    arena: Arc<Arena>,
    pool: Arc<Pool>,
    devices: Devices,
    default_device: Device,
    scheduler: Scheduler,
    volumes: Volumes,
    resumables: Arc<Resumables>,
    resumable_loads: ResumableLoads,
    pub(crate) metrics: Metrics,
    pub(crate) transit: Transit,
    /// Once set, no session opens.
    leaving: CancellationToken,
    /// Once set, no call starts.
    draining: CancellationToken,
    /// Once set, running calls fail.
    stopping: CancellationToken,
}

impl Engine {
    pub(crate) fn new(settings: Settings) -> Result<Arc<Self>> {
        let arena = Arena::new(settings.replica, settings.is_in_pool, settings.limits)?;
        let pool = Pool::new(arena.budget.clone());
        let cpu = Cpu::new(settings.max_instruction_set, settings.threads, pool.clone());
        let devices = Devices::new(cpu, settings.device_memory_bytes);
        devices.open(settings.device)?;
        Ok(Arc::new(Self {
            devices,
            default_device: settings.device,
            scheduler: Scheduler::new(settings.threads, arena.limits.max_queue),
            volumes: Volumes::open(settings.volumes)?,
            resumables: Arc::default(),
            resumable_loads: ResumableLoads::default(),
            metrics: Metrics::new(),
            transit: Transit::new(arena.limits.max_transit_bytes, pool.clone()),
            leaving: CancellationToken::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            arena,
            pool,
        }))
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.arena.limits
    }

    /// Starts a call, in the session with this id or in none.
    pub(crate) fn call(self: &Arc<Self>, caller: Caller, session_id: Option<&str>) -> Result<Call> {
        if self.draining.is_cancelled() {
            return Err(draining());
        }
        let scope = Scope::new(self.arena.clone(), caller, session_id)?;
        Ok(Call {
            engine: self.clone(),
            scope,
            stated_revision: None,
        })
    }

    /// Is set once a GPU has failed.
    pub(crate) fn device_lost(&self) -> CancellationToken {
        self.devices.lost.clone()
    }

    pub(crate) fn session_count(&self) -> usize {
        self.arena.sessions.count()
    }

    /// Refuses new sessions, and serves the others.
    pub(crate) fn leave(&self) {
        self.leaving.cancel();
    }

    /// Refuses new calls and lets the others finish.
    pub(crate) fn drain(&self) {
        self.draining.cancel();
    }

    /// Waits until new calls are refused, and gives the error that they get.
    pub(crate) async fn drained(self: Arc<Self>) -> Error {
        self.draining.cancelled().await;
        draining()
    }

    /// Fails the calls that are left, and frees what sessions hold.
    pub(crate) fn stop(&self) {
        self.drain();
        self.stopping.cancel();
        self.arena.sessions.close_all();
    }
}

fn draining() -> Error {
    error!(Draining, "the server is shutting down")
}

/// One call's way into the engine. The files beside this one give it a method for each call.
#[derive(Clone)]
pub(crate) struct Call {
    engine: Arc<Engine>,
    scope: Scope,
    /// The caller's `tenside-min-revision`.
    stated_revision: Option<u64>,
}

impl Call {
    pub(crate) fn with_stated_revision(mut self, revision: Option<u64>) -> Self {
        self.stated_revision = revision;
        self
    }

    fn limits(&self) -> &Limits {
        self.engine.limits()
    }

    /// The device that a request names, else the session's, else the server's.
    fn device(&self, named: &str) -> Result<Device> {
        match (named, &self.scope.session) {
            ("", Some(session)) => Ok(session.device),
            ("", None) => Ok(self.engine.default_device),
            _ => Ok(self.backend(named.parse()?)?.device()),
        }
    }

    fn backend(&self, device: Device) -> Result<Arc<dyn Backend>> {
        let devices = &self.engine.devices;
        devices
            .if_open(device)
            .map_or_else(|| waiting_for(device, || devices.open(device)), Ok)
    }

    fn renew(&self) {
        self.scope
            .session
            .as_ref()
            .inspect(|session| session.renew());
    }

    /// Waits, unless the session ends or the server stops first. Waiting renews no lease.
    async fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let session_ended = async {
            match &self.scope.session {
                Some(session) => session.ended().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.engine.stopping.cancelled() => Err(draining()),
            error = session_ended => Err(error),
            outcome = future => outcome,
        }
    }

    /// Waits until the session ends or the server stops, and gives the error for that.
    async fn interrupted(self) -> Error {
        let Err(why) = self
            .wait(std::future::pending::<Result<Infallible>>())
            .await;
        why
    }

    /// As [`Self::wait`], for running work, which keeps the session alive.
    async fn work<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let _busy = self.scope.session.as_ref().map(|session| session.busy());
        self.wait(future).await
    }

    /// As [`Self::wait`], for a stream's next request, which a draining server will not take.
    pub(crate) async fn next_request<T>(
        &self,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let request = self
            .engine
            .draining
            .run_until_cancelled(self.wait(future))
            .await;
        request
            .unwrap_or_else(|| Err(draining()))
            .inspect(|_| self.renew())
    }
}
