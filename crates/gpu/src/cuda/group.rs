//! Gathers small launches that follow each other and are independent, to run them as one. Each
//! keeps its own blocks and its own code, so no bit changes.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use smallvec::SmallVec;

use super::compiler::Variant;
use super::prepared::{Addresses, PackedLaunch};

/// Each different group is compiled, so a larger one would cost more than it saves.
const MAX_MEMBERS: usize = 8;
/// Every driver takes this much of arguments.
const MAX_WORDS: usize = 4096 / 8;

#[derive(Default)]
pub(super) struct Group {
    members: Vec<(Arc<PackedLaunch>, Addresses)>,
}

impl Group {
    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.members.clear();
    }

    pub(super) fn uses(&self, address: CUdeviceptr) -> bool {
        let mut members = self.members.iter();
        members.any(|(_, addresses)| addresses.contains(&address))
    }

    /// Whether there is room for the launch, and it may run at the same time as every member.
    pub(super) fn admits(&self, launch: &PackedLaunch, addresses: &[CUdeviceptr]) -> bool {
        let words = self.members.iter().map(|(each, _)| each.words.len());
        let is_independent = |(member, others): &(Arc<PackedLaunch>, Addresses)| {
            launch.accesses.iter().all(|own| {
                member.accesses.iter().all(|other| {
                    addresses[own.place] != others[other.place]
                        || !(own.is_write || other.is_write)
                        || own.footprint.is_apart_from(&other.footprint)
                })
            })
        };
        self.members.len() < MAX_MEMBERS
            && MAX_MEMBERS + words.sum::<usize>() + launch.words.len() <= MAX_WORDS
            && self.members.iter().all(is_independent)
    }

    pub(super) fn add(&mut self, launch: &Arc<PackedLaunch>, addresses: &[CUdeviceptr]) {
        (self.members).push((launch.clone(), Addresses::from_slice(addresses)));
    }

    pub(super) fn variants(&self) -> SmallVec<[&Variant; MAX_MEMBERS]> {
        self.members
            .iter()
            .map(|(each, _)| &*each.variant)
            .collect()
    }

    /// Appends the arguments as `source` declares them, and returns the number of blocks.
    pub(super) fn pack(&self, words: &mut Vec<u64>) -> u32 {
        let mut blocks = 0;
        for (launch, _) in &self.members {
            blocks += launch.blocks;
            if self.members.len() > 1 {
                words.push(blocks.into());
            }
        }
        for (launch, addresses) in &self.members {
            launch.pack(addresses, words);
        }
        blocks
    }
}
