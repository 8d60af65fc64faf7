//! The server's flags, each of which is also a variable.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Parser;
use sysinfo::{
    MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

use super::Error;
use crate::arena::Limits;
use crate::backend::cpu::InstructionSet;
use crate::engine::{Settings, VolumeSpec};
use crate::tensor::Device;

/// A server's settings.
#[derive(Debug)]
pub struct Config(pub(crate) Flags);

impl Config {
    /// Reads the flags of `tenside serve`, such as `--memory-limit=8GiB`. One that is not given
    /// comes from its `TENSIDE_*` variable or its default.
    pub fn from_flags(flags: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Error> {
        let words = std::iter::once("serve".into()).chain(flags.into_iter().map(Into::into));
        Flags::try_parse_from::<_, OsString>(words)
            .map(Self)
            .map_err(Error::new)
    }
}

#[derive(Debug, Parser)]
pub(crate) struct Flags {
    /// HOST:PORT or unix://PATH; may be repeated, or be a list with commas
    #[arg(
        long,
        env = "TENSIDE_LISTEN",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:50051",
        value_delimiter = ','
    )]
    pub(super) listen: Vec<String>,

    /// A folder for Load and Save, read-only unless marked; may be repeated, or be a list with semicolons
    #[arg(
        long,
        env = "TENSIDE_VOLUME",
        value_name = "NAME=PATH[,rw|,mmap]",
        value_delimiter = ';'
    )]
    volume: Vec<VolumeSpec>,

    /// A JSON file of weights and programs to put under shared/ before listening; may be repeated, or be a list with semicolons
    #[arg(
        long,
        env = "TENSIDE_PRELOAD",
        value_name = "FILE",
        value_delimiter = ';'
    )]
    pub(super) preload: Vec<PathBuf>,

    /// Where tensors go when neither the call nor the session says, such as cuda:0
    #[arg(long, env = "TENSIDE_DEVICE", default_value = "cpu")]
    device: Device,

    /// Threads for CPU kernels [default: the cores that this process may use]
    #[arg(long, env = "TENSIDE_THREADS", value_name = "COUNT")]
    threads: Option<NonZero<u16>>,

    /// The most capable instructions that CPU kernels may use
    #[arg(
        long,
        env = "TENSIDE_MAX_INSTRUCTION_SET",
        value_name = "SET",
        default_value = "avx512"
    )]
    max_instruction_set: InstructionSet,

    /// The first part of session ids [default: the host's name]
    #[arg(long, env = "TENSIDE_REPLICA", value_name = "NAME", value_parser = replica)]
    replica: Option<String>,

    /// How long running calls may take after SIGTERM
    #[arg(long, env = "TENSIDE_SHUTDOWN_GRACE", value_name = "TIME", default_value = "25s", value_parser = humantime::parse_duration)]
    pub(super) shutdown_grace: Duration,

    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// For the whole server [default: 80% of the cgroup's limit, else of the machine's memory]
    #[arg(long, env = "TENSIDE_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,

    /// For the whole server on each GPU [default: 80% of what is free there when it is first used]
    #[arg(long, env = "TENSIDE_DEVICE_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    device_memory_limit: Option<usize>,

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

fn is_replica_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_".contains(character)
}

fn replica(text: &str) -> Result<String, &'static str> {
    let fits = (1..=63).contains(&text.len()) && text.chars().all(is_replica_character);
    fits.then(|| text.into())
        .ok_or("a replica's name is 1 to 63 ASCII letters, digits, - and _")
}

fn default_replica() -> String {
    let host = System::host_name().unwrap_or_default();
    let label = host
        .split(|character| !is_replica_character(character))
        .next();
    label
        .and_then(|label| replica(label).ok())
        .unwrap_or_else(|| "tenside".into())
}

fn default_memory_limit() -> Result<u64, Error> {
    let unknown = |cause| {
        Error(format!(
            "cannot tell how much memory there is ({cause}); give --memory-limit"
        ))
    };
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(memory).map_err(unknown)?;
    let own = Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing(),
    );
    // The first is a container's limit, and the second that of a service within it or on a host.
    let cgroups = [
        system.cgroup_limits(),
        system.process(own).and_then(Process::cgroup_limits),
    ];
    let limits = cgroups
        .into_iter()
        .flatten()
        .map(|limits| limits.total_memory);
    Ok(limits.fold(system.total_memory(), u64::min) / 5 * 4)
}

impl Flags {
    pub(super) fn settings(&self) -> Result<Settings, Error> {
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Settings {
            replica: self.replica.clone().unwrap_or_else(default_replica),
            limits: self.limits.resolve()?,
            threads: self
                .threads
                .map_or_else(cores, |threads| threads.get().into()),
            max_instruction_set: self.max_instruction_set,
            device: self.device,
            device_memory_bytes: self.limits.device_memory_limit.map(|bytes| bytes as u64),
            volumes: self.volume.clone(),
        })
    }
}

impl LimitFlags {
    fn resolve(&self) -> Result<Limits, Error> {
        let default_ttl = self
            .default_ttl
            .unwrap_or(self.max_ttl.min(Duration::from_secs(300)));
        if default_ttl > self.max_ttl {
            return Err(Error::new("--default-ttl is longer than --max-ttl"));
        }
        let memory_bytes = self
            .memory_limit
            .map_or_else(default_memory_limit, |bytes| Ok(bytes as u64))?;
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
        })
    }
}
