//! Moves tensors' elements in and out in streams of chunks: Upload and Download.

mod download;
mod extract;
mod partial;
mod resumable;
mod upload;

pub(crate) use self::download::DownloadPart;
pub(super) use self::resumable::Resumables;
