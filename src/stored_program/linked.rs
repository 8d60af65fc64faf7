//! A stored program with some versions of its callees inlined, which is kept between runs.

use std::sync::Arc;

use parking_lot::Mutex;
use tenside_core::memory::Budget;
use tenside_graph::{Program, Retained};

pub(super) struct Linked {
    versions: Vec<u64>,
    program: Mutex<Option<Retained<Program>>>,
}

impl Linked {
    /// The program keeps `borrowed_bytes` of its callees alive. It is kept only if `owner` has room.
    pub(super) fn new(
        versions: Vec<u64>,
        program: Arc<Program>,
        borrowed_bytes: usize,
        owner: &Arc<Budget>,
    ) -> Arc<Self> {
        let bytes = program.size_bytes() + borrowed_bytes + size_of_val(&*versions);
        Arc::new(Self {
            versions,
            program: Mutex::new(Retained::new(program, bytes, owner)),
        })
    }

    pub(super) fn program_for(&self, versions: &[u64]) -> Option<Arc<Program>> {
        if self.versions != versions {
            return None;
        }
        self.program.lock().as_ref()?.get()
    }

    pub(super) fn drop_program(&self) {
        let stale = self.program.lock().take();
        drop(stale);
    }
}
