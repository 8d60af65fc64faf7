//! Checks searches against naive scores in f64.

use std::ops::Range;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{Metric, Nearest, SearchedSegment, Selection};
use tenside_core::memory::{Budget, Buffer, Pool};
use tenside_core::tensor::DType;

use crate::dtypes::cast;
use crate::simd::isa::Isa;
use crate::testing::*;

const METRICS: &[Metric] = &[Metric::Dot, Metric::Cosine, Metric::L2];

struct Aligned(Buffer);

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

fn aligned(len: usize, fill: impl FnOnce(&mut [u8])) -> Bytes {
    let mut buffer = Pool::new(Budget::server(1 << 30)).allocate(len).unwrap();
    fill(buffer.bytes_mut());
    Bytes::from_owner(Aligned(buffer))
}

/// Rows and queries, with the values that their dtypes hold.
#[derive(Clone)]
struct Data {
    metric: Metric,
    dtype: DType,
    width: usize,
    stored: Bytes,
    rows: Vec<f64>,
    queries: Vec<f64>,
}

/// A range of queries, and which of all the rows they see.
type Caller = (Range<usize>, Option<Vec<bool>>);
/// A query's scores and positions.
type Hits = Vec<(f64, i64)>;

impl Data {
    fn new(metric: Metric, dtype: DType, width: usize, rows: &[f64], queries: &[f64]) -> Self {
        let encode = |bytes: &mut [u8]| cast::encode(Isa::Portable, dtype, rows, bytes);
        let stored = aligned(dtype.bytes_for(rows.len()), encode);
        let mut decoded = vec![0f32; rows.len()];
        cast::decode(Isa::Portable, dtype, &stored, &mut decoded);
        Self {
            metric,
            dtype,
            width,
            stored,
            rows: decoded.into_iter().map(f64::from).collect(),
            queries: rounded(DType::F32, queries),
        }
    }

    fn row_count(&self) -> usize {
        self.rows.len() / self.width
    }

    fn query_count(&self) -> usize {
        self.queries.len() / self.width
    }

    fn everyone(&self) -> [Caller; 1] {
        [(0..self.query_count(), None)]
    }

    fn segments(&self, len: usize, callers: &[Caller]) -> Vec<SearchedSegment> {
        let row_bytes = self.dtype.bytes_for(self.width);
        let segment = |(stored, first): (&[u8], usize)| {
            let row_count = stored.len() / row_bytes;
            let word = |bits: &[bool]| bits.iter().rfold(0, |all, &bit| all << 1 | u64::from(bit));
            let words =
                |seen: &Vec<bool>| seen[first..][..row_count].chunks(64).map(word).collect();
            let selection = |(queries, seen): &Caller| Selection {
                queries: queries.clone(),
                rows: seen.as_ref().map(words),
                first_position: first as u64,
            };
            SearchedSegment {
                row_count,
                vectors: aligned(stored.len(), |bytes| bytes.copy_from_slice(stored)),
                codes: None,
                selections: callers.iter().map(selection).collect(),
            }
        };
        let pieces = self.stored.chunks(len * row_bytes).zip((0..).step_by(len));
        pieces.map(segment).collect()
    }

    fn kernel(&self, segments: Vec<SearchedSegment>, k: usize) -> (Case, Nearest) {
        let mut case = Case::new(0);
        let count = self.query_count();
        // An input is drawn in whole cache lines, and lies at their end.
        let skipped = self.queries.len().next_multiple_of(16) - self.queries.len();
        let mut values = std::iter::repeat_n(0.0, skipped).chain(self.queries.iter().copied());
        let draw = |_: &mut Case| values.next().unwrap();
        let queries = case.input_with(DType::F32, &[count, self.width], View::Contiguous, draw);
        let kernel = Nearest {
            metric: self.metric,
            dtype: self.dtype,
            queries: queries.operand,
            segments,
            scores: case.output(DType::F32, &[count, k], View::Contiguous),
            positions: case.output(DType::I64, &[count, k], View::Contiguous),
        };
        (case, kernel)
    }

    /// Each query's hits, on each instruction set.
    fn search(&self, segments: Vec<SearchedSegment>, k: usize) -> Vec<Vec<Hits>> {
        let (case, kernel) = self.kernel(segments, k);
        let hits = |outputs: Outputs| {
            let positions = outputs[1].iter().map(|&position| position as i64);
            let all: Hits = outputs[0].iter().copied().zip(positions).collect();
            all.chunks(k).map(Vec::from).collect()
        };
        case.run(kernel).into_iter().map(hits).collect()
    }

    /// The same rows, with one of the queries.
    fn only(&self, query: usize) -> Self {
        Self {
            queries: self.queries[query * self.width..][..self.width].to_vec(),
            ..self.clone()
        }
    }

    fn naive_score(&self, query: usize, row: usize) -> Approx {
        let query = &self.queries[query * self.width..][..self.width];
        let row = &self.rows[row * self.width..][..self.width];
        let pairs = || query.iter().zip(row);
        let dot = Approx::sum(DType::F32, pairs().map(|(x, y)| x * y));
        let norm = |values: &[f64]| values.iter().map(|x| x * x).sum::<f64>().sqrt();
        let rounding = (self.width + 4) as f64 * epsilon(DType::F32);
        match self.metric {
            Metric::Dot => dot,
            Metric::Cosine => Approx {
                value: dot.value / (norm(query) * norm(row)).max(f64::MIN_POSITIVE),
                error: rounding,
            },
            Metric::L2 => {
                let value = pairs().map(|(x, y)| (x - y) * (x - y)).sum::<f64>().sqrt();
                let error = value * rounding;
                Approx { value, error }
            }
        }
    }

    /// Checks a query's ranking of all the rows.
    fn assert_ranks_all(&self, query: usize, hits: &Hits) {
        let mut rows: Vec<_> = hits.iter().map(|hit| hit.1 as usize).collect();
        let scores: Vec<_> = hits.iter().map(|hit| hit.0).collect();
        let naive = rows.iter().map(|&row| self.naive_score(query, row));
        assert_close(&scores, &naive.collect::<Vec<_>>(), DType::F32);
        let sign = if self.metric == Metric::L2 { 1.0 } else { -1.0 };
        assert!(hits.is_sorted_by_key(|hit| (sign * hit.0, hit.1)));
        rows.sort_unstable();
        assert_eq!(rows, Vec::from_iter(0..self.row_count()));
    }
}

fn uniform(case: &mut Case, len: usize) -> Vec<f64> {
    (0..len).map(|_| 2.0 * case.fraction() - 1.0).collect()
}

/// Callers with selections of every density. Some queries belong to none of them.
fn random_callers(case: &mut Case, queries: usize, rows: usize) -> Vec<Caller> {
    let mut callers = Vec::new();
    let mut first = 0;
    while first < queries {
        let most = [1, 3, queries][case.below(3)];
        let end = queries.min(first + 1 + case.below(most));
        let density = [0.0, 0.02, 0.3, 0.6, 0.98, 1.0][case.below(6)];
        let seen = (density < 1.0).then(|| (0..rows).map(|_| case.fraction() < density).collect());
        if case.below(8) > 0 {
            callers.push((first..end, seen));
        }
        first = end;
    }
    callers
}

fn sees(callers: &[Caller], query: usize, row: i64) -> bool {
    let caller = callers.iter().find(|caller| caller.0.contains(&query));
    caller.is_some_and(|(_, seen)| seen.as_ref().is_none_or(|seen| seen[row as usize]))
}

fn no_hit(metric: Metric) -> (f64, i64) {
    match metric {
        Metric::L2 => (f64::INFINITY, -1),
        _ => (f64::NEG_INFINITY, -1),
    }
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn a_batch_gives_each_query_the_best_selected_rows_with_the_bits_that_it_gets_alone(
        seed: u64,
        metric in select(METRICS),
        dtype in select(&[DType::F32, DType::F32, DType::F16, DType::Bf16, DType::F64, DType::Q8_0][..]),
        width in select(&[1usize, 3, 15, 16, 17, 24, 45, 64, 100, 400, 1200][..]),
        rows in prop_oneof![1..10usize, 1..700usize],
        queries in prop_oneof![1..8usize, 1..30usize],
        segment_len in select(&[1usize, 7, 64, 300, 1000][..]),
        k in select(&[1usize, 3, 10, 200, 800][..]),
    ) {
        let mut case = Case::new(seed);
        let width = width.next_multiple_of(dtype.block_len());
        let mut values = uniform(&mut case, rows * width);
        // Equal rows tie.
        values.copy_within(..rows / 4 * width, rows / 2 * width);
        let data = Data::new(metric, dtype, width, &values, &uniform(&mut case, queries * width));
        let callers = random_callers(&mut case, queries, rows);
        let batched = data.search(data.segments(segment_len, &callers), k);
        for query in 0..queries {
            let alone = data.only(query);
            let rankings = alone.search(alone.segments(rows, &alone.everyone()), rows);
            for (ranking, batched) in rankings.iter().zip(&batched) {
                data.assert_ranks_all(query, &ranking[0]);
                let mut wanted = ranking[0].clone();
                wanted.retain(|hit| sees(&callers, query, hit.1));
                wanted.resize(k, no_hit(metric));
                prop_assert_eq!(&batched[query], &wanted);
            }
        }
    }
}

#[test]
fn cosines_and_distances_are_right_for_vectors_of_any_size() {
    let mut case = Case::new(1);
    let sizes = [0.0, 1e-42, 1e-30, 1e-20, 1e-15, 1.0, 1e19, 1e30, 1e36];
    for (metric, dtype, width) in [
        (Metric::Cosine, DType::F32, 40),
        (Metric::Cosine, DType::Bf16, 5),
        (Metric::L2, DType::F32, 5),
        (Metric::L2, DType::Bf16, 40),
    ] {
        let mut vectors = |sizes: &[f64]| -> Vec<f64> {
            let scaled = |&size| uniform(&mut case, width).into_iter().map(move |x| x * size);
            sizes.iter().flat_map(scaled).collect()
        };
        // A distance as small as the second size would itself be rounded coarsely.
        let sizes = sizes.map(|size| match (metric, size) {
            (Metric::L2, 1e-42) => 1e-36,
            _ => size,
        });
        let data = Data::new(metric, dtype, width, &vectors(&sizes), &vectors(&sizes));
        let rankings = data.search(data.segments(4, &data.everyone()), sizes.len());
        let firsts = data.search(data.segments(4, &data.everyone()), 1);
        for (rankings, firsts) in rankings.iter().zip(firsts) {
            for (query, ranking) in rankings.iter().enumerate() {
                data.assert_ranks_all(query, ranking);
                assert_eq!(firsts[query], ranking[..1]);
            }
        }
    }
}

#[test]
fn a_dot_product_that_overflows_to_nan_ranks_last() {
    // Each of the first two elements has a lane of its own, or is rounded before it is added.
    let rows = [1e30, -1e30, -1e30, 0.0, 1.0, 0.0, 1e30, 0.0];
    let data = Data::new(Metric::Dot, DType::F32, 2, &rows, &[1e30, 1e30]);
    for hits in data.search(data.segments(4, &data.everyone()), 5) {
        let (scores, positions): (Vec<_>, Vec<_>) = hits[0].iter().copied().unzip();
        assert_eq!(positions, [3, 2, 1, 0, -1]);
        let infinity = f64::INFINITY;
        let finite = f64::from(1e30f32);
        assert_same(&scores, &[infinity, finite, -infinity, f64::NAN, -infinity]);
    }
}

#[test]
fn a_table_without_rows_gives_no_hits() {
    let data = Data::new(Metric::L2, DType::F32, 2, &[0.0; 2], &[1.0; 4]);
    for hits in data.search(Vec::new(), 3) {
        assert_eq!(hits, [[no_hit(Metric::L2); 3]; 2]);
    }
}

#[test]
fn a_search_can_be_cancelled() {
    let data = Data::new(Metric::Dot, DType::F32, 2, &[0.0; 2000], &[1.0; 2]);
    let (case, kernel) = data.kernel(data.segments(1000, &data.everyone()), 1);
    let options = RunOptions::default();
    options.cancel.stop();
    let wanted = options.cancel.check().unwrap_err().to_string();
    assert_eq!(case.error_of(kernel, &options), wanted);
}
