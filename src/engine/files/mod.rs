//! Reads and writes files: Load, Import, LoadStream and Save.

mod load;
mod save;
mod volumes;

pub(super) use self::load::ResumableLoads;
pub(crate) use self::volumes::VolumeSpec;
pub(super) use self::volumes::Volumes;
