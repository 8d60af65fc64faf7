//! Reports indices that launches find out of range. The host learns of them only when it waits.

use tenside_core::backend::index_out_of_range;
use tenside_core::error::Result;
use tenside_core::kernel::Provenance;
use tenside_core::tensor::DType;

use super::Bounds;

/// The ticket of the first launch that met an index out of range (0 if none did), and that index.
pub(crate) type IndexReport = [u64; 2];

/// One queue's launches that check indices.
#[derive(Default)]
pub(crate) struct IndexChecks(Vec<(Bounds, Provenance)>);

impl IndexChecks {
    /// Registers a launch, and returns the ticket that it writes to the report. Tickets count from
    /// 1.
    pub(crate) fn ticket(&mut self, bounds: Bounds, provenance: &Provenance) -> u64 {
        self.0.push((bounds, provenance.clone()));
        self.0.len() as u64
    }

    pub(crate) fn check_report(&self, report: IndexReport) -> Result<()> {
        let [ticket @ (1..), index] = report else {
            return Ok(());
        };
        let (Bounds { dtype, length }, provenance) = &self.0[ticket as usize - 1];
        Err(provenance.locate(match dtype {
            DType::U64 => index_out_of_range(index, length),
            _ => index_out_of_range(index as i64, length),
        }))
    }
}
