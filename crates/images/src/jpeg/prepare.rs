//! Rewrites a JPEG file so that the library accepts what is whole, and refuses what is not.
//!
//! Pillow passes over stray bytes between segments, but the library's strict mode refuses them, so they
//! are left out. Even that mode makes up zeros for a progressive scan that ends early, so each such
//! scan is checked here, or given an ending that cannot be decoded.

use std::borrow::Cow;

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::PictureSize;

use super::Jpeg;
use super::segment::{RESTART_INTERVAL, START_OF_SCAN, Segment, find_marker};
use crate::header::{cut_short, damaged};

/// The most scans in a file. Each may cost a pass over the whole picture.
pub const MAX_SCANS: usize = 100;

/// Bytes of ones, which no Huffman code is, and enough of them to outlast a run of correction bits.
const GUARD: &[u8] = [[0xff, 0]; 160].as_flattened();

/// The room for the rewritten file, or 0 if the file will do as it is.
pub fn working_bytes(jpeg: &Jpeg) -> usize {
    let is_needed = jpeg.has_stray_bytes || jpeg.is_progressive;
    usize::from(is_needed) * (jpeg.file.len() + MAX_SCANS * GUARD.len())
}

pub fn prepare<'a>(jpeg: &Jpeg<'a>, size: PictureSize) -> Result<Cow<'a, [u8]>> {
    let capacity @ 1.. = working_bytes(jpeg) else {
        return Ok(jpeg.file.into());
    };
    let (start, mut rest) = jpeg.file.split_at(2);
    let mut prepared = Vec::with_capacity(capacity);
    prepared.extend_from_slice(start);
    let mut restart_interval = 0;
    let mut scans = 0;
    while let Some(segment) = Segment::take(&mut rest) {
        prepared.extend_from_slice(segment.bytes);
        match (segment.marker, segment.content()) {
            (RESTART_INTERVAL, &[high, low]) => {
                restart_interval = u16::from_be_bytes([high, low]).into();
            }
            (START_OF_SCAN, _) if !jpeg.is_progressive => break,
            (START_OF_SCAN, header) => {
                scans += 1;
                ensure!(
                    scans <= MAX_SCANS,
                    LimitExceeded,
                    "a JPEG file may have at most {MAX_SCANS} scans"
                );
                let scan = Scan::read(header, jpeg, size)
                    .ok_or_else(|| damaged("JPEG", "a scan's header is malformed"))?;
                let data = take_scan_data(&mut rest)?;
                if scan.ends_early(data, restart_interval) {
                    return Err(damaged("JPEG", "a scan ends early"));
                }
                prepared.extend_from_slice(data);
                prepared.extend_from_slice(GUARD);
            }
            _ => {}
        }
    }
    prepared.extend_from_slice(rest);
    Ok(prepared.into())
}

fn take_scan_data<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    let data = find_marker(rest).and_then(|end| rest.split_off(..end));
    let mut data = data.ok_or_else(|| cut_short("JPEG"))?;
    while let [before_fill @ .., 0xff] = data {
        data = before_fill;
    }
    Ok(data)
}

struct Scan {
    /// The number of minimum coded units.
    units: usize,
    unit_blocks: usize,
    /// Whether each block has one plain bit, and no Huffman code.
    refines_dc: bool,
}

impl Scan {
    fn read(header: &[u8], jpeg: &Jpeg, size: PictureSize) -> Option<Self> {
        let [_, components @ .., first_coefficient, _, approximation] = header else {
            return None;
        };
        let sampling_of = |&[id, _]: &[u8; 2]| {
            let nth = jpeg.components.iter().position(|known| known[0] == id)?;
            jpeg.sampling().nth(nth)
        };
        // In a scan of one component, each block is a unit.
        let ([across, down], unit_blocks) = match components.as_chunks().0 {
            [only] => (sampling_of(only)?, 1),
            several => {
                let blocks = several
                    .iter()
                    .map(|one| sampling_of(one).map(|[x, y]| x * y));
                ([1, 1], blocks.sum::<Option<_>>()?)
            }
        };
        let [unit_width, unit_height] = jpeg.unit();
        Some(Self {
            units: (size.width * across).div_ceil(unit_width)
                * (size.height * down).div_ceil(unit_height),
            unit_blocks,
            refines_dc: *first_coefficient == 0 && approximation >> 4 != 0,
        })
    }

    /// Finds the shortages that the guard does not: of whole restart intervals, and of plain bits.
    fn ends_early(&self, data: &[u8], restart_interval: usize) -> bool {
        let mut restarts = 0;
        let mut payload = data.len();
        for at in memchr::memchr_iter(0xff, data) {
            let is_restart = matches!(data.get(at + 1), Some(0xd0..=0xd7));
            restarts += usize::from(is_restart);
            payload -= 1 + usize::from(is_restart);
        }
        let interval = match restart_interval {
            0 => self.units,
            units => units,
        };
        let bytes_for = |units: usize| (units * self.unit_blocks).div_ceil(8);
        let plain_bytes =
            self.units / interval * bytes_for(interval) + bytes_for(self.units % interval);
        restarts + 1 < self.units.div_ceil(interval) || self.refines_dc && payload < plain_bytes
    }
}
