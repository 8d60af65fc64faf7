//! Refuses a call if too many are in flight, or if the server is too short of memory.

use std::sync::Arc;

use tenside_core::error::{Result, error};
use tokio::sync::Semaphore;

use super::authentication::Authenticated;
use crate::engine::Engine;
use crate::server::route::{Public, Route};

const MAX_HEALTH_CHECKS: usize = 4096;
/// Each reflection call may hold a few hundred KiB of replies.
const MAX_REFLECTION_CALLS: usize = 128;

/// The public services have limits of their own, so callers without a token cannot use up
/// `--max-calls`.
pub(super) struct Admission {
    engine: Arc<Engine>,
    calls: Arc<Semaphore>,
    health_checks: Arc<Semaphore>,
    reflection_calls: Arc<Semaphore>,
}

impl Admission {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        Self {
            calls: Arc::new(Semaphore::new(engine.limits().max_calls)),
            health_checks: Arc::new(Semaphore::new(MAX_HEALTH_CHECKS)),
            reflection_calls: Arc::new(Semaphore::new(MAX_REFLECTION_CALLS)),
            engine,
        }
    }

    /// Gives the call a permit, which its record holds until the reply ends.
    pub(super) fn admit<'a>(&self, request: Authenticated<'a>) -> Result<Authenticated<'a>> {
        let route = request.call.route;
        let (permits, what) = match route {
            Route::Public(Public::Reflection) => (&self.reflection_calls, "reflection calls"),
            Route::Public(Public::HealthCheck | Public::HealthWatch) => {
                (&self.health_checks, "health checks")
            }
            Route::Tensors(_) | Route::KServe(_) | Route::Other => (&self.calls, "calls"),
        };
        let overloaded = |_| error!(Overloaded, "the server has reached its limit on {what}");
        let permit = permits.clone().try_acquire_owned().map_err(overloaded)?;
        self.engine.transit.admit_call(route.kind())?;
        request.call.record.permit = Some(permit);
        Ok(request)
    }
}
