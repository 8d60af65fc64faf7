//! Sends a span for each call to an OpenTelemetry collector, through `tracing-opentelemetry`.
//!
//! While a call runs, its span is OpenTelemetry's active span, to which any code can add events.

mod environment;
mod exporter;
mod provider;

use std::time::Duration;

use http::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{TracerProvider, get_active_span};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Span, dispatcher};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use self::environment::Environment;
use super::Error;
use super::status::shorten;

/// How long the exit waits for the collector to take the last spans.
const FINAL_EXPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The `tracing` target of calls' spans.
const SPAN_TARGET: &str = "tenside::call";
const MESSAGE_ATTRIBUTE: &str = "tenside.error.message";

/// The standard variables that the server does not follow, and why.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("OTEL_CONFIG_FILE", NO_FILES),
    ("OTEL_EXPERIMENTAL_CONFIG_FILE", NO_FILES),
    ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", NO_TRUNCATION),
    ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", NO_TRUNCATION),
    ("OTEL_LOG_LEVEL", "--log-level sets the level of all logs"),
];
const NO_FILES: &str = "configuration files are not supported";
const NO_TRUNCATION: &str = "the values of attributes are never truncated";

pub(super) struct Traces {
    provider: SdkTracerProvider,
    /// Spans go to a subscriber of their own and not to the process's, which has the logs. So an
    /// embedded server sends spans whatever its host installs, and no log line gets into a span.
    subscriber: Dispatch,
    reads_trace_context: bool,
}

impl Traces {
    /// `None` if no spans are to be sent. `flag` is `--otlp-endpoint`, which overrides the variables
    /// that choose an exporter, an endpoint and a protocol.
    ///
    /// Without the flag, variables that cannot be followed turn traces off and do not stop the start,
    /// since they are often set for a whole pod or cluster.
    pub(super) fn new(flag: Option<&str>, replica: &str) -> Result<Option<Self>, Error> {
        let environment = Environment::of_process();
        let disabled = environment.get("OTEL_SDK_DISABLED");
        if disabled.is_some_and(|disabled| disabled.boolean()) {
            tracing::info!("traces are off, since OTEL_SDK_DISABLED is true");
            return Ok(None);
        }
        warn_of_unsupported(&environment);
        let build = |endpoint: &str| exporter::build(endpoint, &environment);
        let exporter = match flag {
            Some(endpoint) => {
                Some(build(endpoint).map_err(|cause| Error(format!("--otlp-endpoint: {cause}")))?)
            }
            None => exporter::endpoint_from(&environment)
                .and_then(|endpoint| endpoint.as_deref().map(build).transpose())
                .unwrap_or_else(|cause| {
                    tracing::warn!("traces are off: {cause}");
                    None
                }),
        };
        Ok(exporter.map(|exporter| {
            let provider = provider::build(exporter, replica, &environment);
            Self {
                subscriber: span_subscriber(&provider),
                provider,
                reads_trace_context: reads_trace_context(&environment),
            }
        }))
    }

    /// Creates a call's span, which continues the trace in its headers if they have one.
    pub(super) fn span(
        &self,
        service: &'static str,
        method: &'static str,
        headers: &HeaderMap,
    ) -> Span {
        let span = dispatcher::with_default(&self.subscriber, || {
            tracing::info_span!(
                target: SPAN_TARGET,
                parent: None,
                "call",
                otel.name = format_args!("{service}/{method}"),
                otel.kind = "server",
                otel.status_description = Empty,
                rpc.system = "grpc",
                rpc.service = service,
                rpc.method = method,
                rpc.grpc.status_code = Empty,
                tenside.reason = Empty,
            )
        });
        if self.reads_trace_context {
            let propagator = TraceContextPropagator::new();
            let parent = propagator.extract_with_context(&Context::new(), &Headers(headers));
            // This fails only for a span that is disabled or has been entered.
            let _ = span.set_parent(parent);
        }
        span
    }

    /// Sends the spans that are still queued.
    pub(super) async fn finish(&self) {
        let provider = self.provider.clone();
        let sent = tokio::task::spawn_blocking(move || {
            provider.shutdown_with_timeout(FINAL_EXPORT_TIMEOUT)
        });
        if let Ok(Err(cause)) = sent.await {
            tracing::warn!(?cause, "the last spans were not sent");
        }
    }
}

fn span_subscriber(provider: &SdkTracerProvider) -> Dispatch {
    let layer = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("tenside"))
        .with_location(false)
        .with_target(false)
        .with_threads(false)
        .with_tracked_inactivity(false);
    let only_calls = Targets::new().with_target(SPAN_TARGET, LevelFilter::INFO);
    Dispatch::new(tracing_subscriber::registry().with(layer).with(only_calls))
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

/// Puts the message of a run's error, which ends the call, on the call's span.
pub(super) fn record_failed_run(error: &tenside_core::error::Error) {
    get_active_span(|span| {
        if span.is_recording() {
            span.set_attribute(KeyValue::new(MESSAGE_ATTRIBUTE, shorten(&error.message)));
        }
    });
}

/// Adds an event for a failed run after which its stream continues.
pub(super) fn add_failed_run_event(error: &tenside_core::error::Error) {
    get_active_span(|span| {
        if span.is_recording() {
            let attributes = vec![
                KeyValue::new("tenside.reason", error.reason.as_str()),
                KeyValue::new(MESSAGE_ATTRIBUTE, shorten(&error.message)),
            ];
            span.add_event("tenside.failed_run", attributes);
        }
    });
}

/// Baggage needs no work, since the server makes no calls to which it could pass it on.
fn reads_trace_context(environment: &Environment) -> bool {
    let propagators = environment.get("OTEL_PROPAGATORS");
    propagators
        .and_then(|list| list.keywords(&["tracecontext", "baggage", "none"]))
        .is_none_or(|names| names.contains(&"tracecontext"))
}

fn warn_of_unsupported(environment: &Environment) {
    for (name, why) in UNSUPPORTED {
        if let Some(variable) = environment.get(name) {
            variable.ignore(why);
        }
    }
    for (name, why) in [
        (
            "OTEL_METRICS_EXPORTER",
            "metrics are served on --monitor-listen",
        ),
        ("OTEL_LOGS_EXPORTER", "logs go to standard error"),
    ] {
        if let Some(variable) = environment.get(name)
            && !variable.value.eq_ignore_ascii_case("none")
        {
            variable.ignore(why);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As for an embedded server, this process has installed no subscriber.
    #[test]
    fn a_span_is_active_while_entered_and_continues_its_callers_trace() {
        let provider = SdkTracerProvider::builder().build();
        let traces = Traces {
            subscriber: span_subscriber(&provider),
            provider,
            reads_trace_context: true,
        };
        let trace_id = "0af7651916cd43dd8448eb211c80319d";
        let parent = format!("00-{trace_id}-b7ad6b7169203332-01");
        let mut headers = HeaderMap::new();
        headers.insert("traceparent", parent.parse().unwrap());
        let active_trace = || get_active_span(|span| span.span_context().trace_id().to_string());
        let span = traces.span("tenside.v1.TensorService", "Run", &headers);
        assert_eq!(span.in_scope(active_trace), trace_id);
        assert_ne!(active_trace(), trace_id);
    }
}
