//! A member's part of a batch's results, which it copies to storage of its own. So no tensor that a
//! caller gets can reach another's elements, or keep them in memory.

use std::ops::Range;
use std::sync::Arc;

use tenside_core::backend::Backends;
use tenside_core::error::Result;
use tenside_core::kernel::Operand;
use tenside_core::tensor::{Layout, Shape, Tensor};

use crate::kernels::KernelGraph;
use crate::plan::{Payer, Plan};

#[derive(Default)]
pub struct Share {
    /// Vectors in the batch's storage, each of which is copied whole.
    regions: Vec<Tensor>,
    /// For each result, the index of its region, and a view whose layout counts from that one's start.
    views: Vec<(usize, Tensor)>,
}

impl Share {
    /// Adds a result. `region` counts elements of the view's storage, and has one member's.
    pub(super) fn add(&mut self, view: Tensor, region: Range<usize>) -> Result<()> {
        let is_same = |own: &Tensor| Arc::ptr_eq(&own.storage, &view.storage);
        let index = (self.regions.iter().position(is_same)).unwrap_or(self.regions.len());
        if index == self.regions.len() {
            let up_to_end = Layout::contiguous(Shape::new([region.end])?);
            self.regions.push(Tensor {
                layout: up_to_end.narrow(0, region.start, region.len()),
                ..view.clone()
            });
        }
        self.views.push((index, view));
        Ok(())
    }

    /// The plan that makes the copies, and where it leaves each result.
    pub fn plan(self, backends: &dyn Backends) -> Result<(Plan, Vec<Operand>)> {
        let mut kernels = KernelGraph::default();
        let mut copies = Vec::new();
        for region in self.regions {
            let device = region.storage.device();
            let region = kernels.resident(region);
            copies.push(kernels.on(device, |on| on.copy_as(&region, region.dtype))?);
        }
        let result = |(index, view): (usize, Tensor)| Operand {
            slot: copies[index].slot,
            dtype: view.dtype,
            layout: view.layout,
        };
        let results = self.views.into_iter().map(result).collect();
        let kept = copies.iter().map(|copy| (copy.slot, Payer::Caller));
        Ok((Plan::new(backends, kernels, kept)?, results))
    }
}
