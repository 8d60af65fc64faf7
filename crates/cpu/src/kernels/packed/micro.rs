//! The register tile: a few pixels times a few panels of weights.

use std::ops::Range;

use bytemuck::Zeroable;
use tenside_core::kernel::PANEL_WIDTH;

use super::finish::Results;
use super::image::Patches;
use super::panel::{Panels, tile_row};
use crate::runtime::tiling::pieces;
use crate::simd::isa::{Isa, vectorized};
use crate::simd::prefetch::PrefetchAddress;

/// How many panels [`multiply`] takes at most.
pub(super) const MAX_PANELS: usize = 4;
/// How many steps along the depth the innermost loop takes at a time.
const UNROLL: usize = 4;

/// How many pixels a register tile has, beside this many panels.
#[inline(always)]
pub(super) fn tile_rows<S: Panels>(_: S, panels: usize) -> usize {
    match panels {
        _ if S::IS_SCALAR => 2,
        ..MAX_PANELS if S::IS_WIDE => 8,
        _ => 6,
    }
}

/// Runs `$body` with `$rows` as the smallest height of a register tile that holds `$count` rows.
macro_rules! with_tile_rows {
    ($simd:ty, $count:expr, $most:literal, |$rows:ident| $body:expr) => {
        match $count {
            1 => with_tile_rows!(@ 1, $rows, $body),
            _ if <$simd>::IS_SCALAR => with_tile_rows!(@ 2, $rows, $body),
            2 => with_tile_rows!(@ 2, $rows, $body),
            3 | 4 => with_tile_rows!(@ 4, $rows, $body),
            9.. if $most == 12 && <$simd>::IS_WIDE => with_tile_rows!(@ 12, $rows, $body),
            7.. if $most == 8 || ($most > 8 && <$simd>::IS_WIDE) => with_tile_rows!(@ 8, $rows, $body),
            _ => with_tile_rows!(@ 6, $rows, $body),
        }
    };
    (@ $value:literal, $rows:ident, $body:expr) => {{
        const $rows: usize = $value;
        $body
    }};
}

pub(super) use with_tile_rows;

/// The same stretch of depth in neighbouring panels.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub(super) data: &'a [f32],
    pub(super) panels: usize,
    /// Whether the second half of the last panel is padding.
    pub(super) ends_in_half: bool,
    /// The distance between panels.
    pub(super) stride: usize,
}

/// Memory that is prefetched while a tile is computed: `lines` cache lines for each [`UNROLL`] steps.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    pub(super) address: PrefetchAddress,
    pub(super) lines: usize,
}

impl Lookahead {
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        if self.lines > 0 {
            self.address.prefetch();
            if self.lines > 1 {
                self.address.skip_bytes(64).prefetch();
                if self.lines > 2 {
                    self.address.skip_bytes(128).prefetch();
                    self.address.skip_bytes(192).prefetch();
                }
            }
            self.address = self.address.skip_bytes(64 * self.lines);
        }
    }
}

/// Spreads the prefetching of the next block of weights over the tiles that use this one, so that
/// memory is busy while the core computes.
pub(super) struct WeightPrefetcher {
    next: PrefetchAddress,
    panel_bytes: usize,
    /// What one tile prefetches for each of its `lines`.
    share_bytes: usize,
    lines: usize,
    /// In shares, of which a panel has [`UNROLL`].
    shares: Range<usize>,
}

impl WeightPrefetcher {
    /// `tiles` is how many register tiles are computed before `next` is needed.
    pub(super) fn new(next: Block<'_>, depth: usize, tiles: usize) -> Self {
        let shares = next.panels * UNROLL;
        Self {
            next: PrefetchAddress::new(next.data.as_ptr().cast()),
            panel_bytes: next.stride * size_of::<f32>(),
            share_bytes: depth / UNROLL * size_of::<[f32; PANEL_WIDTH]>(),
            lines: shares.div_ceil(tiles).next_power_of_two().min(UNROLL),
            shares: 0..shares,
        }
    }

    #[inline(always)]
    fn for_next_tile(&mut self) -> Lookahead {
        let share = self.shares.start;
        let skipped = share / UNROLL * self.panel_bytes + share % UNROLL * self.share_bytes;
        let lines = self.lines.min(self.shares.len());
        self.shares.start += lines;
        Lookahead {
            address: self.next.skip_bytes(skipped),
            lines,
        }
    }
}

/// How many rows a register tile has, and how many such tiles lie side by side.
pub(super) fn geometry(isa: Isa, panels: usize) -> (usize, usize) {
    fn of<S: Panels>(simd: S, panels: usize) -> (usize, usize) {
        (tile_rows(simd, panels), if S::IS_WIDE { 1 } else { panels })
    }
    vectorized!(isa, |simd| of(simd, panels))
}

/// Where the products of [`multiply`] go.
pub(super) struct Target<'t> {
    /// A row of whole panels for each patch.
    pub(super) sums: &'t mut [f32],
    /// Whether the products are added to `sums`.
    pub(super) add: bool,
    /// If it is given, it gets the totals, and `sums` stays as it is.
    pub(super) results: Option<Results<'t>>,
}

/// Multiplies some of the patches by a block.
pub(super) fn multiply(
    isa: Isa,
    patches: &Patches<'_, f32>,
    rows: Range<usize>,
    block: &Block<'_>,
    target: &mut Target<'_>,
    prefetcher: &mut WeightPrefetcher,
) {
    assert!(rows.start < rows.end && rows.end <= patches.pixels());
    assert!((1..=MAX_PANELS).contains(&block.panels) && block.stride <= isize::MAX as usize / 4);
    assert!((block.panels - 1) * block.stride + patches.depth() * PANEL_WIDTH <= block.data.len());
    if target.add || target.results.is_none() {
        assert!(rows.len() * block.panels * PANEL_WIDTH <= target.sums.len());
    }
    if let Some(results) = &target.results {
        let [pixels, columns] = results.sizes();
        assert!(pixels == rows.len() && columns.div_ceil(PANEL_WIDTH) == block.panels);
    }
    // SAFETY: the asserts above cover the rows, the block and the target.
    vectorized!(isa, |simd| unsafe {
        multiply_in(simd, patches, rows, block, target, prefetcher)
    });
}

/// # Safety
///
/// `rows` are among the patches, the block has as much depth as they do, and the target fits both.
#[inline(always)]
unsafe fn multiply_in<S: Panels>(
    simd: S,
    patches: &Patches<'_, f32>,
    rows: Range<usize>,
    block: &Block<'_>,
    target: &mut Target<'_>,
    prefetcher: &mut WeightPrefetcher,
) {
    macro_rules! tile {
        ($rows:expr, $most:literal, $panel:expr, $panels:literal, $is_half:literal) => {{
            let (first, count) = ($rows.start, $rows.len());
            with_tile_rows!(S, count, $most, |R| {
                let column = $panel * PANEL_WIDTH;
                if let Some(results) = &target.results {
                    results.prefetch::<R, $panels>(first + R, column);
                }
                let mut lookahead = prefetcher.for_next_tile();
                let mut totals = [[S::Panel::zeroed(); $panels]; R];
                // SAFETY: `Patches` vouches for its addresses, and the caller for the rest.
                unsafe {
                    let mut weights = block.data.as_ptr().add($panel * block.stride);
                    for (len, addresses) in patches.segments() {
                        let addresses = addresses.as_ptr().add(rows.start + first);
                        let mut starts = [std::ptr::null(); R];
                        for (nth, start) in starts.iter_mut().enumerate() {
                            let address = addresses.add(tile_row::<R>(nth, count)).read();
                            *start = std::ptr::with_exposed_provenance(address);
                        }
                        let panels = (weights, block.stride);
                        accumulate::<S, R, $panels, $is_half>(
                            simd,
                            starts,
                            panels,
                            len,
                            &mut totals,
                            #[inline(always)]
                            || lookahead.advance(),
                        );
                        weights = weights.add(len * PANEL_WIDTH);
                    }
                    let sums = target.sums.as_mut_ptr().cast::<S::Panel>();
                    let corner = sums.wrapping_add(first * block.panels + $panel);
                    if target.add {
                        add_earlier(simd, &mut totals, count, corner, block.panels);
                    }
                    match &target.results {
                        Some(results) => results.store(simd, totals, count, [first, column]),
                        None => store(&totals, count, corner, block.panels),
                    }
                }
            })
        }};
    }
    // With AVX2, half a panel is one vector, and its tiles are higher.
    let has_half = S::LANES == PANEL_WIDTH / 2 && block.ends_in_half;
    let whole_panels = block.panels - usize::from(has_half);
    for part in pieces(0..rows.len(), tile_rows(simd, block.panels)) {
        if S::IS_WIDE {
            match block.panels {
                1 => tile!(part, 8, 0, 1, false),
                2 => tile!(part, 8, 0, 2, false),
                3 => tile!(part, 8, 0, 3, false),
                _ => tile!(part, 6, 0, 4, false),
            }
        } else {
            for panel in 0..whole_panels {
                tile!(part, 6, panel, 1, false);
            }
        }
    }
    if has_half {
        for part in pieces(0..rows.len(), 8) {
            tile!(part, 8, whole_panels, 1, true);
        }
    }
}

/// Adds the products of `R` rows and `P` panels to `totals`, in order along the depth. It calls
/// `each_round` once in [`UNROLL`] steps. With `IS_HALF`, it skips each panel's second half.
///
/// # Safety
///
/// Each of `starts` is valid for `len` reads. So is each panel, for `len` of its rows. They start at
/// `weights`, and lie `stride` apart.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn accumulate<S: Panels, const R: usize, const P: usize, const IS_HALF: bool>(
    simd: S,
    starts: [*const f32; R],
    (mut weights, stride): (*const f32, usize),
    len: usize,
    totals: &mut [[S::Panel; P]; R],
    mut each_round: impl FnMut(),
) {
    let mut at = 0;
    macro_rules! step {
        () => {{
            // SAFETY: fewer than `len` steps have been taken.
            unsafe {
                let mut panels = [S::Panel::zeroed(); P];
                for nth in 0..P {
                    let row = weights.add(nth * stride);
                    panels[nth] = row.cast::<S::Panel>().read_unaligned();
                }
                for row in 0..R {
                    let value = simd.splat_f32s(starts[row].add(at).read());
                    for nth in 0..P {
                        let (sums, vectors) = (totals[row][nth].as_mut(), panels[nth].as_ref());
                        for lane in 0..vectors.len() >> u32::from(IS_HALF) {
                            sums[lane] = simd.mul_add_e_f32s(value, vectors[lane], sums[lane]);
                        }
                    }
                }
                weights = weights.add(PANEL_WIDTH);
                at = at.wrapping_add(1);
            }
        }};
    }
    for _ in 0..len / UNROLL {
        each_round();
        step!();
        step!();
        step!();
        step!();
    }
    for _ in 0..len % UNROLL {
        step!();
    }
}

/// Adds the sums of earlier blocks to a tile that has `count` rows.
///
/// # Safety
///
/// `corner` is valid for that many rows of `P` panels, which start `stride` panels apart.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn add_earlier<S: Panels, const R: usize, const P: usize>(
    simd: S,
    totals: &mut [[S::Panel; P]; R],
    count: usize,
    corner: *const S::Panel,
    stride: usize,
) {
    for row in 0..R {
        for nth in 0..P {
            let at = tile_row::<R>(row, count) * stride + nth;
            // SAFETY: this is one of the caller's rows and panels.
            let earlier = unsafe { corner.add(at).read_unaligned() };
            let (sums, earlier) = (totals[row][nth].as_mut(), earlier.as_ref());
            for lane in 0..earlier.len() {
                sums[lane] = simd.add_f32s(earlier[lane], sums[lane]);
            }
        }
    }
}

/// # Safety
///
/// As for [`add_earlier`].
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn store<Panel: Copy, const R: usize, const P: usize>(
    totals: &[[Panel; P]; R],
    count: usize,
    corner: *mut Panel,
    stride: usize,
) {
    for row in 0..R {
        for nth in 0..P {
            let at = tile_row::<R>(row, count) * stride + nth;
            // SAFETY: this is one of the caller's rows and panels.
            unsafe { corner.add(at).write_unaligned(totals[row][nth]) };
        }
    }
}
