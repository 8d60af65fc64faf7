//! Chooses which of a text's tokens stay within a maximum length.

use tenside_core::error::Result;

use crate::meter::Meter;

/// Counts a text's ids, and stores those that truncation may keep.
pub struct Kept {
    ids: Vec<u32>,
    count: usize,
    room: usize,
    /// The count after which more ids change nothing.
    enough: usize,
    truncates_on_left: bool,
}

impl Kept {
    /// The count is exact if it is below both `room` and `counts_to`, and otherwise at least the
    /// larger of them.
    pub fn new(room: usize, counts_to: usize, truncates_on_left: bool) -> Self {
        Self {
            ids: Vec::new(),
            count: 0,
            room,
            enough: match truncates_on_left {
                true => usize::MAX,
                false => room.max(counts_to),
            },
            truncates_on_left,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_enough(&self) -> bool {
        self.count >= self.enough
    }

    #[inline]
    pub fn push(&mut self, id: u32, meter: &mut Meter) -> Result<()> {
        self.count += 1;
        if self.ids.len() >= self.room {
            if !self.truncates_on_left {
                return Ok(());
            } else if self.ids.len() - self.room > self.room {
                self.ids.drain(..self.ids.len() - self.room);
            }
        }
        meter.grow(&mut self.ids, 1)?;
        self.ids.push(id);
        Ok(())
    }

    /// The ids that remain if the text is cut to `len`, which is at most the room.
    pub fn cut_to(&self, len: usize) -> &[u32] {
        let len = len.min(self.ids.len());
        match self.truncates_on_left {
            true => &self.ids[self.ids.len() - len..],
            false => &self.ids[..len],
        }
    }
}

/// How far one text of a pair must be counted. An odd token goes to the text with more tokens, however
/// many both lose.
pub fn count_needed_in_pair(room: usize) -> usize {
    if room % 2 == 1 { usize::MAX } else { 0 }
}

/// The ids that remain of each text of a pair.
pub fn cut_pair(both: [&Kept; 2], room: usize) -> [&[u32]; 2] {
    let lens = share(room, both.map(Kept::count));
    [both[0].cut_to(lens[0]), both[1].cut_to(lens[1])]
}

/// The most tokens that each text of a pair keeps. The shorter text has up to half of the room,
/// rounded down, and the longer has the rest. In a tie the second counts as the longer.
fn share(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    match first <= second {
        true => [shorter, room - shorter],
        false => [room - shorter, shorter],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longer_text_loses_tokens_first() {
        assert_eq!(share(5, [30, 20]), [3, 2]);
        assert_eq!(share(5, [20, 30]), [2, 3]);
        assert_eq!(share(5, [20, 20]), [2, 3]);
        assert_eq!(share(6, [20, 1]), [5, 1]);
        assert_eq!(share(6, [0, 9]), [0, 6]);
        assert_eq!(share(0, [4, 9]), [0, 0]);
    }
}
