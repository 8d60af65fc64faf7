//! A place in a session for what a command needs on the server only while it runs.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use crate::cli::Outcome;
use crate::client::Client;
use crate::proto::ReleaseRequest;

/// After this, the session's lease is left to free what it holds.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives `work` a client in a session, and a prefix for names. They are released afterwards, even after
/// a failure or Ctrl-C. The session is the user's if there is one, since the table may be in it.
pub(super) async fn with_scratch<T>(
    client: &Client,
    work: impl AsyncFnOnce(&Client, &str) -> Outcome<T>,
) -> Outcome<T> {
    let random = getrandom::u64().map_err(io::Error::from)?;
    let prefix = format!("scratch-{random:016x}/");
    let session = match client.session_id() {
        Some(_) => client.clone(),
        None => client.create_session(Default::default()).await?,
    };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let interrupted = || Err(io::Error::other("interrupted").into());
    let outcome = tokio::select! {
        outcome = work(&session, &prefix) => outcome,
        _ = interrupt.recv() => interrupted(),
        _ = terminate.recv() => interrupted(),
    };
    let clean_up = async {
        if client.session_id().is_none() {
            return session.close_session().await;
        }
        let request = ReleaseRequest {
            prefix: Some(prefix),
            ..ReleaseRequest::default()
        };
        session.release(request).await.map(drop)
    };
    drop(tokio::time::timeout(CLEANUP_TIMEOUT, clean_up).await);
    outcome
}
