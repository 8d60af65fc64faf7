//! The `tenside` command.

use std::ffi::c_char;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc's settings, which it reads before `main`:
///
/// - One arena, so that any thread can use the space that a release leaves between small tensors.
///   Each thread's own cache takes most allocations without a lock.
/// - Spare pages go back to the system within two seconds.
/// - No huge pages, which would hold more than the statistics say.
/// - No extra page for each large block.
#[allow(unsafe_code)]
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_SETTINGS: Option<&c_char> = {
    let text =
        c"narenas:1,max_background_threads:1,dirty_decay_ms:2000,thp:never,cache_oblivious:false";
    // SAFETY: the pointer is to the first byte of a static string.
    unsafe { text.as_ptr().as_ref() }
};

fn main() -> std::process::ExitCode {
    tenside::cli::main()
}
