//! Launches that are ready for the driver, in the order in which they run.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS, CUresult};
use tenside_core::error::Result;

use super::compiler::Module;
use super::context::{Context, Stream};
use crate::launches::THREADS;

#[derive(Clone)]
struct Entry {
    module: Arc<Module>,
    blocks: u32,
    words: Range<usize>,
}

#[derive(Clone, Default)]
pub(super) struct Sequence {
    entries: Vec<Entry>,
    /// The arguments of all launches, end to end.
    words: Vec<u64>,
}

impl Sequence {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn argument_bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    /// `pack` appends the launch's arguments, and returns its number of blocks.
    pub(super) fn push(&mut self, module: Arc<Module>, pack: impl FnOnce(&mut Vec<u64>) -> u32) {
        let start = self.words.len();
        let blocks = pack(&mut self.words);
        self.entries.push(Entry {
            module,
            blocks,
            words: start..self.words.len(),
        });
    }

    /// Empties it, and gives up its modules.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Arc<Module>> {
        self.words.clear();
        self.entries.drain(..).map(|entry| entry.module)
    }

    /// A number for each launch's module, which is unique while that is loaded.
    pub(super) fn modules(&self) -> impl Iterator<Item = usize> {
        (self.entries.iter()).map(|entry| Arc::as_ptr(&entry.module).addr())
    }

    /// Whether it would run the same as a sequence of the same modules.
    pub(super) fn has_arguments_of(&self, other: &Self) -> bool {
        let mut pairs = self.entries.iter().zip(&other.entries);
        self.words == other.words && pairs.all(|(own, other)| own.blocks == other.blocks)
    }

    /// Gives the `nth` launch the blocks and arguments that it has in a sequence of the same modules.
    /// Returns whether they differed.
    pub(super) fn copy_launch(&mut self, nth: usize, from: &Self) -> bool {
        let Entry { blocks, words, .. } = &from.entries[nth];
        let own_blocks = &mut self.entries[nth].blocks;
        let own_words = &mut self.words[words.clone()];
        let words = &from.words[words.clone()];
        let differs = own_blocks != blocks || own_words != words;
        if differs {
            *own_blocks = *blocks;
            own_words.copy_from_slice(words);
        }
        differs
    }

    /// Shows the `nth` launch to a call of the driver, which copies what it needs.
    pub(super) fn describe(
        &self,
        nth: usize,
        call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> CUresult,
    ) -> CUresult {
        let entry = &self.entries[nth];
        let arguments = self.words[entry.words.clone()].as_ptr();
        let mut parameters = [arguments.cast::<c_void>().cast_mut()];
        call(&CUDA_KERNEL_NODE_PARAMS {
            func: entry.module.function.0,
            gridDimX: entry.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: THREADS as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
    }

    /// Queues each launch by itself. The caller must have bound the context.
    ///
    /// # Safety
    /// The arguments are laid out as each module declares them. The modules, and the memory that
    /// the arguments name, last until the stream has run them.
    pub(super) unsafe fn launch_each(&self, context: &Context, stream: Stream) -> Result<()> {
        // SAFETY: the caller guarantees it.
        let launch = |of: &CUDA_KERNEL_NODE_PARAMS| unsafe {
            sys::cuLaunchKernel(
                of.func,
                of.gridDimX,
                of.gridDimY,
                of.gridDimZ,
                of.blockDimX,
                of.blockDimY,
                of.blockDimZ,
                of.sharedMemBytes,
                stream.raw(),
                of.kernelParams,
                of.extra,
            )
        };
        (0..self.len()).try_for_each(|nth| context.check(self.describe(nth, launch)))
    }
}
