//! Finds each query's best rows. A search goes through its table a few segments at a time, and other
//! searches can go along, so that those segments are read once for all of them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::{Metric, Nearest, SearchedSegment, Selection};
use tenside_core::memory::HeapCharge;
use tenside_core::tensor::{DType, Device, Shape, Tensor};
use tenside_graph::KernelGraph;

use crate::read::Place;
use crate::resources::Resources;
use crate::rows::first_not_finite;
use crate::segment::Segment;
use crate::table::Table;

/// A search of fewer bytes is over before another could join it.
const MIN_SHARED_BYTES: usize = 8 << 20;
/// A search that joins others waits for the slice that they are in, so there are many.
const SLICES_PER_SCAN: usize = 12;
/// A search with more queries is bound by arithmetic, and gains nothing from sharing.
const MAX_SHARING_QUERIES: usize = 16;
const MAX_SHARING_K: usize = 256;
/// A search that selects fewer than its rows over this reads only those.
const MAX_SHARING_NARROWNESS: usize = 4;

pub struct Query<'a> {
    pub column: &'a str,
    /// `[.., width]`
    pub vectors: &'a Tensor,
    pub k: usize,
    pub metric: Metric,
    /// A bool for each live row.
    pub filter: Option<&'a Tensor>,
    pub is_approximate: bool,
}

pub struct Search {
    table: Arc<Table>,
    column: usize,
    metric: Metric,
    is_approximate: bool,
    /// Contiguous f32 vectors.
    queries: Bytes,
    query_count: usize,
    /// The queries' shape, with `k` in place of the width.
    result_shape: Shape,
    /// No more than the rows that are selected.
    k: usize,
    selected_count: usize,
    progress: Mutex<Progress>,
    _memory: HeapCharge,
}

struct Progress {
    /// The parts that have selected rows and have not been scanned, by their first ids.
    unscanned: BTreeMap<u64, Selected>,
    /// For each query, the best `k` so far, best first.
    best: Vec<Hit>,
}

#[derive(Clone)]
struct Selected {
    segment: Arc<Segment>,
    rows: Option<Arc<[u64]>>,
}

#[derive(Clone, Copy)]
struct Hit {
    score: f32,
    /// Its part's first id plus its row, or -1 for no row.
    position: i64,
}

impl Hit {
    const NONE: Self = Self {
        score: 0.0,
        position: -1,
    };

    /// Puts the better one first, as [`Nearest`] does.
    fn order(&self, other: &Self, metric: Metric) -> Ordering {
        let by_score = match metric {
            Metric::L2 => self.score.partial_cmp(&other.score),
            Metric::Dot | Metric::Cosine => other.score.partial_cmp(&self.score),
        };
        let by_nan = || self.score.is_nan().cmp(&other.score.is_nan());
        ((self.position < 0).cmp(&(other.position < 0)))
            .then(by_score.unwrap_or_else(by_nan))
            .then(self.position.cmp(&other.position))
    }
}

impl Search {
    pub fn new(table: Arc<Table>, query: Query<'_>, resources: Resources<'_>) -> Result<Self> {
        let index = table.schema().find(query.column)?;
        let queries = read_queries(&table, index, &query, resources);
        let queries = queries.map_err(|error| table.schema().columns()[index].blame(error))?;
        let shape = query.vectors.layout.shape();
        let last = shape.rank() - 1;
        let query_count = shape[..last].iter().product();

        let filter = query.filter.map(|x| read_filter(&table, x, resources));
        let filter = filter.transpose()?;
        let hit_count = usize::saturating_mul(query_count, query.k.min(table.row_count()));
        let of_parts = table.parts().len() * 4 * size_of::<Selected>();
        let of_filter = filter.as_ref().map_or(0, |filter| filter.len() / 4);
        let of_hits = hit_count.saturating_mul(2 * size_of::<Hit>());
        let memory = resources.charge::<u8>(of_hits.saturating_add(of_parts + of_filter))?;

        let mut unscanned = BTreeMap::new();
        let mut selected_count = 0;
        let mut unread = filter.as_deref();
        for part in table.parts() {
            resources.cancel.check()?;
            let own = unread
                .as_mut()
                .and_then(|x| x.split_off(..part.live_count()));
            let rows = own.map(|own| part.select(own));
            let count = rows.as_ref().map_or(part.live_count(), |rows| {
                rows.iter().map(|word| word.count_ones() as usize).sum()
            });
            selected_count += count;
            if count > 0 && hit_count > 0 {
                let selected = Selected {
                    segment: part.segment().clone(),
                    rows: rows.or_else(|| part.live().cloned()),
                };
                unscanned.insert(part.first_id(), selected);
            }
        }
        let k = query.k.min(selected_count);
        Ok(Self {
            table,
            column: index,
            metric: query.metric,
            is_approximate: query.is_approximate,
            queries,
            query_count,
            result_shape: shape.with(last, k)?,
            k,
            selected_count,
            progress: Mutex::new(Progress {
                unscanned,
                best: vec![Hit::NONE; query_count * k],
            }),
            _memory: memory,
        })
    }

    pub fn query_count(&self) -> usize {
        self.query_count
    }

    fn width(&self) -> usize {
        self.table.schema().columns()[self.column].shape[0]
    }

    fn row_bytes(&self) -> usize {
        self.table.schema().columns()[self.column].cell_bytes()
    }

    /// Whether it reads so much, for so little arithmetic, that sharing the reads pays.
    pub fn gains_from_sharing(&self) -> bool {
        !self.is_approximate
            && self.query_count <= MAX_SHARING_QUERIES
            && self.k <= MAX_SHARING_K
            && self.selected_count * MAX_SHARING_NARROWNESS >= self.table.row_count()
            && self.selected_count * self.row_bytes() >= MIN_SHARED_BYTES
    }

    /// Whether two searches that gain from sharing can go through their segments together.
    pub fn can_share_with(&self, other: &Self) -> bool {
        self.table.is_version_of(&other.table)
            && self.column == other.column
            && self.metric == other.metric
    }

    /// How many rows one call of [`Self::advance`] goes through, or a segment more.
    fn slice_rows(&self) -> usize {
        match self.gains_from_sharing() {
            true => (self.table.row_count() / SLICES_PER_SCAN)
                .max(MIN_SHARED_BYTES / self.row_bytes())
                .max(1),
            false => usize::MAX,
        }
    }

    /// Roughly the nanoseconds that [`Self::advance`] takes for this many queries in all.
    pub fn slice_cost(&self, query_count: usize) -> f64 {
        self.cost(self.selected_count.min(self.slice_rows()), query_count)
    }

    /// Roughly the nanoseconds that all of its slices take for it alone.
    pub fn whole_cost(&self) -> f64 {
        self.cost(self.selected_count, self.query_count)
    }

    fn cost(&self, rows: usize, query_count: usize) -> f64 {
        let elements = rows as f64 * self.width() as f64;
        let queries = query_count as f64;
        let sorting = queries * self.k as f64 * 100.0;
        match self.is_approximate {
            true => elements * queries / 64.0 + sorting,
            false => elements * (0.25 + queries / 16.0) + sorting,
        }
    }

    pub fn is_done(&self) -> bool {
        self.progress.lock().unscanned.is_empty()
    }

    /// Scans the next slice of this search's segments, also for those of `others` that have yet to.
    /// Each of those [can share](Self::can_share_with) with it. An error changes none of them.
    pub fn advance(&self, others: &[Arc<Self>], resources: Resources<'_>) -> Result<()> {
        let slice = self.next_slice();
        let mut segments: Vec<_> = (slice.iter())
            .map(|(_, segment)| self.searched(segment))
            .collect();
        let mut queries = Vec::new();
        let mut query_count = 0;
        let mut members = Vec::new();
        for search in [self].into_iter().chain(others.iter().map(Arc::as_ref)) {
            let progress = search.progress.lock();
            let own_queries = query_count..query_count + search.query_count;
            let mut scanned = Vec::new();
            for ((first_id, segment), searched) in slice.iter().zip(&mut segments) {
                let own = progress.unscanned.get(first_id);
                if let Some(own) = own.filter(|own| Arc::ptr_eq(&own.segment, segment)) {
                    scanned.push(*first_id);
                    searched.selections.push(Selection {
                        queries: own_queries.clone(),
                        rows: own.rows.clone(),
                        first_position: *first_id,
                    });
                }
            }
            if !scanned.is_empty() {
                query_count = own_queries.end;
                queries.push(&search.queries[..]);
                members.push((search, own_queries.start, scanned));
            }
        }
        let Some(k) = members.iter().map(|(search, ..)| search.k).max() else {
            return Ok(());
        };
        let queries = match queries.len() {
            1 => members[0].0.queries.clone(),
            _ => queries.concat().into(),
        };
        let [scores, positions] = self.run_kernel(queries, query_count, k, segments, resources)?;
        let scores: &[f32] = bytemuck::cast_slice(scores.storage.buffer().bytes());
        let positions: &[i64] = bytemuck::cast_slice(positions.storage.buffer().bytes());
        for (search, first_query, scanned) in members {
            let first = first_query * k;
            search.take_hits(&scanned, &scores[first..], &positions[first..], k);
        }
        Ok(())
    }

    fn next_slice(&self) -> Vec<(u64, Arc<Segment>)> {
        let mut rows_left = self.slice_rows();
        let mut slice = Vec::new();
        for (&first_id, selected) in &self.progress.lock().unscanned {
            slice.push((first_id, selected.segment.clone()));
            rows_left = rows_left.saturating_sub(selected.segment.row_count());
            if rows_left == 0 {
                break;
            }
        }
        slice
    }

    fn searched(&self, segment: &Segment) -> SearchedSegment {
        let codes = segment.codes(self.column).filter(|_| self.is_approximate);
        SearchedSegment {
            row_count: segment.row_count(),
            vectors: segment.column_bytes(self.column),
            codes: codes.map(|codes| codes.host_bytes()),
            selections: Vec::new(),
        }
    }

    fn run_kernel(
        &self,
        queries: Bytes,
        query_count: usize,
        k: usize,
        segments: Vec<SearchedSegment>,
        resources: Resources<'_>,
    ) -> Result<[Tensor; 2]> {
        let mut kernels = KernelGraph::new(Device::Cpu);
        let shape = Shape::new([query_count, self.width()])?;
        let kernel = Nearest {
            metric: self.metric,
            dtype: self.table.schema().columns()[self.column].dtype,
            queries: kernels.constant(DType::F32, shape, queries),
            segments,
            scores: kernels.output(DType::F32, Shape::new([query_count, k])?)?,
            positions: kernels.output(DType::I64, Shape::new([query_count, k])?)?,
        };
        let results = [kernel.scores.clone(), kernel.positions.clone()];
        kernels.emit(kernel);
        resources.run(kernels, results)
    }

    /// Merges in the best rows of some parts. Each query's start `stride` apart.
    fn take_hits(&self, parts: &[u64], scores: &[f32], positions: &[i64], stride: usize) {
        let mut progress = self.progress.lock();
        // A scan whose caller has gone may still end while another covers the same parts.
        if !(parts.iter()).all(|first_id| progress.unscanned.contains_key(first_id)) {
            return;
        }
        for first_id in parts {
            progress.unscanned.remove(first_id);
        }
        let found = scores.chunks(stride).zip(positions.chunks(stride));
        let mut earlier = Vec::with_capacity(self.k);
        for (best, (scores, positions)) in progress.best.chunks_mut(self.k).zip(found) {
            earlier.clear();
            earlier.extend_from_slice(best);
            let [mut old, mut new] = [0; 2];
            for place in best {
                let candidate = Hit {
                    score: scores[new],
                    position: positions[new],
                };
                if candidate.order(&earlier[old], self.metric).is_lt() {
                    *place = candidate;
                    new += 1;
                } else {
                    *place = earlier[old];
                    old += 1;
                }
            }
        }
    }

    /// The keys and the scores of a search that [is done](Self::is_done).
    pub fn finish(&self, resources: Resources<'_>) -> Result<[Tensor; 2]> {
        // Checking for a cancel may pause this work, so the lock is not kept.
        let best = &std::mem::take(&mut self.progress.lock().best);
        let parts = self.table.parts();
        let place_of = |hit: &Hit| {
            let position = u64::try_from(hit.position).expect("k rows were selected");
            let part = parts.partition_point(|part| part.first_id() <= position) - 1;
            (part, (position - parts[part].first_id()) as usize)
        };
        let _places = resources.charge::<Place>(best.len())?;
        let places: Vec<_> = best.iter().map(place_of).collect();
        let keys = (self.table).gather(0, &places, &self.result_shape, resources)?;
        let scores = resources.tensor(DType::F32, self.result_shape.clone(), |buffer| {
            for (place, hit) in buffer.as_chunks_mut().0.iter_mut().zip(best) {
                *place = hit.score.to_le_bytes();
            }
            Ok(())
        })?;
        Ok([keys, scores])
    }

    /// Roughly the nanoseconds that [`Self::finish`] takes.
    pub fn finishing_cost(&self) -> f64 {
        (self.query_count * self.k) as f64 * 100.0
    }
}

fn read_queries(
    table: &Table,
    column: usize,
    query: &Query<'_>,
    resources: Resources<'_>,
) -> Result<Bytes> {
    let column = &table.schema().columns()[column];
    let Some(width) = column.width() else {
        bail!(
            InvalidDtype,
            "a search needs vectors of floats, not {column}"
        );
    };
    ensure!(
        column.has_index || !query.is_approximate,
        InvalidAttribute,
        "an approximate search needs an index, and the table was made without one"
    );
    let Tensor { dtype, layout, .. } = query.vectors;
    let shape = layout.shape();
    ensure!(
        dtype.holds_floats(),
        InvalidDtype,
        "the queries must be floats, not {dtype}"
    );
    ensure!(
        shape.last() == Some(&width),
        InvalidShape,
        "its vectors have {width} elements, and the queries are {dtype}{shape}"
    );
    let queries = resources.bytes_as(query.vectors, DType::F32)?;
    if let Some(index) = first_not_finite(&queries, width) {
        bail!(InvalidData, "query {index} is not finite");
    }
    Ok(queries)
}

fn read_filter(table: &Table, filter: &Tensor, resources: Resources<'_>) -> Result<Bytes> {
    let dtype = filter.dtype;
    let shape = filter.layout.shape();
    let rows = table.row_count();
    ensure!(
        dtype == DType::Bool,
        InvalidDtype,
        "`where` must be bool, not {dtype}"
    );
    ensure!(
        shape[..] == [rows],
        InvalidShape,
        "`where` needs a bool for each of the table's {rows} rows, and has the shape {shape}"
    );
    resources.bytes_as(filter, dtype)
}
