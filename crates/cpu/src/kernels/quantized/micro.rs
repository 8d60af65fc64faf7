//! Sums products of 8-bit codes and packed i8 weights in registers, with the same exact result on
//! every instruction set.

use bytemuck::{Pod, Zeroable};
use tenside_core::kernel::{IntegerConv, PANEL_WIDTH};

use crate::Cpu;
use crate::simd::prefetch::PrefetchAddress;

pub(super) const CACHE_LINE: usize = 64;
pub(super) const QUAD_LEN: usize = IntegerConv::QUAD_LEN;
/// The bytes of one quad from each filter of a panel.
pub(super) const PANEL_QUAD_BYTES: usize = PANEL_WIDTH * QUAD_LEN;
pub(super) const STRIP_PANELS: usize = 4;
pub(super) const STRIP_LEN: usize = STRIP_PANELS * PANEL_WIDTH;

/// One row's sums in a strip.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct StripSums(pub(super) [i32; STRIP_LEN]);

/// A quad that was taken out of its row, since it is too large to be summed in i16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outlier {
    pub(super) row: u16,
    pub(super) quad: u16,
    pub(super) codes: u32,
}

/// Some rows of codes, and the panels of a strip, over a part of the depth.
pub(super) struct Block<'a> {
    pub(super) codes: &'a [u8],
    pub(super) row_stride: usize,
    pub(super) weights: &'a [u8],
    pub(super) panel_stride: usize,
    pub(super) panels: usize,
    pub(super) quads: usize,
    /// What each row's sums start from. Without it, they go on from what they hold.
    pub(super) initial: Option<&'a StripSums>,
    /// One for each row.
    pub(super) sums: &'a mut [StripSums],
    pub(super) ahead: &'a mut Lookahead,
    /// Lines that are needed soon. One is prefetched for each quad, since many at once would stall.
    pub(super) wanted: &'a [PrefetchAddress],
    /// What was taken out of these rows, for a kernel on small codes.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(super) outliers: &'a [Outlier],
    /// The first row's number, as outliers count.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(super) first_row: usize,
}

impl Block<'_> {
    /// Where the first quad of a vector of columns lies in `weights`.
    #[inline(always)]
    pub(super) fn offset_of<D: Dot>(&self, vector: usize) -> usize {
        let column = vector * D::LANES;
        column / PANEL_WIDTH * self.panel_stride + column % PANEL_WIDTH * QUAD_LEN
    }
}

/// Goes through the weights that are needed next, and prefetches a little for each quad.
#[derive(Clone, Copy)]
pub(super) struct Lookahead {
    pub(super) address: PrefetchAddress,
    pub(super) step: usize,
}

/// The products of one quad of codes with a quad of weights in each lane.
///
/// # Safety
///
/// The caller of each function has checked that the CPU has the instructions. A pointer is valid
/// for `LANES` sums, `LANES` quads of weights or `QUAD_BYTES` bytes of codes, and need not be aligned.
#[allow(clippy::missing_safety_doc)]
pub(super) trait Dot: Sized {
    const LANES: usize;
    /// 4 for a quad as it is, or 8 for one that [`widen`] has made.
    const QUAD_BYTES: usize;
    /// Whether the codes are i8, and not u8.
    const TAKES_SIGNED_CODES: bool = false;
    /// `LANES` of i32.
    type Sums: Pod;
    type Weights: Copy;
    type Quad: Copy;

    unsafe fn weights(from: *const u8) -> Self::Weights;
    unsafe fn quad(from: *const u8) -> Self::Quad;
    unsafe fn add(sums: Self::Sums, quad: Self::Quad, weights: Self::Weights) -> Self::Sums;

    /// As [`register_tile`].
    #[inline(always)]
    unsafe fn tile<const R: usize, const V: usize>(
        block: &mut Block<'_>,
        row: usize,
        vector: usize,
    ) -> usize {
        // SAFETY: as the caller promises.
        unsafe { register_tile::<Self, R, V>(block, row, vector) }
    }
}

/// A quad as four u16: its first and third codes, and then its second and fourth.
#[inline(always)]
pub(super) fn widen(quad: u32) -> [u32; 2] {
    [quad & 0x00FF_00FF, (quad >> 8) & 0x00FF_00FF]
}

#[derive(Clone, Copy)]
pub(super) struct MicroKernel {
    /// How many rows it takes at once.
    pub(super) rows: usize,
    /// How many register tiles cover a strip.
    pub(super) passes: usize,
    pub(super) quad_bytes: usize,
    pub(super) takes_signed_codes: bool,
    multiply: unsafe fn(&mut Block<'_>),
}

impl MicroKernel {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(super) fn choose(cpu: &Cpu, has_small_weights: bool) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = super::x86::choose(cpu, has_small_weights) {
            return kernel;
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(kernel) = super::neon::choose(cpu) {
            return kernel;
        }
        // SAFETY: it needs no special instructions.
        unsafe { Self::new::<Portable>([4, 2], multiply::<Portable, 4, 2>) }
    }

    /// A faster kernel, for rows whose outliers have been taken out.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(super) fn for_small_codes(cpu: &Cpu) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        return super::x86::for_small_codes(cpu);
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// # Safety
    ///
    /// `multiply` is [`multiply`] with `D`, whose instructions the CPU has.
    pub(super) unsafe fn new<D: Dot>(
        [rows, vectors]: [usize; 2],
        multiply: unsafe fn(&mut Block<'_>),
    ) -> Self {
        Self {
            rows,
            passes: STRIP_LEN / (vectors * D::LANES),
            quad_bytes: D::QUAD_BYTES,
            takes_signed_codes: D::TAKES_SIGNED_CODES,
            multiply,
        }
    }

    /// Adds a block's products to its sums.
    #[inline]
    pub(super) fn multiply(&self, mut block: Block<'_>) {
        let holds = |bytes: &[u8], count: usize, stride: usize, quad_bytes: usize| {
            let last = count.saturating_sub(1).saturating_mul(stride);
            last.saturating_add(block.quads.saturating_mul(quad_bytes)) <= bytes.len()
        };
        let rows = block.sums.len();
        assert!(
            block.panels <= STRIP_PANELS
                && holds(block.codes, rows, block.row_stride, self.quad_bytes)
                && holds(
                    block.weights,
                    block.panels,
                    block.panel_stride,
                    PANEL_QUAD_BYTES
                ),
            "a block leaves its operands"
        );
        // SAFETY: the caller of `new` checked for the instructions, and the bounds are checked above.
        unsafe { (self.multiply)(&mut block) }
    }
}

/// Covers a block with register tiles of at most `R` rows and `V` vectors.
///
/// # Safety
///
/// The CPU has the instructions of `D`, and the block lies inside its slices.
#[inline(always)]
pub(super) unsafe fn multiply<D: Dot, const R: usize, const V: usize>(block: &mut Block<'_>) {
    let vectors = block.panels * PANEL_WIDTH / D::LANES;
    let mut vector = 0;
    while vector < vectors {
        // SAFETY: as the caller promises, and each arm takes no more vectors than are left.
        vector += unsafe {
            match vectors - vector {
                left if left >= V => all_rows::<D, R, V>(block, vector),
                2.. if V > 2 => all_rows::<D, R, 2>(block, vector),
                _ => all_rows::<D, R, 1>(block, vector),
            }
        };
    }
}

/// Returns `V`.
///
/// # Safety
///
/// As for [`multiply`], and the block has `V` vectors from `vector` on.
#[inline(always)]
unsafe fn all_rows<D: Dot, const R: usize, const V: usize>(
    block: &mut Block<'_>,
    vector: usize,
) -> usize {
    let mut row = 0;
    while row < block.sums.len() {
        // SAFETY: as the caller promises, and each arm takes no more rows than are left.
        row += unsafe {
            match block.sums.len() - row {
                left if left >= R => D::tile::<R, V>(block, row, vector),
                4.. if R > 4 => D::tile::<4, V>(block, row, vector),
                2.. => D::tile::<2, V>(block, row, vector),
                _ => D::tile::<1, V>(block, row, vector),
            }
        };
    }
    V
}

/// Returns `R`.
///
/// # Safety
///
/// As for [`all_rows`], and the block has `R` rows from `first_row` on.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn register_tile<D: Dot, const R: usize, const V: usize>(
    block: &mut Block<'_>,
    first_row: usize,
    first_vector: usize,
) -> usize {
    // SAFETY: every offset is within the rows, the vectors and the quads that the caller promises.
    unsafe {
        let mut codes = block.codes.as_ptr().add(first_row * block.row_stride);
        let row_stride = block.row_stride;
        let mut columns = [block.weights.as_ptr(); V];
        for nth in 0..V {
            columns[nth] = columns[nth].add(block.offset_of::<D>(first_vector + nth));
        }
        let stored = block.sums.as_mut_ptr().add(first_row);
        let mut sums = [[D::Sums::zeroed(); V]; R];
        for row in 0..R {
            let from = match block.initial {
                Some(initial) => std::ptr::from_ref(initial),
                None => stored.add(row).cast_const(),
            };
            for nth in 0..V {
                sums[row][nth] = from.cast::<D::Sums>().add(first_vector + nth).read();
            }
        }
        let mut ahead = *block.ahead;
        let wanted = block.wanted;
        for quad in 0..block.quads {
            ahead.address.prefetch();
            ahead.address = ahead.address.skip_bytes(ahead.step);
            if let Some(line) = wanted.get(quad) {
                line.prefetch();
            }
            add_quad::<D, R, V>(&mut sums, (codes, row_stride), &columns, quad);
            codes = codes.add(D::QUAD_BYTES);
        }
        *block.ahead = ahead;
        block.wanted = wanted.get(block.quads..).unwrap_or_default();
        for row in 0..R {
            for nth in 0..V {
                let to = stored.add(row).cast::<D::Sums>().add(first_vector + nth);
                to.write(sums[row][nth]);
            }
        }
    }
    R
}

/// Adds the products of one quad in each of `R` rows, and quad number `quad` of `V` vectors of columns.
///
/// # Safety
///
/// The CPU has the instructions of `D`, and those quads can be read.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn add_quad<D: Dot, const R: usize, const V: usize>(
    sums: &mut [[D::Sums; V]; R],
    (codes, row_stride): (*const u8, usize),
    columns: &[*const u8; V],
    quad: usize,
) {
    // SAFETY: as the caller promises.
    unsafe {
        let mut weights = [D::weights(columns[0].add(quad * PANEL_QUAD_BYTES)); V];
        for nth in 1..V {
            weights[nth] = D::weights(columns[nth].add(quad * PANEL_QUAD_BYTES));
        }
        for row in 0..R {
            let own = D::quad(codes.add(row * row_stride));
            for nth in 0..V {
                sums[row][nth] = D::add(sums[row][nth], own, weights[nth]);
            }
        }
    }
}

/// Widening products of i16, which a compiler can vectorise for most CPUs.
struct Portable;

#[allow(clippy::needless_range_loop)]
impl Dot for Portable {
    const LANES: usize = 8;
    const QUAD_BYTES: usize = QUAD_LEN;
    type Sums = [i32; 8];
    type Weights = [[i16; 8]; QUAD_LEN];
    type Quad = [u8; QUAD_LEN];

    #[inline(always)]
    unsafe fn weights(from: *const u8) -> Self::Weights {
        // SAFETY: the caller gives a quad for each lane.
        let quads = unsafe { from.cast::<[[i8; QUAD_LEN]; 8]>().read() };
        let mut weights = [[0; 8]; QUAD_LEN];
        for lane in 0..8 {
            for nth in 0..QUAD_LEN {
                weights[nth][lane] = quads[lane][nth].into();
            }
        }
        weights
    }

    #[inline(always)]
    unsafe fn quad(from: *const u8) -> Self::Quad {
        // SAFETY: the caller gives a quad.
        unsafe { from.cast::<Self::Quad>().read() }
    }

    #[inline(always)]
    unsafe fn add(mut sums: Self::Sums, quad: Self::Quad, weights: Self::Weights) -> Self::Sums {
        for nth in 0..QUAD_LEN {
            for lane in 0..8 {
                let product = i32::from(quad[nth]) * i32::from(weights[nth][lane]);
                sums[lane] = sums[lane].wrapping_add(product);
            }
        }
        sums
    }
}
