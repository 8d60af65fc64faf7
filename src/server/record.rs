//! What is noted of a call: its metrics, its span and a line of the log. Nothing that the caller wrote
//! goes into them, apart from its trace's ids.

use std::sync::Arc;
use std::time::Instant;

use http::{HeaderMap, HeaderValue};
use opentelemetry::KeyValue;
use opentelemetry::trace::{Span as _, Status as SpanStatus};
use opentelemetry_sdk::trace::Span;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Code, Status};

use crate::engine::{Engine, GaugeHold};
use crate::proto::REASON_TRAILER;

/// By number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// Is written as it drops. A call that has no status by then was cancelled.
pub(super) struct Record {
    engine: Arc<Engine>,
    method: &'static str,
    started: Instant,
    span: Option<Span>,
    code: Code,
    reason: Option<HeaderValue>,
    /// Among the calls that may be in flight.
    pub(super) place: Option<OwnedSemaphorePermit>,
    _in_flight: GaugeHold,
}

impl Record {
    pub(super) fn new(engine: Arc<Engine>, method: &'static str, span: Option<Span>) -> Self {
        Self {
            _in_flight: engine.metrics.calls_in_flight.hold(),
            engine,
            method,
            started: Instant::now(),
            span,
            code: Code::Cancelled,
            reason: None,
            place: None,
        }
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// From a reply's headers or trailers, whichever has it.
    pub(super) fn note_status(&mut self, headers: &HeaderMap) {
        if let Some(code) = headers.get(Status::GRPC_STATUS) {
            self.code = Code::from_bytes(code.as_bytes());
            self.reason = headers.get(REASON_TRAILER).cloned();
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (method, code) = (self.method, CODES[self.code as usize]);
        let reason = self
            .reason
            .as_ref()
            .and_then(|reason| reason.to_str().ok())
            .unwrap_or_default();
        let (metrics, seconds) = (&self.engine.metrics, self.started.elapsed().as_secs_f64());
        metrics
            .calls
            .with_label_values(&[method, code, reason])
            .inc();
        metrics
            .call_seconds
            .with_label_values(&[method])
            .observe(seconds);
        let trace_id = self
            .span
            .as_ref()
            .map(|span| tracing::field::display(span.span_context().trace_id()));
        tracing::debug!(method, code, reason, seconds, trace_id, "a call ended");

        let Some(span) = &mut self.span else { return };
        span.set_attribute(KeyValue::new("rpc.grpc.status_code", self.code as i64));
        if !reason.is_empty() {
            span.set_attribute(KeyValue::new("tenside.reason", reason.to_owned()));
        }
        // OpenTelemetry's conventions hold the server to blame for these alone.
        use Code::*;
        if matches!(
            self.code,
            Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss
        ) {
            span.set_status(SpanStatus::error(code));
        }
    }
}
