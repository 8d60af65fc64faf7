//! A tower layer that either refuses a call or passes it on.
//!
//! tower's own `Filter` does the same, but boxes each error.

use std::future::{Ready, ready};
use std::task::{Context, Poll};

use futures_util::future::Either;
use tenside_core::error::Error;
use tower::{Layer, Service};

/// Wraps a function from a call to either an error or the request for the next layer.
pub(super) struct CheckLayer<F>(pub(super) F);

pub(super) struct Check<F, S> {
    check: F,
    inner: S,
}

impl<F: Clone, S> Layer<S> for CheckLayer<F> {
    type Service = Check<F, S>;

    fn layer(&self, inner: S) -> Self::Service {
        let check = self.0.clone();
        Check { check, inner }
    }
}

impl<F, S, Request, Checked> Service<Request> for Check<F, S>
where
    F: Fn(Request) -> Result<Checked, Error>,
    S: Service<Checked, Error = Error>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = Either<S::Future, Ready<Result<S::Response, Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        match (self.check)(request) {
            Ok(checked) => Either::Left(self.inner.call(checked)),
            Err(error) => Either::Right(ready(Err(error))),
        }
    }
}
