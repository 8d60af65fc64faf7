//! Counts the groups of prefix codes in a lossless WebP frame, before the library builds their tables.
//!
//! A frame of any size may have 65,536 groups, and their tables may be hundreds of times the size of
//! the file. The count lies behind the frame's transforms, so this reads through those and keeps
//! nothing. RFC 9649, section 3, has the format.

use tenside_core::backend::Cancel;
use tenside_core::error::Result;

use crate::header::{cut_short, damaged};

const LITERALS: usize = 256;
const LENGTH_SYMBOLS: usize = 24;
const DISTANCE_SYMBOLS: usize = 40;
const MAX_CACHE_BITS: usize = 11;
const MAX_CODE_LEN: usize = 15;

/// The order in which the lengths of the code for lengths are stored.
const LENGTH_ORDER: [usize; 19] = [
    17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
];

/// `data` is what follows the frame's header.
pub fn count(data: &[u8], mut width: usize, height: usize, cancel: &Cancel) -> Result<usize> {
    let mut bits = Bits { data, position: 0 };
    let mut seen = [false; 4];
    while bits.flag()? {
        let transform = bits.take(2)?;
        if std::mem::replace(&mut seen[transform], true) {
            return Err(damaged("WebP", "it repeats a transform"));
        }
        match transform {
            // A predictor or a colour transform has a value for each block.
            0 | 1 => _ = bits.read_blocks(width, height, cancel)?,
            // Subtracting green needs no data.
            2 => {}
            // A small palette packs several pixels into one.
            _ => {
                let colours = bits.take(8)? + 1;
                bits.read_image(colours, cancel)?;
                width = width.div_ceil(match colours {
                    ..=2 => 8,
                    3..=4 => 4,
                    5..=16 => 2,
                    _ => 1,
                });
            }
        }
    }
    bits.read_cache_len()?;
    match bits.flag()? {
        true => Ok(bits.read_blocks(width, height, cancel)? + 1),
        false => Ok(1),
    }
}

/// A canonical prefix code.
struct Code {
    /// How many codes have each length.
    counts: [usize; MAX_CODE_LEN + 1],
    /// The symbols in the order of their codes.
    symbols: Vec<u16>,
}

impl Code {
    fn new(lengths: &[u8]) -> Self {
        let mut symbols: Vec<u16> = (0..lengths.len() as u16).collect();
        symbols.retain(|&symbol| lengths[usize::from(symbol)] > 0);
        symbols.sort_by_key(|&symbol| lengths[usize::from(symbol)]);
        let mut counts = [0; MAX_CODE_LEN + 1];
        for &len in lengths {
            counts[usize::from(len)] += 1;
        }
        Self { counts, symbols }
    }
}

struct Bits<'a> {
    data: &'a [u8],
    position: usize,
}

impl Bits<'_> {
    fn flag(&mut self) -> Result<bool> {
        let byte = (self.data.get(self.position / 8)).ok_or_else(|| cut_short("WebP"))?;
        let bit = byte >> (self.position % 8) & 1;
        self.position += 1;
        Ok(bit == 1)
    }

    fn take(&mut self, count: usize) -> Result<usize> {
        (0..count).try_fold(0, |number, nth| {
            Ok(number | usize::from(self.flag()?) << nth)
        })
    }

    fn symbol(&mut self, code: &Code) -> Result<usize> {
        if let [only] = code.symbols[..] {
            return Ok(only.into());
        }
        let mut shorter = 0;
        let mut rank = 0;
        for &count in &code.counts[1..] {
            rank = 2 * rank + usize::from(self.flag()?);
            if rank < count {
                return Ok(code.symbols[shorter + rank].into());
            }
            shorter += count;
            rank -= count;
        }
        Err(damaged("WebP", "a prefix code is incomplete"))
    }

    /// A copy's length or distance, from its symbol and the bits after it.
    fn extent(&mut self, symbol: usize) -> Result<usize> {
        if symbol < 4 {
            return Ok(symbol + 1);
        }
        let extra_bits = symbol / 2 - 1;
        Ok(((2 + symbol % 2) << extra_bits) + self.take(extra_bits)? + 1)
    }

    fn read_cache_len(&mut self) -> Result<usize> {
        if !self.flag()? {
            return Ok(0);
        }
        match self.take(4)? {
            bits @ 1..=MAX_CACHE_BITS => Ok(1 << bits),
            _ => Err(damaged("WebP", "its colour cache has a wrong size")),
        }
    }

    fn read_code(&mut self, alphabet: usize) -> Result<Code> {
        if self.flag()? {
            let has_two = self.flag()?;
            let first_bits = if self.flag()? { 8 } else { 1 };
            let mut symbols = vec![self.take(first_bits)? as u16];
            if has_two {
                symbols.push(self.take(8)? as u16);
            }
            if symbols
                .iter()
                .any(|&symbol| usize::from(symbol) >= alphabet)
            {
                return Err(damaged("WebP", "a prefix code has an unknown symbol"));
            }
            // The library keeps the two in the order of the file, and this must read as it does.
            let counts = std::array::from_fn(|len| usize::from(len == 1) * symbols.len());
            return Ok(Code { counts, symbols });
        }
        let mut length_lengths = [0; LENGTH_ORDER.len()];
        for &symbol in &LENGTH_ORDER[..4 + self.take(4)?] {
            length_lengths[symbol] = self.take(3)? as u8;
        }
        let length_code = Code::new(&length_lengths);
        let mut stored = alphabet;
        if self.flag()? {
            let bits = 2 + 2 * self.take(3)?;
            stored = 2 + self.take(bits)?;
        }
        let mut lengths = Vec::new();
        let mut last_used = 8;
        while stored > 0 && lengths.len() < alphabet {
            stored -= 1;
            let (len, repeats) = match self.symbol(&length_code)? {
                16 => (last_used, 3 + self.take(2)?),
                17 => (0, 3 + self.take(3)?),
                18 => (0, 11 + self.take(7)?),
                len => (len as u8, 1),
            };
            lengths.resize(alphabet.min(lengths.len() + repeats), len);
            if len > 0 {
                last_used = len;
            }
        }
        Ok(Code::new(&lengths))
    }

    /// Reads a block size, and an image with one pixel for each block.
    fn read_blocks(&mut self, width: usize, height: usize, cancel: &Cancel) -> Result<usize> {
        let side = 4 << self.take(3)?;
        self.read_image(width.div_ceil(side) * height.div_ceil(side), cancel)
    }

    /// Gives the largest number that a pixel's red and green make, which is how a block names its
    /// group. Copies and the cache only repeat earlier pixels, so they are not followed.
    fn read_image(&mut self, pixels: usize, cancel: &Cancel) -> Result<usize> {
        let cache_len = self.read_cache_len()?;
        let green = self.read_code(LITERALS + LENGTH_SYMBOLS + cache_len)?;
        let red = self.read_code(LITERALS)?;
        let blue = self.read_code(LITERALS)?;
        let alpha = self.read_code(LITERALS)?;
        let distance = self.read_code(DISTANCE_SYMBOLS)?;
        let mut largest = 0;
        let mut done = 0;
        let mut next_check = 0;
        while done < pixels {
            if done >= next_check {
                cancel.check()?;
                next_check = done + (1 << 13);
            }
            let symbol = self.symbol(&green)?;
            done += 1;
            if symbol < LITERALS {
                largest = largest.max(self.symbol(&red)? << 8 | symbol);
                self.symbol(&blue)?;
                self.symbol(&alpha)?;
            } else if symbol < LITERALS + LENGTH_SYMBOLS {
                done += self.extent(symbol - LITERALS)? - 1;
                let symbol = self.symbol(&distance)?;
                self.extent(symbol)?;
            }
        }
        Ok(largest)
    }
}
