//! CreateSession, GetSession and CloseSession.

use std::sync::Arc;
use std::time::Duration;

use tenside_core::backend::Backend;
use tenside_core::error::{Result, ensure, error};

use super::Call;
use super::info::wire_duration;
use super::phase::{Phase, shutting_down};
use crate::arena::{Session, part_of};
use crate::devices::Devices;
use crate::proto;

/// Roughly the heap memory of an empty session.
const SESSION_BYTES: u64 = 4096;

fn describe(devices: &Devices, session: &Session) -> Option<proto::Session> {
    let used = |gpu: Arc<dyn Backend>| {
        (
            gpu.device().to_string(),
            session.budget.on_device(gpu.budget()).used(),
        )
    };
    Some(proto::Session {
        device_memory_used_bytes: devices.open_gpus().into_iter().map(used).collect(),
        id: session.id.clone(),
        ttl: wire_duration(session.ttl),
        device: session.device.to_string(),
        memory_limit_bytes: session.budget.limit(),
        memory_used_bytes: session.budget.used(),
        name_count: session.name_count() as u64,
    })
}

impl Call {
    pub(crate) fn create_session(
        &self,
        request: proto::CreateSessionRequest,
    ) -> Result<proto::CreateSessionResponse> {
        if self.engine.lifecycle.has_reached(Phase::Leaving) {
            return Err(shutting_down());
        }
        let arena = &self.engine.arena;
        let limits = self.limits();
        let asked = request.ttl.unwrap_or_default();
        ensure!(
            asked.seconds >= 0 && asked.nanos >= 0,
            InvalidRequest,
            "`ttl` is negative"
        );
        let asked = Duration::new(asked.seconds as u64, asked.nanos as u32);
        let ttl = if asked.is_zero() {
            limits.default_ttl
        } else {
            asked
        };
        ensure!(
            ttl <= limits.max_ttl,
            LimitExceeded,
            "a lease of {ttl:?} is past the limit of {:?}",
            limits.max_ttl
        );

        let asked = request.memory_limit_bytes;
        let max_bytes = limits.session_memory_bytes;
        ensure!(
            asked <= max_bytes,
            LimitExceeded,
            "a session may have up to {max_bytes} bytes, not {asked}"
        );
        let allowed = if asked == 0 {
            [max_bytes, limits.session_gpu_memory_bytes]
        } else {
            [asked; 2]
        };
        // A session's own memory is measured as overhead. A full server refuses new sessions, so
        // that they cannot use up the memory that is set aside for calls.
        arena.budget.check_overhead_room(SESSION_BYTES)?;
        let tenant = &self.scope.tenant;
        let budget = tenant.budget.child("session", allowed);
        let device = match request.device.as_str() {
            "" => self.engine.default_device,
            named => self.device(named)?,
        };
        // With the whole share, it is the server's limit that refuses.
        let max_own = Some(part_of(
            limits.max_sessions,
            self.scope.caller.share.sessions,
        ))
        .filter(|&max_own| max_own < limits.max_sessions)
        .unwrap_or(usize::MAX);
        let counted = tenant.sessions.take(max_own).ok_or_else(|| {
            error!(
                TooManySessions,
                "the identity has its share of {max_own} sessions"
            )
        })?;
        let session =
            arena
                .sessions
                .open(self.scope.caller.identity.clone(), ttl, device, budget)?;
        session.hold_until_end(counted);
        Ok(proto::CreateSessionResponse {
            session: describe(&self.engine.devices, &session),
        })
    }

    pub(crate) fn get_session(
        &self,
        _: proto::GetSessionRequest,
    ) -> Result<proto::GetSessionResponse> {
        Ok(proto::GetSessionResponse {
            session: describe(&self.engine.devices, self.scope.need_session()?),
        })
    }

    pub(crate) fn close_session(
        &self,
        _: proto::CloseSessionRequest,
    ) -> Result<proto::CloseSessionResponse> {
        self.engine.arena.sessions.close(self.scope.need_session()?);
        Ok(proto::CloseSessionResponse {})
    }
}
