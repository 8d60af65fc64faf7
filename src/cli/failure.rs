//! How a command that fails says so.

use std::io;
use std::process::ExitCode;

use super::hints;
use super::output::printable;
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
    pub(super) fn report(self) -> ExitCode {
        // As when the output goes to `head`.
        if matches!(&self, Self::Io(cause) if cause.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", printable(&self.to_string()));
        if let Some(hint) = self.hint() {
            eprintln!("hint: {hint}");
        }
        ExitCode::FAILURE
    }

    fn hint(&self) -> Option<&'static str> {
        match self {
            Self::Call(error) => hints::for_call(error),
            Self::Local(error) => hints::for_reason(error.reason.as_str()),
            Self::Server(_) | Self::Io(_) => None,
        }
    }
}
