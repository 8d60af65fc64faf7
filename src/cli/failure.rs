//! The errors with which a command can fail.

use std::io;

use super::hints;
use crate::{client, server};

pub(super) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}{reason}", reason = .0.reason().map(|reason| format!(" ({reason})")).unwrap_or_default())]
    Call(#[from] client::Error),
    #[error("{0}")]
    Local(#[from] tenside_core::error::Error),
    #[error("{0}")]
    Server(#[from] server::Error),
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl Failure {
    /// Whether the output's reader has gone, as when the output goes to `head`.
    pub(super) fn is_broken_pipe(&self) -> bool {
        matches!(self, Self::Io(cause) if cause.kind() == io::ErrorKind::BrokenPipe)
    }

    pub(super) fn hint(&self) -> Option<&'static str> {
        match self {
            Self::Call(error) => hints::for_call(error),
            Self::Local(error) => hints::for_reason(error.reason.as_str()),
            Self::Server(_) | Self::Io(_) => None,
        }
    }
}
