//! Sends a span for each call to an OpenTelemetry collector.

use std::collections::HashMap;
use std::time::Duration;

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};
use tonic::transport::ClientTlsConfig;

use super::Error;
use super::service::SERVICE_NAME;

/// How long a collector may put off the exit.
const LAST_EXPORT: Duration = Duration::from_secs(2);

pub(super) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    pub(super) fn new(endpoint: &str, replica: &str) -> Result<Self, Error> {
        let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint);
        if endpoint.starts_with("https://") {
            exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
        }
        let exporter = exporter
            .build()
            .map_err(|cause| Error(format!("--otlp-endpoint: {cause}")))?;
        let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "tenside".into());
        let resource = Resource::builder()
            .with_service_name(name)
            .with_attributes([
                KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
                KeyValue::new("service.instance.id", replica.to_owned()),
            ]);
        let provider = SdkTracerProvider::builder().with_resource(resource.build());
        let provider = provider.with_batch_exporter(exporter).build();
        let tracer = provider.tracer("tenside");
        Ok(Self { provider, tracer })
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
