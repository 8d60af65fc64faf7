//! The flags that set limits, and their defaults.

use std::num::NonZero;
use std::time::Duration;

use bytesize::ByteSize;

use super::available_memory::default_memory_limit;
use crate::arena::Limits;
use crate::server::Error;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
pub(super) struct LimitFlags {
    /// For the whole server [default: 80% of the cgroup's limit or the machine's memory, leaving at least 80MiB]
    #[arg(long, env = "TENSIDE_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,

    /// For the whole server on each GPU [default: 80% of what is free there; for wgpu, a share of its memory]
    #[arg(long, env = "TENSIDE_DEVICE_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    pub(super) device_memory_limit: Option<usize>,

    /// For one session, or one call without a session, on each device [default: the server's]
    #[arg(long, env = "TENSIDE_SESSION_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    session_memory_limit: Option<usize>,

    /// A request, and the most that `fetch` can be allowed
    #[arg(long, env = "TENSIDE_MAX_MESSAGE_SIZE", value_name = "SIZE", default_value = "64MiB", value_parser = message_size)]
    max_message_size: usize,

    /// A chunk that Download sends
    #[arg(long, env = "TENSIDE_CHUNK_SIZE", value_name = "SIZE", default_value = "1MiB", value_parser = message_size)]
    chunk_size: usize,

    /// What `fetch` returns unless the request allows more
    #[arg(long, env = "TENSIDE_DEFAULT_FETCH_SIZE", value_name = "SIZE", default_value = "4MiB", value_parser = message_size)]
    default_fetch_size: usize,

    /// Steps in a program
    #[arg(
        long,
        env = "TENSIDE_MAX_STEPS",
        value_name = "COUNT",
        default_value = "65536"
    )]
    max_steps: NonZero<u32>,

    /// A name, in UTF-8
    #[arg(long, env = "TENSIDE_MAX_NAME_SIZE", value_name = "SIZE", default_value = "512", value_parser = size)]
    max_name_size: usize,

    /// Names in a session, and under shared/
    #[arg(
        long,
        env = "TENSIDE_MAX_NAMES",
        value_name = "COUNT",
        default_value = "1000000"
    )]
    max_names: NonZero<usize>,

    /// Open sessions
    #[arg(
        long,
        env = "TENSIDE_MAX_SESSIONS",
        value_name = "COUNT",
        default_value = "10000"
    )]
    max_sessions: NonZero<usize>,

    /// The lease of a session that asks for none [default: 5m, or --max-ttl if that is less]
    #[arg(long, env = "TENSIDE_DEFAULT_TTL", value_name = "TIME", value_parser = time)]
    default_ttl: Option<Duration>,

    /// The longest lease
    #[arg(long, env = "TENSIDE_MAX_TTL", value_name = "TIME", default_value = "24h", value_parser = time)]
    max_ttl: Duration,

    /// How long one program may run
    #[arg(long, env = "TENSIDE_MAX_RUN_TIME", value_name = "TIME", default_value = "5m", value_parser = time)]
    max_run_time: Duration,

    /// How long an upload may stand still, or wait to be resumed
    #[arg(long, env = "TENSIDE_UPLOAD_TTL", value_name = "TIME", default_value = "5m", value_parser = time)]
    upload_ttl: Duration,

    /// Open connections; more are closed at once
    #[arg(
        long,
        env = "TENSIDE_MAX_CONNECTIONS",
        value_name = "COUNT",
        default_value = "1000"
    )]
    max_connections: NonZero<u32>,

    /// Calls at one time on one connection; a client holds more back
    #[arg(
        long,
        env = "TENSIDE_MAX_STREAMS",
        value_name = "COUNT",
        default_value = "256"
    )]
    max_streams: NonZero<u32>,

    /// Calls at one time on the whole server
    #[arg(
        long,
        env = "TENSIDE_MAX_CALLS",
        value_name = "COUNT",
        default_value = "4096"
    )]
    max_calls: NonZero<u32>,

    /// Programs that wait or run in each lane
    #[arg(
        long,
        env = "TENSIDE_MAX_QUEUE",
        value_name = "COUNT",
        default_value = "1024"
    )]
    max_queue: NonZero<u32>,

    /// Large requests and replies in flight [default: two of the largest, or a tenth of --memory-limit if that is more]
    #[arg(long, env = "TENSIDE_MAX_TRANSIT_SIZE", value_name = "SIZE", value_parser = size)]
    max_transit_size: Option<usize>,

    /// How long a message may take to arrive, or to be read
    #[arg(long, env = "TENSIDE_STALL_TIMEOUT", value_name = "TIME", default_value = "1m", value_parser = time)]
    stall_timeout: Duration,
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = text
        .parse::<ByteSize>()
        .ok()
        .and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "a size is above 0 and reads like 512MiB or 2GB".into())
}

fn message_size(text: &str) -> Result<usize, String> {
    Some(size(text)?)
        .filter(|&bytes| bytes < 1 << 31)
        .ok_or_else(|| "a protobuf message is under 2GiB".into())
}

fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero());
    time.ok_or_else(|| "a time is above 0 and reads like 30s, 5m or 2h".into())
}

impl LimitFlags {
    pub(super) fn resolve(&self) -> Result<Limits, Error> {
        let default_ttl = self
            .default_ttl
            .unwrap_or(self.max_ttl.min(Duration::from_secs(300)));
        if default_ttl > self.max_ttl {
            return Err(Error::new("--default-ttl is longer than --max-ttl"));
        }
        let memory_bytes = self
            .memory_limit
            .map_or_else(default_memory_limit, |bytes| Ok(bytes as u64))?;
        let two_messages = 2 * self.max_message_size.max(self.chunk_size) as u64;
        let max_transit_bytes = self
            .max_transit_size
            .map_or(two_messages.max(memory_bytes / 10), |bytes| bytes as u64);
        if max_transit_bytes < two_messages {
            return Err(Error::new(
                "--max-transit-size must be twice --max-message-size and --chunk-size, or more",
            ));
        }
        Ok(Limits {
            memory_bytes,
            session_memory_bytes: self
                .session_memory_limit
                .map_or(memory_bytes, |bytes| memory_bytes.min(bytes as u64)),
            session_gpu_memory_bytes: self
                .session_memory_limit
                .map_or(u64::MAX, |bytes| bytes as u64),
            max_message_bytes: self.max_message_size,
            chunk_bytes: self.chunk_size,
            default_fetch_bytes: self.default_fetch_size.min(self.max_message_size),
            max_steps: self.max_steps.get() as usize,
            max_name_bytes: self.max_name_size,
            max_names: self.max_names.get(),
            max_sessions: self.max_sessions.get(),
            default_ttl,
            max_ttl: self.max_ttl,
            max_run_time: self.max_run_time,
            upload_ttl: self.upload_ttl,
            max_connections: self.max_connections.get() as usize,
            max_streams: self.max_streams.get(),
            max_calls: self.max_calls.get() as usize,
            max_queue: self.max_queue.get() as usize,
            max_transit_bytes,
            // A longer timeout would make no difference, and could overflow an `Instant`.
            stall_timeout: self.stall_timeout.min(Duration::from_secs(u32::MAX.into())),
        })
    }
}
