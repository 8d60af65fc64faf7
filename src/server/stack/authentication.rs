//! Finds out who is calling. Only the public services skip this.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use tenside_core::error::Result;

use super::Incoming;
use super::deadline::Deadline;
use crate::arena::Caller;
use crate::server::access::{Access, Credentials};
use crate::server::route::Route;

/// A call that has valid credentials, or needs none. The later layers accept nothing else.
pub(super) struct Authenticated<'a> {
    pub(super) call: Incoming<'a>,
    /// `None` for a public service.
    pub(super) caller: Option<(Caller, Credentials)>,
}

pub(super) fn authenticate<'a>(
    access: &Arc<Access>,
    call: Incoming<'a>,
    deadline: Deadline,
) -> Result<Authenticated<'a>> {
    if let Route::Public(_) = call.route {
        return Ok(Authenticated { call, caller: None });
    }
    let credentials = Credentials {
        access: access.clone(),
        certified: call.peer.certified.clone(),
        authorization: call.head.headers.get(AUTHORIZATION).cloned(),
    };
    let caller = Caller {
        connection: call.peer.number,
        deadline: deadline.instant(),
        ..credentials.caller()?
    };
    let caller = Some((caller, credentials));
    Ok(Authenticated { call, caller })
}
