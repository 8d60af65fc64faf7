//! Refuses a call if the server or its identity has too many in flight, or is too short of memory.

use std::sync::Arc;

use tenside_core::error::{Error, Result, error};

use super::Incoming;
use super::authentication::Authenticated;
use crate::arena::{Caller, Count, Counted, part_of};
use crate::engine::Engine;
use crate::proto::SESSION_HEADER;
use crate::server::route::{Public, Route};

const MAX_HEALTH_CHECKS: usize = 4096;
/// Each reflection call may hold a few hundred KiB of replies.
const MAX_REFLECTION_CALLS: usize = 128;
/// A call that has been shed takes a moment to end, and a stream may go on. So the calls that took
/// their places may pass a limit, by the limit over this and one more.
const OVERDRAFT_DIVISOR: usize = 8;

/// The public services have limits of their own, so callers without a token cannot use up
/// `--max-calls`.
pub(super) struct Admission {
    engine: Arc<Engine>,
    calls: Count,
    health_checks: Count,
    reflection_calls: Count,
}

fn limit_reached(what: &str) -> Error {
    error!(Overloaded, "the server has reached its limit on {what}")
}

impl Admission {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        Self {
            engine,
            calls: Count::default(),
            health_checks: Count::default(),
            reflection_calls: Count::default(),
        }
    }

    /// Gives the call its permits, which its record holds until the reply ends.
    pub(super) fn admit<'a>(&self, request: Authenticated<'a>) -> Result<Authenticated<'a>> {
        let route = request.call.route;
        let public = |count: &Count, limit, what| {
            let permit = count.take(limit).ok_or_else(|| limit_reached(what));
            permit.map(|permit| [Some(permit), None])
        };
        let permits = match (&request.caller, route) {
            (Some((caller, _)), _) => self.admit_caller(caller, &request.call)?,
            (None, Route::Public(Public::Reflection)) => public(
                &self.reflection_calls,
                MAX_REFLECTION_CALLS,
                "reflection calls",
            )?,
            (None, _) => public(&self.health_checks, MAX_HEALTH_CHECKS, "health checks")?,
        };
        self.engine.transit.admit_call(route.kind())?;
        request.call.record.permits = permits;
        Ok(request)
    }

    /// At a limit, the call takes the place of a queued one whose caller has more work.
    fn admit_caller(&self, caller: &Caller, call: &Incoming<'_>) -> Result<[Option<Counted>; 2]> {
        let limits = self.engine.limits();
        let tenant = self.engine.tenant(caller);
        if caller.identity.is_some() {
            let max_connections = part_of(limits.max_connections, caller.share.connections);
            call.peer.admit(&tenant, max_connections)?;
        }
        let take = |count: &Count, limit: usize, is_own: bool| {
            if let Some(permit) = count.take(limit) {
                return Ok(permit);
            }
            let why = match is_own {
                true => error!(Overloaded, "the identity has its share of {limit} calls"),
                false => limit_reached("calls"),
            };
            let session = call.head.headers.get(SESSION_HEADER);
            let session = session.and_then(|id| id.to_str().ok());
            let overdraft = count.take(limit + limit / OVERDRAFT_DIVISOR + 1);
            let shed = |_: &_| self.engine.shed_for(&tenant, caller, session, is_own, &why);
            overdraft.filter(shed).ok_or(why)
        };
        let max_own = part_of(limits.max_calls, caller.share.calls);
        let own = (max_own < limits.max_calls).then(|| take(&tenant.calls, max_own, true));
        let own = own.transpose()?;
        Ok([Some(take(&self.calls, limits.max_calls, false)?), own])
    }
}
