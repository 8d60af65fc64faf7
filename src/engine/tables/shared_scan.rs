//! Lets concurrent searches of one table read it once.
//!
//! The searches of a scan take turns in the order in which they came. The one whose turn it is goes
//! through its segments a slice at a time, and takes along all of the others that need that slice. So a
//! newcomer starts at the next slice, and does the segments that it missed when its own turn comes.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_tables::Search;

use crate::engine::Call;

/// With more queries a scan is bound by arithmetic. A newcomer then starts another, so that it does not
/// wait behind a crowd.
const MAX_QUERIES_PER_SCAN: usize = 64;

#[derive(Default)]
pub(in crate::engine) struct SharedScans(Mutex<Vec<Weak<Scan>>>);

#[derive(Default)]
struct Scan {
    turn: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    /// Whether the latest slice has left the scheduler's queue.
    is_running: bool,
}

#[derive(Clone)]
struct Member {
    search: Arc<Search>,
    call: Call,
}

/// A search's place in a scan, which it leaves when this drops.
struct Membership {
    scan: Arc<Scan>,
    search: Arc<Search>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let members = &mut self.scan.state.lock().members;
        members.retain(|member| !Arc::ptr_eq(&member.search, &self.search));
    }
}

impl State {
    /// A slice that is still queued takes its turn as its members do, perhaps behind a flood of their
    /// own. So only their own connections may wait for it.
    fn admits(&self, newcomer: &Member) -> bool {
        let searches = || self.members.iter().map(|member| &member.search);
        let queries: usize = searches().map(|search| search.query_count()).sum();
        let origin = |member: &Member| {
            let scope = &member.call.scope;
            let session = scope.session.as_ref().map(Arc::as_ptr);
            (
                scope.caller.identity.clone(),
                scope.caller.connection,
                session,
            )
        };
        queries + newcomer.search.query_count() <= MAX_QUERIES_PER_SCAN
            && searches()
                .next()
                .is_some_and(|first| first.can_share_with(&newcomer.search))
            && (self.is_running || self.members.iter().any(|x| origin(x) == origin(newcomer)))
    }
}

impl SharedScans {
    fn join(&self, member: Member) -> Membership {
        let search = member.search.clone();
        let mut scans = self.0.lock();
        scans.retain(|scan| scan.strong_count() > 0);
        for scan in scans.iter().filter_map(Weak::upgrade) {
            let mut state = scan.state.lock();
            if state.admits(&member) {
                state.members.push(member);
                drop(state);
                return Membership { scan, search };
            }
        }
        let scan = Arc::new(Scan::default());
        scan.state.lock().members.push(member);
        scans.push(Arc::downgrade(&scan));
        Membership { scan, search }
    }
}

impl Call {
    /// Returns when the search is done.
    pub(super) async fn scan(&self, search: &Arc<Search>) -> Result<()> {
        if search.gains_from_sharing() {
            let waiting = self.start_waiting()?;
            self.work(waiting.until(self.scan_with_others(search)))
                .await?;
        }
        while !search.is_done() {
            self.advance(search, Vec::new(), None).await?;
        }
        Ok(())
    }

    /// Returns when the search is done, or should go on alone.
    async fn scan_with_others(&self, search: &Arc<Search>) -> Result<()> {
        let membership = self.engine.shared_scans.join(Member {
            search: search.clone(),
            call: self.clone(),
        });
        let scan = &membership.scan;
        let _turn = scan.turn.lock().await;
        while !search.is_done() {
            let mut others = {
                let mut state = scan.state.lock();
                state.is_running = false;
                state.members.clone()
            };
            others.retain(|other| !Arc::ptr_eq(&other.search, search) && !other.search.is_done());
            let is_alone = others.is_empty();
            match self.advance(search, others, Some(scan.clone())).await {
                // The others' queries may have been too much for this caller's memory limit.
                Err(_) if !is_alone => break,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Goes through one slice. A search that is alone keeps its job until it is done or another joins it.
    async fn advance(
        &self,
        search: &Arc<Search>,
        others: Vec<Member>,
        scan: Option<Arc<Scan>>,
    ) -> Result<()> {
        let others = others.into_iter().map(|other| (other.search, other.call));
        let (others, calls): (Vec<_>, Vec<_>) = others.unzip();
        let query_counts = others.iter().chain([search]).map(|each| each.query_count());
        let query_count = query_counts.sum();
        let cost = match others.is_empty() {
            true => search.whole_cost(),
            false => search.slice_cost(query_count),
        };
        let engine = self.engine.clone();
        let budget = self.scope.budget();
        let search = search.clone();
        let is_shared = scan.is_some();
        let advance = move |cancel: &Cancel| {
            if let Some(scan) = &scan {
                scan.state.lock().is_running = true;
            }
            let has_company = |scan: &Arc<Scan>| scan.state.lock().members.len() > 1;
            loop {
                search.advance(&others, engine.resources(&budget, cancel))?;
                if search.is_done() || !others.is_empty() || scan.as_ref().is_some_and(has_company)
                {
                    return Ok(());
                }
            }
        };
        if !is_shared {
            return self.compute(cost, advance).await;
        }
        let together = self.on_behalf_of([self].into_iter().chain(&calls));
        together.compute(cost, advance).await
    }
}
