//! Sends a span for each call to an OpenTelemetry collector.

mod environment;
mod exporter;
mod provider;

use std::collections::HashMap;
use std::time::Duration;

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};

use self::environment::Environment;
use super::Error;
use super::service::SERVICE_NAME;

/// How long a collector may put off the exit.
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// The standard variables that the server does not follow, and why.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("OTEL_CONFIG_FILE", NO_FILES),
    ("OTEL_EXPERIMENTAL_CONFIG_FILE", NO_FILES),
    ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", NO_CUTS),
    ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", NO_CUTS),
    ("OTEL_LOG_LEVEL", "--log-level sets the level of all logs"),
];
const NO_FILES: &str = "configuration files are not supported";
const NO_CUTS: &str = "the values of attributes are never cut short";

pub(super) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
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
                tracer: provider.tracer("tenside"),
                provider,
                reads_trace_context: reads_trace_context(&environment),
            }
        }))
    }

    /// Continues the trace that the headers name, if they name one.
    pub(super) fn start(&self, method: &'static str, headers: &HeaderMap) -> Span {
        let text = |name: &str| {
            Some((
                name.to_owned(),
                headers.get(name)?.to_str().ok()?.to_owned(),
            ))
        };
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"]
            .into_iter()
            .filter(|_| self.reads_trace_context)
            .filter_map(text)
            .collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let attributes = [
            KeyValue::new("rpc.system", "grpc"),
            KeyValue::new("rpc.service", SERVICE_NAME),
            KeyValue::new("rpc.method", method),
        ];
        let span = self.tracer.span_builder(format!("{SERVICE_NAME}/{method}"));
        span.with_kind(SpanKind::Server)
            .with_attributes(attributes)
            .start_with_context(&self.tracer, &parent)
    }

    pub(super) async fn finish(&self) {
        let provider = self.provider.clone();
        let sent = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(LAST_EXPORT));
        if let Ok(Err(cause)) = sent.await {
            tracing::warn!(?cause, "the last spans were not sent");
        }
    }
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
