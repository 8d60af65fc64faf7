//! Serves `shared/` from a store that other servers write to as well: attaching shards, and waiting for commits.
//!
//! Each log of the store has a thread, in `follower`, which takes the place of the one that commits to a folder.

mod follower;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tenside_core::error::{Error, Result, ensure, error};

pub(super) use self::follower::Follower;
use super::{Call, Engine};
use crate::arena::{Conditions, check_shard_name, is_shared, not_attached};
use crate::proto::{
    AttachShardRequest, AttachShardResponse, DetachShardRequest, DetachShardResponse,
};
use crate::store::ReplicatedStore;

/// Each takes two threads and some open files.
const MAX_SHARDS: usize = 256;

/// What a call must see.
#[derive(Clone, Copy)]
pub(crate) enum Freshness {
    /// The commit with this number, and those before it.
    After(u64),
    /// Every commit that was acknowledged before the call.
    Latest,
}

pub(super) struct Replication {
    pub(super) store: ReplicatedStore,
    main: Arc<Follower>,
    /// It has those that are still loading too.
    shards: Mutex<BTreeMap<String, Arc<Follower>>>,
}

impl Replication {
    pub(super) fn follower(&self, shard: Option<&str>) -> Result<Arc<Follower>> {
        match shard {
            None => Ok(self.main.clone()),
            Some(shard) => {
                (self.shards.lock().get(shard).cloned()).ok_or_else(|| not_attached(shard))
            }
        }
    }

    fn followers(&self) -> Vec<Arc<Follower>> {
        let shards = self.shards.lock();
        shards.values().chain([&self.main]).cloned().collect()
    }

    /// The longest time since the server knew that it had all of a log.
    pub(super) fn staleness(&self) -> Duration {
        let followers = self.followers();
        let times = followers.iter().filter_map(|follower| follower.staleness());
        times.max().unwrap_or_default()
    }

    pub(super) fn stop(&self) {
        for follower in self.followers() {
            follower.stop();
            follower
                .store()
                .iter()
                .for_each(|store| store.remove_cache());
        }
    }
}

impl Engine {
    /// Returns once the server has caught up.
    pub(super) async fn replicate(self: &Arc<Self>, store: ReplicatedStore) -> Result<()> {
        self.arena.note_preloaded();
        let main = Follower::start(self, store.clone(), None)?;
        let replication = Replication {
            store,
            main: main.clone(),
            shards: Mutex::default(),
        };
        self.replication.get_or_init(|| replication);
        main.catch_up()
            .await
            .unwrap_or_else(|| Err(Error::panicked()))
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.replication.get().is_some()
    }

    /// On a replica, the number of the last commit outside the shards that callers can see.
    pub(crate) fn last_commit(&self) -> Option<u64> {
        Some(self.replication.get()?.main.position())
    }

    /// A server that is no replica has every commit.
    pub(crate) async fn reach(&self, wanted: Freshness) -> Result<()> {
        let Some(Replication { main, .. }) = self.replication.get() else {
            return Ok(());
        };
        if matches!(wanted, Freshness::After(number) if number <= main.position()) {
            return Ok(());
        }
        (main.catch_up().await).unwrap_or_else(|| Err(super::shutting_down()))?;
        if let Freshness::After(number) = wanted {
            let last = main.position();
            ensure!(
                number <= last,
                InvalidRequest,
                "the call asks for commit {number}, and the store ends at {last}; the number may be from another store"
            );
        }
        Ok(())
    }
}

impl Call {
    /// A condition that fails on a replica may name a version that has not come yet, so the replica catches up first.
    pub(super) async fn catch_up_if_unmet(&self, conditions: &Conditions) -> Result<()> {
        if !self.engine.is_replicated() {
            return Ok(());
        }
        let arena = &self.engine.arena;
        let mut shards = self.scope.read(&Conditions::new(), |names| {
            let version_of = |name: &str| names.get(name).map_or(0, |binding| binding.version);
            let failing = (conditions.iter())
                .filter(|&(name, &version)| is_shared(name) && version_of(name) != version);
            Ok(Vec::from_iter(
                failing.map(|(name, _)| arena.shard_of(name)),
            ))
        })?;
        shards.sort_unstable();
        shards.dedup();
        for shard in shards {
            self.catch_up_on_shard(shard).await?;
        }
        Ok(())
    }

    /// For a write whose answer depends on what a name is, and that may end without a commit.
    pub(super) async fn catch_up_on_name(&self, name: &str) -> Result<()> {
        match is_shared(name) {
            true => {
                self.catch_up_on_shard(self.engine.arena.shard_of(name))
                    .await
            }
            false => Ok(()),
        }
    }

    async fn catch_up_on_shard(&self, shard: Option<&str>) -> Result<()> {
        let Some(replication) = self.engine.replication.get() else {
            return Ok(());
        };
        let follower = replication.follower(shard)?;
        let caught_up = async { follower.catch_up().await.unwrap_or(Ok(())) };
        Box::pin(self.work(caught_up)).await
    }

    fn replication_for(&self, shard: &str) -> Result<&Replication> {
        (self.scope.caller).check_may_write("attaching or detaching a shard")?;
        check_shard_name(shard)?;
        self.engine.replication.get().ok_or_else(|| {
            error!(
                NoStore,
                "only a replicated store has shards; start the server with --store s3://BUCKET/PREFIX or file:///FOLDER"
            )
        })
    }

    /// If the call is cancelled the shard goes on loading, until it is detached.
    pub(crate) async fn attach_shard(
        &self,
        AttachShardRequest { shard }: AttachShardRequest,
    ) -> Result<AttachShardResponse> {
        let replication = self.replication_for(&shard)?;
        let follower = || {
            let mut shards = replication.shards.lock();
            if let Some(follower) = shards.get(&shard) {
                return Ok(follower.clone());
            }
            ensure!(
                shards.len() < MAX_SHARDS,
                LimitExceeded,
                "a server can hold up to {MAX_SHARDS} shards"
            );
            let store = replication.store.clone();
            let follower = Follower::start(&self.engine, store, Some(shard.clone()))?;
            shards.insert(shard.clone(), follower.clone());
            Ok(follower)
        };
        let caught_up = async { follower()?.catch_up().await.transpose() };
        let was_detached = || not_attached(&shard).context("it was detached meanwhile");
        self.work(caught_up).await?.ok_or_else(was_detached)?;
        Ok(AttachShardResponse {})
    }

    pub(crate) async fn detach_shard(
        &self,
        DetachShardRequest { shard }: DetachShardRequest,
    ) -> Result<DetachShardResponse> {
        if let Ok(follower) = self.replication_for(&shard)?.follower(Some(&shard)) {
            follower.stop();
            let ended = async {
                follower.ended().await;
                Ok(())
            };
            self.work(ended).await?;
        }
        Ok(DetachShardResponse {})
    }
}
