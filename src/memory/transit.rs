//! Room for requests and replies on their way, whose buffers are gRPC's.

use std::sync::Arc;

use super::heap::HeapUse;
use super::{Budget, Pool, Reservation};
use crate::error::{Result, error};

/// A smaller message is never shed for its size, so small calls get past large ones.
const LARGE_MESSAGE_BYTES: usize = 16 << 10;
/// This much may lie outside the server's memory limit, and the rest counts against that too.
const ALLOWANCE: u64 = 32 << 20;

pub(crate) struct Transit {
    budget: Arc<Budget>,
    pool: Arc<Pool>,
}

pub(crate) struct Room {
    reservation: Reservation,
    _excess: Option<Reservation>,
    _heap: HeapUse,
}

impl Room {
    pub(crate) fn bytes(&self) -> usize {
        self.reservation.bytes() as usize
    }
}

impl Transit {
    pub(crate) fn new(limit: u64, pool: Arc<Pool>) -> Self {
        Self {
            budget: Budget::server(limit),
            pool,
        }
    }

    pub(crate) fn used(&self) -> u64 {
        self.budget.used()
    }

    /// For a message that is yet to come or to be made. A small one needs none.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<Option<Room>> {
        if bytes < LARGE_MESSAGE_BYTES {
            return Ok(None);
        }
        let shed = |_| {
            error!(
                Overloaded,
                "there is no room for {bytes} more bytes of requests and replies in flight"
            )
        };
        let reservation = self.budget.reserve(bytes as u64).map_err(shed)?;
        let excess = self.used().saturating_sub(ALLOWANCE).min(bytes as u64);
        let _excess = match (excess > 0)
            .then(|| self.pool.budget().reserve(excess))
            .transpose()
        {
            // Waiting for other messages would not help this one.
            Err(error) if bytes as u64 > ALLOWANCE => return Err(error),
            reserved => reserved.map_err(shed)?.inspect(|_| self.pool.yield_room()),
        };
        Ok(Some(Room {
            reservation,
            _excess,
            _heap: HeapUse::new(bytes),
        }))
    }

    /// For a message that has been made.
    pub(crate) fn charge(&self, bytes: usize) -> Room {
        Room {
            reservation: self.budget.charge(bytes as u64),
            _excess: None,
            _heap: HeapUse::new(bytes),
        }
    }
}
