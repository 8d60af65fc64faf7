//! The server's limits. `Limits` in the protos says what each one means.

use std::time::Duration;

use tenside_core::error::{Result, ensure};

#[derive(Clone)]
pub(crate) struct Limits {
    pub(crate) memory_bytes: u64,
    pub(crate) session_memory_bytes: u64,
    /// A session's limit on each GPU. The server's limit on that GPU also applies.
    pub(crate) session_gpu_memory_bytes: u64,
    pub(crate) max_message_bytes: usize,
    pub(crate) chunk_bytes: usize,
    pub(crate) default_fetch_bytes: usize,
    pub(crate) max_steps: usize,
    pub(crate) max_name_bytes: usize,
    pub(crate) max_names: usize,
    pub(crate) max_sessions: usize,
    pub(crate) default_ttl: Duration,
    pub(crate) max_ttl: Duration,
    pub(crate) max_run_time: Duration,
    pub(crate) upload_ttl: Duration,
    pub(crate) max_connections: usize,
    pub(crate) max_streams: u32,
    pub(crate) max_calls: usize,
    pub(crate) max_queue: usize,
    pub(crate) max_transit_bytes: u64,
    pub(crate) stall_timeout: Duration,
}

impl Limits {
    pub(crate) fn check_steps(&self, count: usize) -> Result<()> {
        let limit = self.max_steps;
        ensure!(
            count <= limit,
            LimitExceeded,
            "{count} steps are past the limit of {limit}"
        );
        Ok(())
    }

    pub(crate) fn check_message_size(&self, len: usize) -> Result<()> {
        let max_len = self.max_message_bytes;
        ensure!(
            len <= max_len,
            LimitExceeded,
            "a message of {len} bytes is past the limit of {max_len}; Upload takes a tensor of any size in chunks"
        );
        Ok(())
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<()> {
        let len = name.len();
        let limit = self.max_name_bytes;
        ensure!(
            len <= limit,
            LimitExceeded,
            "a name of {len} bytes is past the limit of {limit}"
        );
        Ok(())
    }
}
