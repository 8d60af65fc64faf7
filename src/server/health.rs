//! Whether the server should be sent calls, for gRPC's health service and for probes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use super::service::SERVICE_NAME;
use super::stack::SMALL_REQUEST_BYTES;

/// The whole server, and the one service.
const NAMES: [&str; 2] = ["", SERVICE_NAME];

#[derive(Clone)]
pub(super) struct Health {
    reporter: HealthReporter,
    is_ready: Arc<AtomicBool>,
    /// With the health service alone.
    pub(super) routes: Routes,
}

impl Health {
    pub(super) async fn new() -> Self {
        let (reporter, service) = health_reporter();
        let health = Self {
            reporter,
            is_ready: Arc::default(),
            routes: Routes::new(service.max_decoding_message_size(SMALL_REQUEST_BYTES)),
        };
        health.set_ready(false).await;
        health
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    pub(super) async fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
        let status = if is_ready {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        for name in NAMES {
            self.reporter.set_service_status(name, status).await;
        }
    }

    /// Ends the streams of those who watch, which would keep their connections open.
    pub(super) async fn dismiss_watchers(&mut self) {
        for name in NAMES {
            self.reporter.clear_service_status(name).await;
        }
        self.set_ready(false).await;
    }
}
