//! NumPy's formats: .npy for one array, and .npz for a zip archive of them.

mod archive_source;
mod descr;
mod header;
pub(crate) mod npy;
pub(crate) mod npz;
