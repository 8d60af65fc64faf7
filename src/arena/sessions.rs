//! The table of open sessions, which also explains why any other id is not valid.
//!
//! An id is `<replica>.<boot><secret>`. The boot part is random for each start of the server, so an
//! id shows whether its session was lost in a restart.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;

use super::{Identity, Session};

const BOOT_BYTES: usize = 4;
const SECRET_BYTES: usize = 16;
/// How many closed sessions are remembered. Older ones are reported as expired.
const MAX_REMEMBERED_CLOSED: usize = 10_000;

pub(crate) struct Sessions {
    replica: String,
    boot: String,
    max_sessions: usize,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    open: HashMap<String, Arc<Session>>,
    closed: HashSet<Arc<str>>,
    /// The ids in `closed`, oldest first.
    closed_order: VecDeque<Arc<str>>,
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Internal, "no random bytes: {cause}"))?;
    Ok(hex::encode(bytes))
}

fn closed() -> Error {
    error!(SessionClosed, "the session was closed")
}

fn expired() -> Error {
    error!(
        SessionExpired,
        "the session's lease ran out; any call renews a lease, and `ttl` sets its length"
    )
}

impl Sessions {
    pub(super) fn new(replica: String, max_sessions: usize) -> Result<Self> {
        let boot = random_hex::<BOOT_BYTES>()?;
        Ok(Self {
            replica,
            boot,
            max_sessions,
            table: RwLock::default(),
        })
    }

    pub(crate) fn replica(&self) -> &str {
        &self.replica
    }

    pub(crate) fn count(&self) -> usize {
        self.table.read().open.len()
    }

    pub(crate) fn open(
        self: &Arc<Self>,
        owner: Identity,
        ttl: Duration,
        device: Device,
        budget: Arc<Budget>,
    ) -> Result<Arc<Session>> {
        let id = format!(
            "{}.{}{}",
            self.replica,
            self.boot,
            random_hex::<SECRET_BYTES>()?
        );
        let session = Arc::new(Session::new(id.clone(), owner, ttl, device, budget));
        let mut table = self.table.write();
        let max_sessions = self.max_sessions;
        ensure!(
            table.open.len() < max_sessions,
            TooManySessions,
            "the server has its limit of {max_sessions} sessions"
        );
        table.open.insert(id, session.clone());
        tokio::spawn(self.clone().expire_when_idle(session.clone()));
        Ok(session)
    }

    async fn expire_when_idle(self: Arc<Self>, session: Arc<Session>) {
        while let Some(left) = Some(session.time_left()).filter(|left| !left.is_zero()) {
            if tokio::time::timeout(left, session.ended()).await.is_ok() {
                return;
            }
        }
        self.table.write().open.remove(&session.id);
        session.end(expired());
    }

    pub(crate) fn close(&self, session: &Session) {
        let mut table = self.table.write();
        if table.open.remove(&session.id).is_some() {
            let id: Arc<str> = session.id.as_str().into();
            table.closed.insert(id.clone());
            table.closed_order.push_back(id);
        }
        if table.closed_order.len() > MAX_REMEMBERED_CLOSED
            && let Some(oldest) = table.closed_order.pop_front()
        {
            table.closed.remove(&oldest);
        }
        drop(table);
        session.end(closed());
    }

    /// Frees what every session holds, as the server stops.
    pub(crate) fn close_all(&self) {
        let open = std::mem::take(&mut self.table.write().open);
        open.values().for_each(|session| session.end(closed()));
    }

    /// Finds an open session that `identity` owns, and renews its lease.
    pub(super) fn find(&self, id: &str, identity: &Identity) -> Result<Arc<Session>> {
        let table = self.table.read();
        if let Some(session) = table.open.get(id) {
            ensure!(
                session.owner == *identity,
                SessionNotYours,
                "another identity opened the session"
            );
            session.renew();
            return Ok(session.clone());
        }
        let is_opaque = |part: &str| {
            part.len() == 2 * (BOOT_BYTES + SECRET_BYTES)
                && part.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        Err(
            match id.split_once('.').filter(|(_, opaque)| is_opaque(opaque)) {
                None => error!(
                    SessionNotFound,
                    "the tenside-session header is not an id from CreateSession"
                ),
                Some((replica, _)) if replica != self.replica => error!(
                    SessionOnOtherReplica,
                    "the session lives on the replica {replica:?}, and this is {:?}", self.replica
                ),
                Some((_, opaque)) if !opaque.starts_with(&self.boot) => {
                    error!(
                        SessionLost,
                        "the server has restarted since it opened the session"
                    )
                }
                Some(_) if table.closed.contains(id) => closed(),
                Some(_) => expired(),
            },
        )
    }
}
