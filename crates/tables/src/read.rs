//! Copies a table's values to new tensors: a range of a column, or the rows that have given keys.

use std::ops::Range;

use tenside_core::error::{Result, bail};
use tenside_core::tensor::{DType, Layout, Shape, Tensor};

use crate::cells::Runs;
use crate::resources::Resources;
use crate::rows::Values;
use crate::schema::Column;
use crate::table::Table;

/// A part's index, and a row in it.
pub(crate) type Place = (usize, usize);

/// A tensor of these runs, whose rows are arranged in the shape `rows`.
fn join<'a>(
    column: &Column,
    rows: &[usize],
    runs: impl Runs<'a>,
    resources: Resources<'_>,
) -> Result<Tensor> {
    let dtype = column.dtype;
    let layout = Layout::contiguous(column.shape_of(rows)?);
    let len = runs.clone().joined_len(dtype, resources.cancel)?;
    let fill =
        |buffer: &mut _| runs.copy_to(dtype, rows.iter().product(), buffer, resources.cancel);
    Ok(Tensor {
        storage: resources.storage(len, fill)?,
        dtype,
        layout,
    })
}

impl Table {
    /// The number of rows, as an `i64` of rank 0.
    pub fn count(&self, resources: Resources<'_>) -> Result<Tensor> {
        resources.tensor(DType::I64, Shape::default(), |buffer| {
            buffer.copy_from_slice(&(self.row_count as i64).to_le_bytes());
            Ok(())
        })
    }

    /// The most that one row takes in a column.
    pub fn max_cell_bytes(&self, name: &str) -> usize {
        let column = self.schema().find(name).ok();
        let sizes = (self.parts.iter()).filter_map(|x| Some(x.segment().max_cell_bytes(column?)));
        sizes.max().unwrap_or(0)
    }

    /// Live rows in the order in which they were written. `wanted` may reach past the last.
    pub fn column(
        &self,
        name: &str,
        wanted: Range<usize>,
        resources: Resources<'_>,
    ) -> Result<Tensor> {
        let index = self.schema().find(name)?;
        let wanted = wanted.start..wanted.end.min(self.row_count);
        let Range { start, end } = wanted;
        let with_starts = self.parts.iter().scan(0, |next, part| {
            let first = *next;
            *next += part.live_count();
            Some((first, part))
        });
        let overlapping =
            with_starts.filter(|(first, part)| *first < end && start < first + part.live_count());
        let runs = overlapping.flat_map(|(first, part)| {
            let cells = part.segment().cells(index);
            part.live_runs().scan(first, move |next, rows| {
                let skipped = start.saturating_sub(*next).min(rows.len());
                let taken = end.saturating_sub(*next).clamp(skipped, rows.len());
                *next += rows.len();
                Some((cells.clone(), rows.start + skipped..rows.start + taken))
            })
        });
        let column = &self.schema().columns()[index];
        join(column, &[wanted.len()], runs, resources)
    }

    /// A tensor for each of the columns. With `skips_missing`, it has one axis for the rows.
    pub fn get(
        &self,
        keys: &Tensor,
        columns: &[impl AsRef<str>],
        skips_missing: bool,
        resources: Resources<'_>,
    ) -> Result<Vec<Tensor>> {
        let columns = columns.iter().map(|name| self.schema().find(name.as_ref()));
        let columns: Vec<_> = columns.collect::<Result<_>>()?;
        let values = Values::keys(self.schema(), keys, resources)?;
        let cells = values.cells();
        let _places = resources.charge::<Place>(values.count)?;
        let mut places = Vec::with_capacity(values.count);
        for nth in 0..values.count {
            resources.check_cancel_sometimes(nth)?;
            match self.find(cells.get(nth)) {
                Some(place) => places.push(place),
                None if skips_missing => {}
                None => bail!(
                    KeyNotFound,
                    "no row has the key {}; `skip_missing` leaves such keys out",
                    cells.describe_key(nth)
                ),
            }
        }
        let rows = match skips_missing {
            true => &[places.len()],
            false => &keys.layout.shape()[..],
        };
        let gather = |column| self.gather(column, &places, rows, resources);
        columns.into_iter().map(gather).collect()
    }

    pub(crate) fn gather(
        &self,
        column: usize,
        places: &[Place],
        rows: &[usize],
        resources: Resources<'_>,
    ) -> Result<Tensor> {
        let run = |&(part, row): &Place| (self.parts[part].segment().cells(column), row..row + 1);
        let column = &self.schema().columns()[column];
        join(column, rows, places.iter().map(run), resources)
    }
}
