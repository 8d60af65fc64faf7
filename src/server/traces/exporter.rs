//! Decides whether spans are sent and where, and builds their exporter.
//!
//! The SDK reads the variable for compression. The others are read here, because the SDK ignores
//! those for certificates, lets an empty `_TRACES_HEADERS` hide `_HEADERS`, and takes a timeout of
//! 0 literally.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithExportConfig, WithTonicConfig,
};
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::environment::{Environment, Variable};

const DEFAULT_ENDPOINT: &str = "http://localhost:4317";
const DEFAULT_BATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// The collector that the variables name. `None` if they ask for no traces, and an error if they ask
/// for what the server cannot do.
pub(super) fn endpoint_from(environment: &Environment) -> Result<Option<String>, String> {
    let exporters = environment
        .get("OTEL_TRACES_EXPORTER")
        .and_then(|variable| variable.keywords(&["otlp", "none", "zipkin", "console", "logging"]));
    if let Some(exporters) = &exporters {
        for other in exporters
            .iter()
            .filter(|name| !["otlp", "none"].contains(name))
        {
            tracing::warn!("ignoring {other:?} in OTEL_TRACES_EXPORTER: only otlp is supported");
        }
        if exporters.contains(&"none") || !exporters.contains(&"otlp") {
            return Ok(None);
        }
    }
    let endpoint = match environment.exporter_option("ENDPOINT", Some) {
        Some(variable) => with_scheme(variable, environment)?,
        None if exporters.is_some() => DEFAULT_ENDPOINT.to_owned(),
        None => return Ok(None),
    };
    let protocol = environment.exporter_option("PROTOCOL", |variable| {
        let protocol = variable.keyword(&["grpc", "http/protobuf", "http/json"])?;
        Some((variable.name, protocol))
    });
    match protocol {
        Some((_, "grpc")) => {}
        Some((name, other)) => {
            return Err(format!("{name} is {other}, and only grpc is supported"));
        }
        None if has_http_port(&endpoint) => {
            tracing::warn!("spans are sent over gRPC, and 4318 is usually a collector's HTTP port");
        }
        None => {}
    }
    Ok(Some(endpoint))
}

fn has_http_port(endpoint: &str) -> bool {
    let uri = endpoint.parse::<http::Uri>();
    uri.is_ok_and(|uri| uri.port_u16() == Some(4318))
}

fn with_scheme(endpoint: Variable<'_>, environment: &Environment) -> Result<String, String> {
    let Variable { name, value } = endpoint;
    if value.starts_with("unix:") {
        return Ok(value.to_owned());
    }
    let is_insecure = || environment.exporter_option("INSECURE", |flag| Some(flag.boolean()));
    let url = match value.split_once("://") {
        Some((scheme, rest)) => format!("{}://{rest}", scheme.to_ascii_lowercase()),
        None if is_insecure() == Some(true) => format!("http://{value}"),
        None => format!("https://{value}"),
    };
    let is_valid = url
        .parse::<http::Uri>()
        .is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    match is_valid {
        true => Ok(url),
        false => Err(format!("{name} must read like {DEFAULT_ENDPOINT}")),
    }
}

pub(super) fn build(endpoint: &str, environment: &Environment) -> Result<SpanExporter, String> {
    let headers = environment.exporter_option("HEADERS", |variable| Some(headers(variable)));
    let mut builder = SpanExporter::builder()
        .with_tonic()
        .with_endpoint(endpoint)
        .with_timeout(timeout(environment))
        .with_metadata(MetadataMap::from_headers(headers.unwrap_or_default()));
    if endpoint.starts_with("https://") {
        builder = builder.with_tls_config(tls(environment)?);
    }
    builder.build().map_err(|cause| cause.to_string())
}

/// The exporter's timeout and the batch processor's both limit one export, so the shorter applies.
fn timeout(environment: &Environment) -> Duration {
    let of_exporter = environment.exporter_option("TIMEOUT", Variable::timeout);
    let of_batch = environment.get("OTEL_BSP_EXPORT_TIMEOUT");
    let of_batch = of_batch.and_then(Variable::timeout);
    Duration::min(
        of_exporter.unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT),
        of_batch.unwrap_or(DEFAULT_BATCH_TIMEOUT),
    )
}

fn headers(variable: Variable<'_>) -> HeaderMap {
    let header = |(name, value): (String, String)| {
        let name = HeaderName::try_from(name).ok()?;
        Some((name, HeaderValue::try_from(value).ok()?))
    };
    let mut headers = HeaderMap::new();
    for (place, pair) in (1..).zip(variable.pairs()) {
        match pair.and_then(header) {
            Some((name, value)) => drop(headers.append(name, value)),
            None => {
                let name = variable.name;
                tracing::warn!("ignoring item {place} of {name}: a header reads like name=value");
            }
        }
    }
    headers
}

fn tls(environment: &Environment) -> Result<ClientTlsConfig, String> {
    let read_file = |option| {
        let read = |Variable { name, value }| {
            let contents = std::fs::read(value);
            Some(contents.map_err(|cause| format!("cannot read {name}, {value:?}: {cause}")))
        };
        environment.exporter_option(option, read).transpose()
    };
    let config = match read_file("CERTIFICATE")? {
        Some(authority) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    match (read_file("CLIENT_CERTIFICATE")?, read_file("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Ok(config.identity(Identity::from_pem(certificate, key))),
        (None, None) => Ok(config),
        _ => Err("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY go together".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::environment::environment;
    use super::*;

    #[test]
    fn the_endpoint_follows_the_specification() {
        let general = "EXPORTER_OTLP_ENDPOINT";
        for (words, expected) in [
            (String::new(), None),
            ("TRACES_EXPORTER=OTLP".into(), Some(DEFAULT_ENDPOINT)),
            ("TRACES_EXPORTER=nonsense".into(), None),
            (format!("{general}=a:1"), Some("https://a:1")),
            (
                format!("{general}=a:1 EXPORTER_OTLP_INSECURE=True"),
                Some("http://a:1"),
            ),
            (
                format!("{general}=HTTPS://a EXPORTER_OTLP_INSECURE=true"),
                Some("https://a"),
            ),
            (format!("{general}=unix:///a"), Some("unix:///a")),
            (
                format!("{general}=a EXPORTER_OTLP_TRACES_ENDPOINT=b"),
                Some("https://b"),
            ),
            (
                format!("{general}=a EXPORTER_OTLP_PROTOCOL=nonsense"),
                Some("https://a"),
            ),
            (
                format!("{general}=a TRACES_EXPORTER=nonsense"),
                Some("https://a"),
            ),
            (
                format!("{general}=a TRACES_EXPORTER=zipkin,otlp"),
                Some("https://a"),
            ),
            (format!("{general}=a TRACES_EXPORTER=zipkin"), None),
        ] {
            let found = endpoint_from(&environment(&words)).unwrap();
            assert_eq!(found.as_deref(), expected, "{words}");
        }
    }

    #[test]
    fn only_port_4318_itself_looks_like_http() {
        assert!(has_http_port("http://collector:4318/"));
        assert!(!has_http_port("http://collector:43181"));
        assert!(!has_http_port("http://[::4318]:4317"));
    }

    #[test]
    fn the_shorter_timeout_holds() {
        for (words, seconds) in [
            ("", 10),
            ("BSP_EXPORT_TIMEOUT=2000", 2),
            ("EXPORTER_OTLP_TIMEOUT=0", 30),
            ("EXPORTER_OTLP_TIMEOUT=60000 BSP_EXPORT_TIMEOUT=0", 60),
        ] {
            assert_eq!(timeout(&environment(words)).as_secs(), seconds, "{words}");
        }
    }
}
