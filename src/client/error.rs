//! The error of a failed call.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::proto::REASON_TRAILER;

/// A call that failed, on the server or in transport.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message())]
pub struct Error(Box<Status>);

impl Error {
    /// The canonical gRPC code.
    pub fn code(&self) -> Code {
        self.0.code()
    }

    /// The server's stable reason, such as `NAME_NOT_FOUND`. A transport failure has none.
    pub fn reason(&self) -> Option<&str> {
        self.0.metadata().get(REASON_TRAILER)?.to_str().ok()
    }

    /// The figures that go with the reason, such as the `wanted_bytes` of `MEMORY_LIMIT`.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        let info = self.0.get_details_error_info();
        info.into_iter().flat_map(|info| info.metadata).collect()
    }

    /// How long an overloaded or draining server asks its callers to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.get_details_retry_info()?.retry_delay
    }

    pub(super) fn from_status(status: Status) -> Self {
        Self(Box::new(status))
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::from_status(Status::invalid_argument(message.to_string()))
    }

    pub(super) fn unreachable(address: &str, cause: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(cause), |cause| cause.source());
        let root = causes.last().unwrap_or(cause);
        Self::from_status(Status::unavailable(format!(
            "cannot reach a server at {address}: {root}"
        )))
    }
}
