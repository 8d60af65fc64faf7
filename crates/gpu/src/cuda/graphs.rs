//! Replays a sequence of launches that recurs as a CUDA graph, which takes one call of the driver.
//!
//! A graph belongs to a sequence of modules, not to a plan. So it also serves a plan for other sizes,
//! such as a decoder's next token, once the launches that differ have been updated.
//!
//! A program that replaces its own state, such as a cache of keys, takes turns between two sets of
//! addresses. So a sequence whose arguments change gets a second graph, and then neither needs updates.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use smallvec::SmallVec;
use tenside_core::error::Result;

use super::context::{Context, Handle, Stream};
use super::sequence::Sequence;

/// A shorter sequence is queued one launch at a time.
const MIN_LAUNCHES: usize = 16;
const MAX_GRAPHS: usize = 16;
/// How many sequences without a graph are remembered.
const MAX_SEEN: usize = 64;
/// A graph gives way only once it has been unused for so many waits, because making one costs far
/// more than its launches.
const STALE_ROUNDS: u64 = 64;

struct Graph {
    context: Arc<Context>,
    /// It is kept because its nodes name those of the executable.
    raw: Handle<sys::CUgraph>,
    /// Is null until the graph is complete.
    executable: Handle<sys::CUgraphExec>,
    nodes: Vec<Handle<sys::CUgraphNode>>,
    /// What the executable would run now.
    sequence: Sequence,
    last_round: u64,
}

impl Graph {
    fn new(context: &Arc<Context>, sequence: &Sequence) -> Result<Self> {
        let mut graph = Self {
            // SAFETY: on success, the call writes the graph.
            raw: Handle(unsafe { context.query(|graph| sys::cuGraphCreate(graph, 0)) }?),
            executable: Handle(null_mut()),
            nodes: Vec::with_capacity(sequence.len()),
            sequence: sequence.clone(),
            last_round: 0,
            context: context.clone(),
        };
        let raw = graph.raw.0;
        for nth in 0..sequence.len() {
            let before = graph.nodes.last().map(|node| &node.0);
            let dependencies = before.map_or(std::ptr::null(), std::ptr::from_ref);
            let count = usize::from(before.is_some());
            // SAFETY: the dependency is a node of this graph. On success, the call writes the node.
            let node = unsafe {
                context.query(|node| {
                    sequence.describe(nth, |launch| {
                        sys::cuGraphAddKernelNode_v2(node, raw, dependencies, count, launch)
                    })
                })
            };
            graph.nodes.push(Handle(node?));
        }
        // SAFETY: the graph lives. On success, the call writes the executable.
        let executable =
            unsafe { context.query(|made| sys::cuGraphInstantiateWithFlags(made, raw, 0)) };
        graph.executable = Handle(executable?);
        Ok(graph)
    }

    /// Gives it the arguments of a sequence that has its modules.
    fn updated(mut self, sequence: &Sequence) -> Result<Self> {
        let executable = self.executable.0;
        for (nth, node) in self.nodes.iter().enumerate() {
            if self.sequence.copy_launch(nth, sequence) {
                // SAFETY: the node is of the graph that the executable was made from.
                self.context.check(sequence.describe(nth, |launch| unsafe {
                    sys::cuGraphExecKernelNodeSetParams_v2(executable, node.0, launch)
                }))?;
            }
        }
        Ok(self)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.context.bind().is_err() {
            return;
        }
        // SAFETY: both are this graph's alone, and `Graphs` drops none that is in flight.
        unsafe {
            if !self.executable.0.is_null() {
                drop(
                    self.context
                        .check(sys::cuGraphExecDestroy(self.executable.0)),
                );
            }
            drop(self.context.check(sys::cuGraphDestroy(self.raw.0)));
        }
    }
}

/// The graphs of one stream. A *round* is the time from one wait for that stream to the next.
#[derive(Default)]
pub(super) struct Graphs {
    /// In the order of their last use.
    graphs: Vec<Graph>,
    /// The hash of each sequence that had no graph lately, and the round in which it first came.
    seen: VecDeque<(u64, u64)>,
    round: u64,
    has_failed: bool,
}

impl Graphs {
    /// Records that the stream has done all of its work.
    pub(super) fn end_round(&mut self) {
        self.round += 1;
    }

    /// Queues the sequence as a graph, or else queues nothing and returns `false`. The caller must
    /// have bound the context.
    ///
    /// # Safety
    /// As for [`Sequence::launch_each`].
    pub(super) unsafe fn launch(
        &mut self,
        context: &Arc<Context>,
        sequence: &Sequence,
        stream: Stream,
    ) -> bool {
        if sequence.len() < MIN_LAUNCHES || self.has_failed {
            return false;
        }
        let round = self.round;
        let is_usable = |nth: &usize| {
            let graph = &self.graphs[*nth];
            graph.last_round != round && graph.sequence.modules().eq(sequence.modules())
        };
        // The one that was used longest ago comes first.
        let usable: SmallVec<[usize; 2]> = (0..self.graphs.len()).filter(is_usable).collect();
        let is_current = |nth: &usize| self.graphs[*nth].sequence.has_arguments_of(sequence);
        let graph = match usable.iter().copied().find(is_current) {
            Some(nth) => Ok(self.graphs.remove(nth)),
            None => match usable[..] {
                [] if self.has_recurred(sequence) && self.make_room() => {
                    Graph::new(context, sequence)
                }
                [] => return false,
                // Second graphs leave room for other sequences' first ones.
                [_] if self.graphs.len() < MAX_GRAPHS / 2 => Graph::new(context, sequence),
                [oldest, ..] => self.graphs.remove(oldest).updated(sequence),
            },
        };
        let launched = graph.and_then(|mut graph| {
            // SAFETY: the executable has the sequence's arguments, which the caller guarantees.
            context.check(unsafe { sys::cuGraphLaunch(graph.executable.0, stream.raw()) })?;
            graph.last_round = round;
            self.graphs.push(graph);
            Ok(())
        });
        if let Err(error) = launched {
            tracing::warn!(
                error.message,
                "a CUDA graph failed; its stream will use no more"
            );
            self.has_failed = true;
        }
        !self.has_failed
    }

    /// Whether the sequence came in an earlier round too. It is remembered if not.
    fn has_recurred(&mut self, sequence: &Sequence) -> bool {
        let mut hasher = DefaultHasher::new();
        sequence.modules().for_each(|each| hasher.write_usize(each));
        let hash = hasher.finish();
        if let Some((_, round)) = self.seen.iter().find(|(other, _)| *other == hash) {
            return *round != self.round;
        }
        self.seen.truncate(MAX_SEEN - 1);
        self.seen.push_front((hash, self.round));
        false
    }

    fn make_room(&mut self) -> bool {
        if self.graphs.len() == MAX_GRAPHS {
            let round = self.round;
            (self.graphs).retain(|graph| round - graph.last_round < STALE_ROUNDS);
        }
        self.graphs.len() < MAX_GRAPHS
    }
}
