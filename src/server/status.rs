//! The one place where an [`Error`] becomes a gRPC status.

use std::collections::HashMap;
use std::time::Duration;

use tonic::Status;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::{Error, Reason};
use crate::proto::{REASON_TRAILER, RunError};

/// Of a message once it is percent-encoded. With its copy in the details, a status then stays
/// within the 8 KiB that stock clients allow for headers.
const MESSAGE_BYTES: usize = 2000;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Drops the middle of a long message, since the place comes first and the cause last.
fn shorten(message: &str) -> String {
    let weight = |character: char| {
        if character.is_ascii_alphanumeric() {
            1
        } else {
            3 * character.len_utf8()
        }
    };
    let fitting = |characters: &mut dyn Iterator<Item = char>, mut room: usize| -> usize {
        let fits = |&character: &char| {
            room.checked_sub(weight(character))
                .inspect(|&left| room = left)
                .is_some()
        };
        characters.take_while(fits).map(char::len_utf8).sum()
    };
    if fitting(&mut message.chars(), MESSAGE_BYTES) == message.len() {
        return message.into();
    }
    let head = fitting(&mut message.chars(), MESSAGE_BYTES / 2);
    let tail = fitting(&mut message.chars().rev(), MESSAGE_BYTES / 2 - 16);
    format!(
        "{}...{}",
        &message[..head],
        &message[message.len() - tail..]
    )
}

pub(super) fn run_error(error: &Error) -> RunError {
    if error.reason == Reason::Internal {
        tracing::error!(message = ?error.message, "a call failed on a bug");
    }
    let figures = error
        .figures
        .iter()
        .map(|(&key, value)| (key.into(), value.to_string()));
    RunError {
        code: error.reason.code().into(),
        reason: error.reason.as_str().into(),
        message: shorten(&error.message),
        metadata: figures.collect(),
    }
}

pub(super) fn status(error: Error) -> Status {
    let RunError {
        reason,
        message,
        metadata,
        ..
    } = run_error(&error);
    tracing::debug!(reason, ?message, "a call failed");
    let mut details =
        ErrorDetails::with_error_info(reason, "tenside", HashMap::from_iter(metadata));
    if error.is_temporary() {
        details.set_retry_info(Some(RETRY_DELAY));
    }
    let mut trailers = MetadataMap::new();
    trailers.insert(
        REASON_TRAILER,
        MetadataValue::from_static(error.reason.as_str()),
    );
    Status::with_error_details_and_metadata(error.reason.code(), message, details, trailers)
}
