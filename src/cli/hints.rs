//! What to do about a failure, in terms of commands and flags.

use tenside_core::error::Reason::{self, *};
use tonic::Code;

use crate::client;

/// Reasons that are not listed need no hint, because their messages say what to change.
const BY_REASON: &[(&[Reason], &str)] = &[
    (
        &[NameNotFound],
        "`tenside ls` lists the visible names; those outside shared/ need --session",
    ),
    (&[WrongKind], "`tenside show NAME` says what a name holds"),
    (
        &[SessionRequired],
        "use a name under shared/, or give a session's id with --session",
    ),
    (
        &[
            SessionNotFound,
            SessionExpired,
            SessionClosed,
            SessionLost,
            SessionOnOtherReplica,
            SessionNotYours,
        ],
        "check --session and TENSIDE_SESSION; with neither, commands work on shared/",
    ),
    (
        &[NameExists],
        "`tenside show NAME` says what is there; --replace drops it",
    ),
    (&[InvalidDevice], "`tenside info` lists the devices"),
    (
        &[MemoryLimit],
        "free some with `tenside rm`, or raise the server's --memory-limit or \
         --session-memory-limit; `tenside info` shows both",
    ),
    (
        &[FetchTooLarge],
        "bind the result with \"keep\", and get it with `tenside download`",
    ),
    (
        &[BadToken],
        "put a token of the server's --token-file in TENSIDE_TOKEN",
    ),
    (&[RoleMissing], "use a token that has the role `write`"),
    (
        &[Overloaded, TooManySessions, Draining],
        "try again in a moment",
    ),
];

/// For the messages whose reason has a hint that would mislead, or has none.
const BY_MESSAGE: &[(&str, &str)] = &[
    (
        "the program computes no value",
        "`tenside show NAME` lists a program's values, and `tenside profile NAME` a model's labels",
    ),
    (
        "is in neither `inputs` nor `arguments`",
        "give it with --input, --text, --bytes or --argument, or have --sample make it up",
    ),
];

pub(super) fn for_reason(reason: &str) -> Option<&'static str> {
    let fits = |reasons: &[Reason]| reasons.iter().any(|each| each.as_str() == reason);
    let found = BY_REASON.iter().find(|(reasons, _)| fits(reasons));
    found.map(|&(_, hint)| hint)
}

pub(super) fn for_call(error: &client::Error) -> Option<&'static str> {
    if let Some(reason) = error.reason() {
        let message = error.to_string();
        let found = BY_MESSAGE.iter().find(|(part, _)| message.contains(part));
        return found.map(|&(_, hint)| hint).or_else(|| for_reason(reason));
    }
    match error.code() {
        Code::InvalidArgument | Code::FailedPrecondition | Code::DataLoss => None,
        Code::Unavailable if error.to_string().contains("certificate") => {
            Some("give the certificate of the server's authority with --ca-cert")
        }
        Code::Unavailable if error.to_string().starts_with("cannot reach") => Some(
            "start one with `tenside serve`, or give the right address with --server or \
             TENSIDE_SERVER",
        ),
        _ => Some(
            "check that a Tenside server is still running there; one that uses TLS needs \
             https:// or --ca-cert, and perhaps --client-cert",
        ),
    }
}
