//! The server, for a program that would rather embed it than run `tenside serve`.
//!
//! ```
//! use tenside::server::{Config, Server};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), tenside::server::Error> {
//! let server = Server::bind(Config::from_flags(["--listen=127.0.0.1:0"])?).await?;
//! println!("listening on {}", server.addresses()[0]);
//! # let shutdown = async {};
//! server.serve(shutdown).await
//! # }
//! ```

mod access;
mod config;
mod connection;
mod frames;
pub(crate) mod grpc;
mod health;
mod listener;
mod monitor;
mod peer;
mod record;
mod route;
mod service;
mod socket;
mod stack;
mod status;
mod traces;
mod windows;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use self::access::Access;
#[cfg(fuzzing)]
pub(crate) use self::access::Tokens;
pub use self::config::Config;
pub(crate) use self::config::Flags;
use self::connection::Connections;
#[cfg(fuzzing)]
pub(crate) use self::frames::FrameFilter;
use self::health::Health;
use self::listener::Listener;
use self::monitor::Monitor;
use self::stack::Stack;
use self::traces::Traces;
use crate::engine::Engine;
use crate::transport::keep_freed_frames;

/// How often a replica that is leaving its pool looks whether its sessions have gone.
const LOOK_AT_SESSIONS: Duration = Duration::from_millis(50);
/// How long calls that were failed at the end of the grace have to say so.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Why a server could not start, or could not go on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

/// A server that has its addresses and its preloaded names, and takes calls once it serves.
pub struct Server {
    stack: Arc<Stack>,
    health: Health,
    listeners: Vec<Listener>,
    monitor: Option<Monitor>,
    grace: Duration,
    is_in_pool: bool,
}

impl Server {
    /// Opens the volumes and the monitoring port, carries out the preload files, and then binds every
    /// other address.
    pub async fn bind(Config(flags): Config) -> Result<Self, Error> {
        keep_freed_frames();
        let (access, settings) = (Access::open(&flags.access)?, flags.settings()?);
        for address in &flags.listen {
            flags.access.check_exposure(address).await?;
        }
        let traces = Traces::new(flags.otlp_endpoint.as_deref(), &settings.replica)?;
        let engine = Engine::new(settings).map_err(Error::new)?;
        let health = Health::new();
        let stack = Stack::new(engine.clone(), access, traces, &health)?;
        let cannot_listen =
            |address: &str, cause| Error(format!("cannot listen on {address}: {cause}"));

        let mut monitor = None;
        if let Some(address) = &flags.monitor_listen {
            let started = Monitor::start(address, engine.clone(), health.clone()).await;
            monitor = Some(started.map_err(|cause| cannot_listen(address, cause))?);
        }
        for path in &flags.preload {
            let loaded = engine.preload(path).await;
            loaded.map_err(|error| Error(format!("--preload {path:?}: {error}")))?;
        }
        let mut listeners = Vec::new();
        for address in &flags.listen {
            listeners.push(
                Listener::bind(address)
                    .await
                    .map_err(|cause| cannot_listen(address, cause))?,
            );
        }
        health.set_ready(true);
        Ok(Self {
            stack: Arc::new(stack),
            health,
            listeners,
            monitor,
            grace: flags.shutdown_grace,
            is_in_pool: flags.pool,
        })
    }

    /// Where it listens, in the order of the flags and with any port 0 filled in.
    pub fn addresses(&self) -> Vec<String> {
        self.listeners.iter().map(Listener::address).collect()
    }

    /// Where its probes and metrics are, if it has been given `--monitor-listen`.
    pub fn monitor_address(&self) -> Option<SocketAddr> {
        self.monitor.as_ref().map(|monitor| monitor.address)
    }

    /// Serves until `shutdown` is ready. It then refuses new calls, or in a pool new sessions, and
    /// returns when the others have finished or the grace has run out.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let (engine, connections) = (&self.stack.engine, Connections::new(self.stack.clone()));
        let _cut_at_the_end = connections.cut.clone().drop_guard();
        self.listeners
            .into_iter()
            .for_each(|listener| connections.take_from(listener));
        let mut shutdown = std::pin::pin!(shutdown);
        if engine
            .device_lost()
            .run_until_cancelled(&mut shutdown)
            .await
            .is_none()
        {
            self.health.set_ready(false);
            shutdown.await;
        }

        tracing::info!(grace = ?self.grace, "draining");
        engine.leave();
        self.health.set_ready(false);
        let draining = async {
            while self.is_in_pool && engine.session_count() > 0 {
                tokio::time::sleep(LOOK_AT_SESSIONS).await;
            }
            engine.drain();
            self.health.dismiss_watchers();
            connections.close().await;
        };
        if timeout(self.grace, draining).await.is_err() {
            tracing::warn!("the grace has run out; failing the calls that are left");
        }
        engine.stop();
        drop(timeout(LAST_WORDS, connections.close()).await);
        if let Some(traces) = &self.stack.traces {
            traces.finish().await;
        }
        if let Some(monitor) = &self.monitor {
            self.health.dismiss_watchers();
            drop(timeout(LAST_WORDS, monitor.close()).await);
        }
        Ok(())
    }
}
