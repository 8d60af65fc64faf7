//! `tenside serve`

use std::io::Write;

use tenside_core::memory::measure_heap;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::Outcome;
use crate::server::{Config, Flags, Server};

/// On Linux and on macOS.
const SIGXFSZ: i32 = 25;

#[derive(clap::Args)]
#[command(after_help = "\
Traces follow OpenTelemetry's variables. Each OTEL_EXPORTER_OTLP_ one also has a form with _TRACES_,
which wins, and --otlp-endpoint overrides the exporter, the endpoint and the protocol.
  OTEL_SDK_DISABLED, OTEL_TRACES_EXPORTER (otlp or none), OTEL_SERVICE_NAME, OTEL_RESOURCE_ATTRIBUTES
  OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL (only grpc), _HEADERS, _COMPRESSION, _TIMEOUT, _INSECURE,
    _CERTIFICATE, _CLIENT_CERTIFICATE and _CLIENT_KEY
  OTEL_BSP_SCHEDULE_DELAY, _EXPORT_TIMEOUT, _MAX_QUEUE_SIZE and _MAX_EXPORT_BATCH_SIZE (up to 65536)
  OTEL_TRACES_SAMPLER (always_on, always_off or traceidratio, each also after parentbased_), and its _ARG
  OTEL_PROPAGATORS (tracecontext, baggage or none)
  OTEL_ATTRIBUTE_COUNT_LIMIT, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT, OTEL_SPAN_EVENT_COUNT_LIMIT
A value that cannot be used is logged as a warning, and counts as unset. Another exporter or protocol,
a malformed endpoint or an unreadable certificate turns traces off. With --otlp-endpoint, an unreadable
certificate stops the server from starting.

Examples:
  tenside serve
  tenside serve --listen unix:///run/tenside.sock --memory-limit 8GiB --threads 2
  tenside serve --model embed=./all-MiniLM-L6-v2
  tenside serve --volume models=/models --preload preload.json")]
pub(super) struct Serve {
    /// off, error, warn, info, debug or trace; logs go to standard error
    #[arg(
        long,
        env = "TENSIDE_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LevelFilter,

    /// Lines for people, or a JSON object each
    #[arg(
        long,
        env = "TENSIDE_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Serve {
    pub(super) async fn execute(self) -> Outcome {
        measure_heap();
        // Other crates log at most warnings, because their debug logs hold headers, and so session
        // ids.
        let levels = Targets::new()
            .with_default(self.log_level.min(LevelFilter::WARN))
            .with_target("tenside", self.log_level);
        let logs = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let logs = match self.log_format {
            LogFormat::Text => logs.boxed(),
            LogFormat::Json => logs.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry()
            .with(logs)
            .with(levels)
            .init();
        std::panic::set_hook(Box::new(
            |panic| tracing::error!(panic = ?panic.to_string(), "a thread panicked, which is a bug"),
        ));

        // With a handler, a write past the limit on a file's size fails, and does not kill the server.
        let _file_too_large = signal(SignalKind::from_raw(SIGXFSZ))?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut shutdown = std::pin::pin!(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        let server = tokio::select! {
            server = Server::bind(Config(self.flags)) => server?,
            () = &mut shutdown => return Ok(()),
        };
        for address in server.addresses() {
            writeln!(std::io::stdout(), "listening on {address}")?;
        }
        if let Some(address) = server.monitor_address() {
            writeln!(std::io::stdout(), "monitoring on {address}")?;
        }
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");
        Ok(server.serve(shutdown).await?)
    }
}
