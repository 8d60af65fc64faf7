//! Ends a call at the deadline that its caller gave.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select;
use http::HeaderMap;
use tenside_core::error::Result;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::arena::deadline_passed;
use crate::server::grpc::Reply;

#[derive(Clone, Copy)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub(super) fn from_headers(headers: &HeaderMap) -> Self {
        Self(time_allowed(headers).and_then(|allowed| Instant::now().checked_add(allowed)))
    }

    pub(super) fn instant(self) -> Option<std::time::Instant> {
        self.0.map(Instant::into_std)
    }

    pub(super) async fn enforce(self, reply: impl Future<Output = Result<Reply>>) -> Result<Reply> {
        let Some(deadline) = self.0 else {
            return reply.await;
        };
        match timeout_at(deadline, reply).await {
            Ok(reply) => Ok(ending_at(deadline, reply?)),
            Err(_) => Err(deadline_passed()),
        }
    }
}

/// Makes a stream of replies end at the call's deadline.
fn ending_at(deadline: Instant, reply: Reply) -> Reply {
    let Reply::Stream {
        messages,
        interruption,
    } = reply
    else {
        return reply;
    };
    let passed = sleep_until(deadline).map(|()| deadline_passed()).boxed();
    let earlier = select(interruption, passed).map(|either| either.factor_first().0);
    Reply::Stream {
        messages,
        interruption: earlier.boxed(),
    }
}

/// Parses `grpc-timeout`, which is up to eight digits and a unit.
fn time_allowed(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
