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
    members: Mutex<Vec<(Arc<Search>, Call)>>,
}

/// A search's place in a scan, which it leaves when this drops.
struct Membership {
    scan: Arc<Scan>,
    search: Arc<Search>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut members = self.scan.members.lock();
        members.retain(|(search, _)| !Arc::ptr_eq(search, &self.search));
    }
}

impl Scan {
    fn has_room_for(&self, search: &Search) -> bool {
        let members = self.members.lock();
        let queries: usize = members.iter().map(|(each, _)| each.query_count()).sum();
        queries + search.query_count() <= MAX_QUERIES_PER_SCAN
            && (members.first()).is_some_and(|(first, _)| first.can_share_with(search))
    }
}

impl SharedScans {
    fn join(&self, search: &Arc<Search>, call: &Call) -> Membership {
        let mut scans = self.0.lock();
        scans.retain(|scan| scan.strong_count() > 0);
        let mut open = scans.iter().filter_map(Weak::upgrade);
        let scan = open
            .find(|scan| scan.has_room_for(search))
            .unwrap_or_else(|| {
                let scan = Arc::default();
                scans.push(Arc::downgrade(&scan));
                scan
            });
        scan.members.lock().push((search.clone(), call.clone()));
        let search = search.clone();
        Membership { scan, search }
    }
}

impl Call {
    /// Returns when the search is done.
    pub(super) async fn scan(&self, search: &Arc<Search>) -> Result<()> {
        if search.gains_from_sharing() {
            let membership = self.engine.shared_scans.join(search, self);
            let scan = &membership.scan;
            let _turn = self.work(async { Ok(scan.turn.lock().await) }).await?;
            while !search.is_done() {
                let mut others = scan.members.lock().clone();
                others.retain(|(other, _)| !Arc::ptr_eq(other, search) && !other.is_done());
                let is_alone = others.is_empty();
                match self.advance(search, others).await {
                    // The others' queries may have been too much for this caller's memory limit.
                    Err(_) if !is_alone => break,
                    outcome => outcome?,
                }
            }
        }
        while !search.is_done() {
            self.advance(search, Vec::new()).await?;
        }
        Ok(())
    }

    async fn advance(&self, search: &Arc<Search>, others: Vec<(Arc<Search>, Call)>) -> Result<()> {
        let (others, _calls): (Vec<_>, Vec<_>) = others.into_iter().unzip();
        let query_counts = others.iter().chain([search]).map(|each| each.query_count());
        let cost = search.cost(query_counts.sum());
        let engine = self.engine.clone();
        let budget = self.scope.budget();
        let search = search.clone();
        let advance =
            move |cancel: &Cancel| search.advance(&others, engine.resources(&budget, cancel));
        self.compute(cost, advance).await
    }
}
