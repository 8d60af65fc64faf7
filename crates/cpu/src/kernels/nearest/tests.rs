//! Checks searches against naive scores in f64.

use std::ops::Range;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::select;
use tenside_core::kernel::{EncodeBits, Metric, Nearest, Operand, SearchedSegment, Selection};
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

fn matrix(case: &mut Case, dtype: DType, width: usize, values: &[f64]) -> Operand {
    // A plain input is drawn in whole cache lines, and lies at their end.
    let line = if dtype.is_plain() {
        64 / dtype.block_bytes()
    } else {
        1
    };
    let skipped = values.len().next_multiple_of(line) - values.len();
    let mut all = std::iter::repeat_n(0.0, skipped).chain(values.iter().copied());
    let sizes = [values.len() / width, width];
    case.input_with(dtype, &sizes, View::Contiguous, |_| all.next().unwrap())
        .operand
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

    /// Like [`Self::segments`], with codes for those of at least `min_rows`.
    fn coded(&self, len: usize, callers: &[Caller], min_rows: usize) -> Vec<SearchedSegment> {
        let mut segments = self.segments(len, callers);
        for (segment, rows) in segments.iter_mut().zip(self.rows.chunks(len * self.width)) {
            if segment.row_count >= min_rows {
                let mut case = Case::new(0);
                let len = EncodeBits::codes_len(segment.row_count, self.width);
                let kernel = EncodeBits {
                    vectors: matrix(&mut case, self.dtype, self.width, rows),
                    codes: case.output(DType::U8, &[len], View::Contiguous),
                };
                let codes = case.run(kernel);
                assert!(codes.iter().all(|each| *each == codes[0]));
                let fill =
                    |bytes: &mut [u8]| cast::encode(Isa::Portable, DType::U8, &codes[0][0], bytes);
                segment.codes = Some(aligned(len, fill));
            }
        }
        segments
    }

    fn kernel(&self, segments: Vec<SearchedSegment>, k: usize) -> (Case, Nearest) {
        let mut case = Case::new(0);
        let count = self.query_count();
        let kernel = Nearest {
            metric: self.metric,
            dtype: self.dtype,
            queries: matrix(&mut case, DType::F32, self.width, &self.queries),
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

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn codes_give_each_query_exact_scores_of_selected_rows_and_the_hits_that_it_gets_alone(
        seed: u64,
        metric in select(METRICS),
        dtype in select(&[DType::F32, DType::F16, DType::Q8_0][..]),
        width in select(&[3usize, 64, 100, 192][..]),
        rows in 1..1500usize,
        queries in 1..24usize,
        segment_len in select(&[200usize, 512, 2000][..]),
        k in select(&[1usize, 5, 20, 100][..]),
    ) {
        let mut case = Case::new(seed);
        let width = width.next_multiple_of(dtype.block_len());
        let values = uniform(&mut case, rows * width);
        let data = Data::new(metric, dtype, width, &values, &uniform(&mut case, queries * width));
        let callers = random_callers(&mut case, queries, rows);
        let segments = data.coded(segment_len, &callers, 100);
        let codes: Vec<_> = segments.iter().map(|each| each.codes.clone()).collect();
        let batched = data.search(segments, k);
        let rankings = data.search(data.segments(rows, &callers), rows);
        for query in 0..queries {
            let own = callers.iter().filter(|caller| caller.0.contains(&query));
            let own: Vec<_> = own.map(|caller| (0..1, caller.1.clone())).collect();
            let mut segments = data.segments(segment_len, &own);
            for (segment, codes) in segments.iter_mut().zip(&codes) {
                segment.codes.clone_from(codes);
            }
            let alone = data.only(query).search(segments, k);
            for ((alone, batched), rankings) in alone.iter().zip(&batched).zip(&rankings) {
                prop_assert_eq!(&alone[0], &batched[query]);
                let mut wanted = rankings[query].clone();
                wanted.retain(|hit| hit.1 >= 0);
                let count = wanted.len().min(k);
                wanted.retain(|hit| alone[0].contains(hit));
                prop_assert_eq!(wanted.len(), count);
                wanted.resize(k, no_hit(metric));
                prop_assert_eq!(&alone[0], &wanted);
            }
        }
    }
}

/// The lowest share, on any instruction set, of the 10 best rows that are found by codes.
fn recall(data: &Data, coded: Vec<SearchedSegment>) -> f64 {
    let exact = data.search(data.segments(data.row_count(), &data.everyone()), 10);
    let share = |(found, exact): (&Vec<Hits>, &Vec<Hits>)| {
        let shared = |(a, b): (&Hits, &Hits)| a.iter().filter(|hit| b.contains(hit)).count();
        found.iter().zip(exact).map(shared).sum::<usize>() as f64 / (10 * exact.len()) as f64
    };
    let found = data.search(coded, 10);
    found.iter().zip(&exact).map(share).fold(1.0, f64::min)
}

#[test]
fn codes_find_nearly_all_the_best_rows_of_awkward_data() {
    const WIDTH: usize = 96;
    const ROWS: usize = 4000;
    const QUERIES: usize = 60;
    let mut case = Case::new(2);
    let centres = uniform(&mut case, 40 * WIDTH);
    let kinds = [
        "uniform",
        "shifted",
        "far shifted",
        "near-duplicates",
        "many sizes",
        "sparse",
        "few axes",
    ];
    for kind in kinds {
        let mut values = uniform(&mut case, (ROWS + QUERIES) * WIDTH);
        for (row, values) in values.chunks_mut(WIDTH).enumerate() {
            let size = 100f64.powf(case.fraction());
            for (at, value) in values.iter_mut().enumerate() {
                *value = match kind {
                    "far shifted" => *value + 3000.0 * centres[at],
                    "shifted" => *value + 30.0 * centres[at],
                    "near-duplicates" if row < ROWS || row % 2 == 0 => {
                        *value / 100.0 + centres[row % 40 * WIDTH + at]
                    }
                    "many sizes" => (*value + centres[at]) * size,
                    "sparse" => (*value - 0.9).max(0.0),
                    "few axes" => *value / (1 + at * at) as f64,
                    _ => *value,
                };
            }
        }
        let (rows, queries) = values.split_at(ROWS * WIDTH);
        for &metric in METRICS {
            let data = Data::new(metric, DType::F32, WIDTH, rows, queries);
            let recall = recall(&data, data.coded(1500, &data.everyone(), 0));
            assert!(recall >= 0.97, "{recall} for {kind} rows and {metric:?}");
        }
    }
}

#[test]
fn a_row_whose_code_looks_bad_is_not_scored_unless_the_selection_is_narrow() {
    let mut case = Case::new(3);
    let mut rows = uniform(&mut case, 2000 * 128);
    let query = rows[..128].to_vec();
    let truthful = rows.clone();
    rows[..128].iter_mut().for_each(|value| *value = -*value);
    for &metric in METRICS {
        let data = Data::new(metric, DType::F32, 128, &truthful, &query);
        let misleading = Data::new(metric, DType::F32, 128, &rows, &query);
        for (selected, is_found) in [(2000, false), (500, false), (30, true)] {
            let seen = (0..2000).map(|row| row < selected).collect();
            let mut segments = data.segments(2000, &[(0..1, Some(seen))]);
            segments[0].codes = misleading.coded(2000, &[], 0).remove(0).codes;
            for hits in data.search(segments, 1) {
                assert_eq!(hits[0][0].1 == 0, is_found);
            }
        }
    }
}

#[test]
fn codes_lose_nothing_to_zero_equal_tiny_or_huge_vectors() {
    let mut case = Case::new(4);
    let query_sizes = [0.0, 1e-30, 1e25];
    for &metric in METRICS {
        let mut vectors = |sizes: &[f64]| -> Vec<f64> {
            let scaled = |&size| uniform(&mut case, 20).into_iter().map(move |x| x * size);
            sizes.iter().flat_map(scaled).collect()
        };
        let equal = vectors(&[1.0]).repeat(300);
        let cases = [
            (vectors(&[0.0; 300]), vectors(&[0.0, 1.0])),
            (equal, vectors(&[0.0, 1.0])),
            (vectors(&[1e-25; 300]), vectors(&[1e-25, 1.0])),
            (vectors(&[1e25; 300]), vectors(&[1e-25, 1.0])),
            (vectors(&[0.0, 1.0].repeat(150)), vectors(&query_sizes)),
        ];
        for (rows, queries) in cases {
            let data = Data::new(metric, DType::F32, 20, &rows, &queries);
            let exact = data.search(data.segments(300, &data.everyone()), 10);
            assert_eq!(data.search(data.coded(300, &data.everyone(), 0), 10), exact);
        }
    }
}
