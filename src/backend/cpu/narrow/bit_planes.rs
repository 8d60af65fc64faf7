//! The one way in which GGUF's blocks pack small fields into bytes.
//!
//! A plane holds `BITS` bits of each code. Its bytes come in spans of `SPAN`. The lowest bits of a
//! span's bytes belong to the first `SPAN` codes, the next bits to the next `SPAN`, and so on.

/// Adds a plane's bits to the codes, `shift` bits up.
#[inline(always)]
pub(super) fn read<const BITS: usize, const SPAN: usize>(
    plane: &[u8],
    shift: u32,
    codes: &mut [u8],
) {
    let rows = codes.as_chunks_mut::<SPAN>().0;
    for (nth, span) in plane.as_chunks::<SPAN>().0.iter().enumerate() {
        for field in 0..8 / BITS {
            let row = &mut rows[nth * (8 / BITS) + field];
            for place in 0..SPAN {
                row[place] |= ((span[place] >> (field * BITS)) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}

/// Fills a plane with the codes' bits from `shift` up.
#[inline(always)]
pub(super) fn write<const BITS: usize, const SPAN: usize>(
    plane: &mut [u8],
    shift: u32,
    codes: &[u8],
) {
    let rows = codes.as_chunks::<SPAN>().0;
    for (nth, span) in plane.as_chunks_mut::<SPAN>().0.iter_mut().enumerate() {
        *span = [0; SPAN];
        for field in 0..8 / BITS {
            let row = &rows[nth * (8 / BITS) + field];
            for place in 0..SPAN {
                span[place] |= ((row[place] >> shift) & ((1 << BITS) - 1)) << (field * BITS);
            }
        }
    }
}
