//! A tensor's bytes on a device, and the reservation that pays for them.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::error::{Error, Result, bail};
use crate::memory::{Budget, Buffer, Reservation};

/// Where storage lives and ops run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Device {
    #[default]
    Cpu,
    Cuda(u16),
    Wgpu(u16),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Wgpu(ordinal) => write!(f, "wgpu:{ordinal}"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.split_once(':').map(|(api, nth)| (api, nth.parse())) {
            None if name == "cpu" => Ok(Self::Cpu),
            Some(("cuda", Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            Some(("wgpu", Ok(ordinal))) => Ok(Self::Wgpu(ordinal)),
            _ => bail!(
                InvalidDevice,
                "a device is \"cpu\" or reads like \"cuda:0\" or \"wgpu:0\", not {name:?}"
            ),
        }
    }
}

/// Bytes that never change. They stay reserved until the last view of them drops.
pub struct Storage {
    // Declared first so that it is freed before its reservation is.
    buffer: Buffer,
    device: Device,
    holding: Mutex<Holding>,
    stored_copy: OnceLock<Box<dyn Any + Send + Sync>>,
}

struct Holding {
    reservation: Reservation,
    /// How many names refer to the storage.
    names: usize,
}

impl Storage {
    pub fn new(device: Device, buffer: Buffer, mut reservation: Reservation) -> Self {
        // The call that made the storage is about to give it a name.
        reservation.set_lasting(true);
        Self::unnamed(device, buffer, reservation)
    }

    /// For storage that will most likely end with its call.
    pub fn unnamed(device: Device, buffer: Buffer, reservation: Reservation) -> Self {
        Self {
            buffer,
            device,
            holding: Mutex::new(Holding {
                reservation,
                names: 0,
            }),
            stored_copy: OnceLock::new(),
        }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Only the device's backend can read the contents.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The contents of storage on the CPU. The result keeps the storage alive.
    pub fn host_bytes(self: &Arc<Self>) -> Bytes {
        struct Lent(Arc<Storage>);

        impl AsRef<[u8]> for Lent {
            fn as_ref(&self) -> &[u8] {
                self.0.buffer.bytes()
            }
        }

        Bytes::from_owner(Lent(self.clone()))
    }

    /// Where a store notes its copy of these bytes, so that it writes them once for all of their views.
    pub fn stored_copy(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.stored_copy
    }

    /// Charges the storage to the server alone, and no longer to the session that made it.
    pub fn hand_to_server(&self) {
        self.holding.lock().reservation.hand_to_server();
    }

    /// The budget that pays for it now.
    pub fn budget(&self) -> Arc<Budget> {
        self.holding.lock().reservation.budget().clone()
    }

    pub fn add_name(&self) {
        let mut holding = self.holding.lock();
        holding.names += 1;
        holding.reservation.set_lasting(true);
    }

    /// Once the storage has no name, only calls in flight keep it alive.
    pub fn remove_name(&self) {
        let mut holding = self.holding.lock();
        holding.names -= 1;
        let has_name = holding.names > 0;
        holding.reservation.set_lasting(has_name);
    }

    /// The reserved bytes if no name refers to the storage, or else 0.
    pub fn nameless_bytes(&self) -> u64 {
        let holding = self.holding.lock();
        match holding.names {
            0 => holding.reservation.bytes(),
            _ => 0,
        }
    }
}
