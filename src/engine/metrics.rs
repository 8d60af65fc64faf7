//! The server's Prometheus metrics. docs/monitoring.md lists them, and a name never changes.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder,
};
use tenside_core::backend::Backend;
use tenside_graph::Transfers;

use super::Engine;
use super::program_metrics::ProgramMetrics;

const BUCKET_SECONDS: [f64; 19] = [
    5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0,
    10.0, 60.0, 300.0,
];

const BUCKET_CALLS: [f64; 6] = [2.0, 4.0, 8.0, 16.0, 32.0, 64.0];

/// A gauge that counts the guards which it has handed out and which are still alive.
pub(crate) struct LiveCount(IntGauge);

/// Adds one to a gauge until it drops.
pub(crate) struct GaugeHold(IntGauge);

impl LiveCount {
    pub(crate) fn hold(&self) -> GaugeHold {
        self.0.inc();
        GaugeHold(self.0.clone())
    }
}

impl Drop for GaugeHold {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) calls: IntCounterVec,
    pub(crate) call_seconds: HistogramVec,
    pub(crate) calls_in_flight: LiveCount,
    pub(crate) connections: LiveCount,
    pub(crate) refused_connections: IntCounter,
    pub(crate) received_bytes: IntCounter,
    pub(crate) sent_bytes: IntCounter,
    pub(super) queue_seconds: HistogramVec,
    pub(super) store_seconds: HistogramVec,
    pub(super) batch_calls: Histogram,
    pub(super) programs: ProgramMetrics,
    transfers: IntCounterVec,
    transfer_bytes: IntCounterVec,
    // The gauges below are set each time the metrics are scraped.
    memory_used: IntGaugeVec,
    memory_limit: IntGaugeVec,
    memory_mapped: IntGauge,
    memory_overhead: IntGauge,
    transit: IntGauge,
    sessions: IntGauge,
    staleness: Gauge,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<M>) -> M {
    let added =
        made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric));
    added.expect("the names below are valid, and differ")
}

impl Metrics {
    pub(super) fn new() -> Self {
        let registry = Registry::new();
        let about = |name: &str, help: &str| Opts::new(name, help).namespace("tenside");
        let counter = |name, help| register(&registry, IntCounter::with_opts(about(name, help)));
        let gauge = |name, help| register(&registry, IntGauge::with_opts(about(name, help)));
        let gauges =
            |name, help, label| register(&registry, IntGaugeVec::new(about(name, help), &[label]));
        let counters = |name, help, label| {
            register(&registry, IntCounterVec::new(about(name, help), &[label]))
        };
        let times = |name, help, label| {
            let options = HistogramOpts::from(about(name, help)).buckets(BUCKET_SECONDS.into());
            register(&registry, HistogramVec::new(options, &[label]))
        };
        let build = gauges(
            "build_info",
            "Is 1, and names the server's version.",
            "version",
        );
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let calls = about(
            "calls_total",
            "Calls that have ended. The method is one of Tenside's or KServe's, health or other.",
        );
        let batches = about(
            "batch_size",
            "How many calls each finished batch had. A call that ran alone is not counted.",
        );
        let batches = HistogramOpts::from(batches).buckets(BUCKET_CALLS.into());
        let staleness = about(
            "store_staleness_seconds",
            "How long ago a replica last knew that it had every commit. It stays under a second while all is well.",
        );
        let sizes = about(
            "program_batch_size",
            "How many calls each run of a program ran among.",
        );
        let sizes = HistogramOpts::from(sizes).buckets([&[1.0][..], &BUCKET_CALLS].concat());
        let failures = about("program_failures_total", "Runs of a program that failed.");
        let programs = ProgramMetrics::new(
            [
                times(
                    "program_duration_seconds",
                    "How long each run of a program took.",
                    "program",
                ),
                times(
                    "program_queue_seconds",
                    "How long each run of a program waited for a batch or a thread.",
                    "program",
                ),
                register(&registry, HistogramVec::new(sizes, &["program"])),
            ],
            register(
                &registry,
                IntCounterVec::new(failures, &["program", "reason"]),
            ),
        );
        let metrics = Self {
            programs,
            batch_calls: register(&registry, Histogram::with_opts(batches)),
            transfers: counters(
                "gpu_transfers_total",
                "Tensors that runs copied to or from a GPU, with their inputs and fetched results.",
                "direction",
            ),
            transfer_bytes: counters(
                "gpu_transfer_bytes_total",
                "Bytes that runs copied to or from a GPU.",
                "direction",
            ),
            calls: register(
                &registry,
                IntCounterVec::new(calls, &["method", "code", "reason"]),
            ),
            call_seconds: times(
                "call_duration_seconds",
                "From a call's headers to its status. A stream is one call.",
                "method",
            ),
            calls_in_flight: LiveCount(gauge("calls_in_flight", "Calls that have not ended.")),
            connections: LiveCount(gauge("connections", "Open connections.")),
            refused_connections: counter(
                "refused_connections_total",
                "Connections refused because of --max-connections or a lack of memory.",
            ),
            received_bytes: counter("received_bytes_total", "Bytes of requests."),
            sent_bytes: counter("sent_bytes_total", "Bytes of replies."),
            queue_seconds: times(
                "queue_delay_seconds",
                "How long work waited for a thread.",
                "lane",
            ),
            store_seconds: times(
                "store_commit_duration_seconds",
                "How long the store took to make a group of commits durable. The outcome is ok, failed, or conflict if another replica wrote first.",
                "outcome",
            ),
            memory_used: gauges("memory_used_bytes", "Bytes reserved on a device.", "device"),
            memory_limit: gauges(
                "memory_limit_bytes",
                "The server's limit on a device.",
                "device",
            ),
            memory_mapped: gauge(
                "memory_mapped_bytes",
                "Bytes of mapped files, which count against no limit.",
            ),
            memory_overhead: gauge(
                "memory_overhead_bytes",
                "Bytes that the heap holds beyond what is reserved. They count against the memory limit too.",
            ),
            transit: gauge(
                "transit_bytes",
                "Bytes of requests and replies that count against --max-transit-size.",
            ),
            sessions: gauge("sessions", "Open sessions."),
            staleness: register(&registry, Gauge::with_opts(staleness)),
            registry,
        };
        // A counter with labels is reported only once it has been used.
        metrics.count_transfers(Transfers::default());
        metrics
    }

    pub(super) fn count_transfers(&self, all: Transfers) {
        for (direction, traffic) in [("to_gpu", all.to_gpu), ("from_gpu", all.from_gpu)] {
            self.transfers
                .with_label_values(&[direction])
                .inc_by(traffic.tensors);
            self.transfer_bytes
                .with_label_values(&[direction])
                .inc_by(traffic.bytes);
        }
    }
}

impl Engine {
    /// Returns the current metrics in Prometheus's text format.
    pub(crate) fn report_metrics(&self) -> String {
        let metrics = &self.metrics;
        let to_gauge = |value: u64| value.try_into().unwrap_or(i64::MAX);
        let gpus = self.devices.open_gpus();
        for backend in gpus
            .iter()
            .map(|gpu| &**gpu)
            .chain([&*self.devices.cpu as &dyn Backend])
        {
            let device = [backend.device().to_string()];
            let budget = backend.budget();
            metrics
                .memory_used
                .with_label_values(&device)
                .set(to_gauge(budget.used()));
            metrics
                .memory_limit
                .with_label_values(&device)
                .set(to_gauge(budget.limit()));
        }
        metrics
            .memory_mapped
            .set(to_gauge(self.pool.mapped_bytes()));
        metrics
            .memory_overhead
            .set(to_gauge(self.arena.budget.overhead()));
        metrics.transit.set(to_gauge(self.transit.used()));
        metrics.sessions.set(to_gauge(self.session_count() as u64));
        if let Some(replication) = self.replication.get() {
            metrics.staleness.set(replication.staleness().as_secs_f64());
        }
        let text = TextEncoder::new().encode_to_string(&metrics.registry.gather());
        text.expect("gathering leaves out a family with no metrics")
    }
}
