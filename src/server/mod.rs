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

mod codec;
mod config;
mod listener;
mod service;
mod stack;
mod status;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use self::config::Config;
pub(crate) use self::config::Flags;
use self::listener::Listener;
use self::stack::Stack;
use crate::engine::Engine;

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
    engine: Arc<Engine>,
    listeners: Vec<Listener>,
    grace: Duration,
}

impl Server {
    /// Opens the volumes, carries out the preload files and then binds every address.
    pub async fn bind(Config(flags): Config) -> Result<Self, Error> {
        let engine = Engine::new(flags.settings()?).map_err(Error::new)?;
        for path in &flags.preload {
            let loaded = engine.preload(path).await;
            loaded.map_err(|error| Error(format!("--preload {path:?}: {error}")))?;
        }
        let mut listeners = Vec::new();
        for address in &flags.listen {
            let listener = Listener::bind(address).await;
            listeners.push(
                listener.map_err(|cause| Error(format!("cannot listen on {address}: {cause}")))?,
            );
        }
        Ok(Self {
            engine,
            listeners,
            grace: flags.shutdown_grace,
        })
    }

    /// Where it listens, in the order of the flags and with any port 0 filled in.
    pub fn addresses(&self) -> Vec<String> {
        self.listeners.iter().map(Listener::address).collect()
    }

    /// Serves until `shutdown` is ready. It then refuses new calls, and returns when the others
    /// have finished or the grace has run out.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let mut stack = Stack::new(self.engine.clone()).await?;
        let closing = CancellationToken::new();
        let serving = self
            .listeners
            .into_iter()
            .map(|listener| stack.serve(listener, closing.clone()));
        let serving = futures_util::future::try_join_all(serving.collect::<Vec<_>>());
        let stopping = async {
            let (lost, mut shutdown) = (self.engine.device_lost(), std::pin::pin!(shutdown));
            if lost.run_until_cancelled(&mut shutdown).await.is_none() {
                stack.report_failure().await;
                shutdown.await;
            }
            tracing::info!(grace = ?self.grace, "draining");
            self.engine.drain();
            stack.report_draining().await;
            closing.cancel();
            tokio::time::sleep(self.grace).await;
            tracing::warn!("the grace has run out; failing the calls that are left");
            self.engine.stop();
            tokio::time::sleep(LAST_WORDS).await;
        };
        let outcome = tokio::select! {
            outcome = serving => outcome.map(drop).map_err(Error::new),
            () = stopping => Ok(()),
        };
        self.engine.stop();
        outcome
    }
}
