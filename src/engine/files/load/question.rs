//! The messages that a load sends to the caller whose files it reads.

use std::ffi::OsString;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use crate::proto::path_info::Kind;
use crate::proto::{FileRead, LoadProgress};

/// A load's question to its caller, with the channel for the answer. If a question is dropped
/// unanswered, the call has ended.
pub(super) enum Question {
    LookUp(Bytes, oneshot::Sender<PathEntry>),
    /// The answer has exactly the bytes that were asked for.
    Read(FileRead, Purpose, oneshot::Sender<Bytes>),
    Confirm(oneshot::Sender<()>),
}

/// Why bytes are read, which decides how long they are held.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A header's bytes are kept while the load waits for more.
    Header,
    /// Tensors' bytes are dropped as soon as they have been copied.
    Tensors,
}

/// A message from a load to its caller.
pub(super) enum ToCaller {
    Question(Question),
    Progress(LoadProgress),
}

/// The answer to a lookup: what kind of thing is at the path, and its size or its entries.
pub(super) struct PathEntry {
    pub(super) kind: Kind,
    pub(super) size_bytes: u64,
    pub(super) names: Vec<OsString>,
}

/// Sends a question to the caller, and returns the receiver for the answer.
pub(super) fn ask<T>(
    to_caller: &mpsc::UnboundedSender<ToCaller>,
    question: impl FnOnce(oneshot::Sender<T>) -> Question,
) -> oneshot::Receiver<T> {
    let (sender, mut answer) = oneshot::channel();
    drop(to_caller.send(ToCaller::Question(question(sender))));
    // A question that is sent just as the channel closes can stay in it, neither read nor dropped.
    if to_caller.is_closed() {
        answer.close();
    }
    answer
}
