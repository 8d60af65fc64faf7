//! Builds the tracer provider: its resource, sampler, limits and batching.
//!
//! The SDK handles the limit on a span's events. It reads the variables below too, but departs from
//! the specification: it does not percent-decode attributes, lets them override
//! `OTEL_SERVICE_NAME`, matches a sampler's name case-sensitively, and accepts numbers out of
//! range.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use opentelemetry_sdk::trace::{
    BatchConfig, BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider,
};
use tracing::subscriber::{NoSubscriber, with_default};

use super::environment::{Environment, Variable};

const SAMPLERS: [&str; 6] = [
    "always_on",
    "always_off",
    "traceidratio",
    "parentbased_always_on",
    "parentbased_always_off",
    "parentbased_traceidratio",
];

const DEFAULT_DELAY: Duration = Duration::from_secs(5);
/// With no delay at all, the SDK's thread would spin.
const MIN_DELAY: Duration = Duration::from_millis(1);
const DEFAULT_QUEUE_SIZE: usize = 2048;
const DEFAULT_BATCH_SIZE: usize = 512;
/// The SDK allocates the whole queue at the start.
const MAX_QUEUE_SIZE: usize = 1 << 16;

pub(super) fn build(
    exporter: SpanExporter,
    replica: &str,
    environment: &Environment,
) -> SdkTracerProvider {
    let batches = BatchSpanProcessor::builder(exporter).with_batch_config(batching(environment));
    // The SDK would warn about its own reading of the sampler, which is not used.
    let mut builder = with_default(NoSubscriber::new(), SdkTracerProvider::builder)
        .with_resource(resource(replica, environment))
        .with_sampler(sampler(environment))
        .with_span_processor(batches.build());
    let max_attributes = [
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
        "OTEL_ATTRIBUTE_COUNT_LIMIT",
    ]
    .into_iter()
    .find_map(|name| environment.get(name)?.number(0..=u32::MAX));
    if let Some(max_attributes) = max_attributes {
        builder = builder.with_max_attributes_per_span(max_attributes);
    }
    builder.build()
}

/// Each source of attributes overrides those before it.
fn resource(replica: &str, environment: &Environment) -> Resource {
    let attributes = environment.get("OTEL_RESOURCE_ATTRIBUTES");
    let name = environment.get("OTEL_SERVICE_NAME");
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes([
            KeyValue::new("service.name", "tenside"),
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", replica.to_owned()),
        ])
        .with_attributes(attributes.map(resource_attributes).unwrap_or_default())
        .with_attributes(name.map(|name| KeyValue::new("service.name", name.value.to_owned())))
        .build()
}

/// One malformed item discards them all, as the specification asks.
fn resource_attributes(variable: Variable<'_>) -> Vec<KeyValue> {
    let attribute = |(key, value)| KeyValue::new(key, value);
    let attributes: Option<_> = variable.pairs().map(|pair| pair.map(attribute)).collect();
    attributes.unwrap_or_else(|| {
        variable.ignore("it must read like key=value,key=value");
        Vec::new()
    })
}

fn sampler(environment: &Environment) -> Sampler {
    let name = environment.get("OTEL_TRACES_SAMPLER");
    let name = name.and_then(|name| name.keyword(&SAMPLERS));
    let name = name.unwrap_or("parentbased_always_on");
    let root = match name.trim_start_matches("parentbased_") {
        "always_on" => Sampler::AlwaysOn,
        "always_off" => Sampler::AlwaysOff,
        _ => {
            let ratio = environment.get("OTEL_TRACES_SAMPLER_ARG");
            let ratio = ratio.and_then(|ratio| ratio.number(0.0..=1.0));
            Sampler::TraceIdRatioBased(ratio.unwrap_or(1.0))
        }
    };
    match name.starts_with("parentbased_") {
        true => Sampler::ParentBased(Box::new(root)),
        false => root,
    }
}

fn batching(environment: &Environment) -> BatchConfig {
    let size = |name| environment.get(name)?.number(1..=MAX_QUEUE_SIZE);
    let queue_size = size("OTEL_BSP_MAX_QUEUE_SIZE").unwrap_or(DEFAULT_QUEUE_SIZE);
    let batch_size = size("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").unwrap_or(DEFAULT_BATCH_SIZE);
    let delay = environment.get("OTEL_BSP_SCHEDULE_DELAY");
    let delay = delay.and_then(Variable::duration).unwrap_or(DEFAULT_DELAY);
    BatchConfigBuilder::default()
        .with_max_queue_size(queue_size)
        .with_max_export_batch_size(batch_size.min(queue_size))
        .with_scheduled_delay(delay.max(MIN_DELAY))
        .build()
}
