//! What a build without the `cuda` feature answers in the CUDA backend's place.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::Backend;
use crate::error::{Result, bail};

pub(super) fn names() -> Result<Vec<String>> {
    Ok(Vec::new())
}

pub(super) fn open(_: u16, _: Option<u64>, _: CancellationToken) -> Result<Arc<dyn Backend>> {
    bail!(
        InvalidDevice,
        "this server was built without the `cuda` feature"
    )
}
