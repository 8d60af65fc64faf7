//! Packs constant 8-bit weights for integer products, in one pass and with no other copy.

use std::sync::Arc;

use tenside_core::error::Result;
use tenside_core::kernel::{IntegerConv, PANEL_WIDTH, Walk};
use tenside_core::tensor::{self, DType, Device, Layout, Shape, Storage};

use super::state::Builder;
use super::tensor::{PackedCodes, Tensor};

const QUAD_LEN: usize = IntegerConv::QUAD_LEN;

/// The shape in which `filters` filters of `depth` weights are packed.
pub(crate) fn packed_shape(filters: usize, depth: usize) -> [usize; 4] {
    let panels = filters.div_ceil(PANEL_WIDTH);
    [panels, depth.div_ceil(QUAD_LEN), PANEL_WIDTH, QUAD_LEN]
}

impl Builder<'_> {
    /// `codes` is of i8 or u8, is not empty, and has the filters on its first axis. Each filter's
    /// weights are taken in row-major order.
    pub(crate) fn pack_codes(&self, codes: &tensor::Tensor) -> Result<PackedCodes> {
        let storage = Arc::downgrade(&codes.storage);
        let key = (storage.as_ptr(), codes.layout.clone(), codes.dtype);
        if let Some((_, packed)) = self.state().packed_views.get(&key) {
            return Ok(packed.clone());
        }
        let filters = codes.layout.shape()[0];
        let depth = codes.layout.count() / filters;
        let shape = packed_shape(filters, depth);
        let stored = codes.storage.buffer().bytes();
        let sign_bit = if codes.dtype == DType::U8 { 0x80 } else { 0 };
        let walk = Walk::new(&codes.layout);
        let mut weight = None;
        let mut largest = 0;
        let sums = self.filled(DType::I32, &[filters], |sums| {
            let packed = self.filled(DType::I8, &shape, |packed| {
                packed.fill(0);
                for (filter, total) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                    self.cancel.check()?;
                    let panel = filter / PANEL_WIDTH * shape[1] * PANEL_WIDTH;
                    let own = &mut packed[(panel + filter % PANEL_WIDTH) * QUAD_LEN..];
                    let mut sum = 0i32;
                    walk.runs(filter * depth, depth, |mut position, part| {
                        for nth in part {
                            let code = stored[position] ^ sign_bit;
                            own[nth / QUAD_LEN * PANEL_WIDTH * QUAD_LEN + nth % QUAD_LEN] = code;
                            sum = sum.wrapping_add(code.cast_signed().into());
                            largest = largest.max(code.cast_signed().unsigned_abs());
                            position = position.wrapping_add_signed(walk.step());
                        }
                    });
                    *total = sum.to_le_bytes();
                }
                Ok(())
            })?;
            weight = Some(packed);
            Ok(())
        })?;
        let packed = PackedCodes {
            weight: weight.expect("the sums were filled"),
            sums,
            has_small_weights: largest <= IntegerConv::MAX_SMALL_WEIGHT,
        };
        (self.state().packed_views).insert(key, (storage, packed.clone()));
        Ok(packed)
    }

    /// A new constant, whose bytes `fill` writes.
    fn filled(
        &self,
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let shape = Shape::new(shape.iter().copied())?;
        let bytes = dtype.size_bytes(&shape)?;
        let reservation = self.budget.reserve(bytes as u64)?;
        let mut buffer = self.backends.open(Device::Cpu)?.queue()?.allocate(bytes)?;
        fill(buffer.bytes_mut())?;
        Ok(Tensor::from_constant(tensor::Tensor {
            storage: Arc::new(Storage::new(Device::Cpu, buffer, reservation)),
            dtype,
            layout: Layout::contiguous(shape),
        }))
    }
}
