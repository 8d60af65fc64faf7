//! The messages that a load sends to the caller whose files it reads.

use std::ffi::OsString;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use crate::proto::path_info::Kind;
use crate::proto::{FileRead, LoadProgress};

/// What a load wants to know from its caller, and where the answer goes. A question that is dropped
/// unanswered means that the call has ended.
pub(super) enum Question {
    LookUp(Bytes, oneshot::Sender<Found>),
    /// The answer has exactly the bytes that were asked for.
    Read(FileRead, Purpose, oneshot::Sender<Bytes>),
    Confirm(oneshot::Sender<()>),
}

/// What bytes are read for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// They are kept while the load waits for more.
    Header,
    /// They are dropped as soon as they have been copied into their tensors.
    Tensors,
}

/// What a load has to say to its caller.
pub(super) enum Remark {
    Question(Question),
    Progress(LoadProgress),
}

/// What lies at a path.
pub(super) struct Found {
    pub(super) kind: Kind,
    pub(super) size_bytes: u64,
    pub(super) names: Vec<OsString>,
}

/// Puts a question to the caller, and gives the place where its answer will be.
pub(super) fn ask<T>(
    remarks: &mpsc::UnboundedSender<Remark>,
    question: impl FnOnce(oneshot::Sender<T>) -> Question,
) -> oneshot::Receiver<T> {
    let (sender, mut answer) = oneshot::channel();
    drop(remarks.send(Remark::Question(question(sender))));
    // A question that is sent just as the channel closes can stay in it, neither read nor dropped.
    if remarks.is_closed() {
        answer.close();
    }
    answer
}

