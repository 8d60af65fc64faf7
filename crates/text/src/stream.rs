//! Passes a text through a tokenizer's stages a chunk at a time.
//!
//! The library's own `encode` takes a whole text at once, cannot be cancelled, and leaves buffers as
//! large as that text in a pool. Here each stage handles what later text cannot change and holds the
//! rest back, so the tokens are the same, but work can stop as soon as there are enough.

use tenside_core::error::{Error, ensure};

use crate::meter::Meter;
use crate::truncation::Kept;

pub const CHUNK_BYTES: usize = 2 << 10;
/// The most that a stage takes at once if its work is slow and cannot be cancelled.
pub const MAX_UNBROKEN_BYTES: usize = 1 << 20;
/// Unicode's longest expansions make a text 11 times as long, and a byte-level alphabet doubles that.
const MAX_GROWTH: usize = 32;

/// Why a text was not read to its end.
pub enum Stop {
    HasEnough,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Flow<T = ()> = Result<T, Stop>;

/// One step from text to tokens. It sees a series of pieces: the runs of text between added tokens,
/// or for the model, words.
pub trait Stage {
    /// Handles the start of `text`, and says how many bytes that was. The rest comes again with more
    /// text after it. `is_last` ends the piece, and then all of `text` must be handled.
    fn run(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow<usize>;

    /// The most bytes that may be left unhandled.
    fn max_held_bytes(&self) -> usize {
        usize::MAX
    }
}

/// A stage, and the text that waits for it.
pub struct Link<'a> {
    stage: Box<dyn Stage + 'a>,
    held: String,
    /// Held text is tried again once it has doubled, which keeps the total work linear.
    retry_len: usize,
    seen_bytes: usize,
}

impl<'a> Link<'a> {
    pub fn new(stage: impl Stage + 'a) -> Self {
        Self {
            stage: Box::new(stage),
            held: String::new(),
            retry_len: 0,
            seen_bytes: 0,
        }
    }

    fn feed(&mut self, text: &str, is_last: bool, next: &mut Next) -> Flow {
        next.meter.work(text.len() + 1)?;
        if self.held.is_empty() {
            let handled = self.stage.run(text, is_last, next)?;
            if is_last {
                return Ok(());
            }
            next.meter.append(&mut self.held, &text[handled..])?;
        } else {
            next.meter.append(&mut self.held, text)?;
            if !is_last && self.held.len() < self.retry_len {
                return Ok(());
            }
            let handled = self.stage.run(&self.held, is_last, next)?;
            self.held.drain(..handled);
        }
        let max = self.stage.max_held_bytes();
        self.retry_len = (2 * self.held.len()).min(max.saturating_add(1));
        Ok(check_unbroken(self.held.len(), max)?)
    }
}

fn check_unbroken(len: usize, max: usize) -> Result<(), Error> {
    ensure!(
        len <= max,
        LimitExceeded,
        "the text has a run of more than {max} bytes that this tokenizer cannot split"
    );
    Ok(())
}

fn check_growth(seen_bytes: usize, text_bytes: usize) -> Result<(), Error> {
    ensure!(
        seen_bytes <= MAX_GROWTH * (text_bytes + 64),
        LimitExceeded,
        "the tokenizer's normalizers make the text more than {MAX_GROWTH} times as long"
    );
    Ok(())
}

/// The stages after the current one, and what all the stages share.
pub struct Next<'n, 'stage, 'call> {
    pub links: &'n mut [Link<'stage>],
    pub meter: &'n mut Meter<'call>,
    pub kept: &'n mut Kept,
    pub text_bytes: usize,
    pub chunk_bytes: usize,
}

impl Next<'_, '_, '_> {
    /// Gives text to the next stage. `is_last` ends the piece.
    pub fn push(&mut self, mut text: &str, is_last: bool) -> Flow {
        let (link, links) = (self.links.split_first_mut()).expect("the model pushes no text");
        link.seen_bytes += text.len();
        check_growth(link.seen_bytes, self.text_bytes)?;
        let mut next = Next {
            links,
            meter: self.meter,
            kept: self.kept,
            text_bytes: self.text_bytes,
            chunk_bytes: self.chunk_bytes,
        };
        while text.len() > self.chunk_bytes {
            let (chunk, rest) = text.split_at(text.ceil_char_boundary(self.chunk_bytes));
            link.feed(chunk, false, &mut next)?;
            text = rest;
        }
        match text.is_empty() && !is_last {
            true => Ok(()),
            false => link.feed(text, is_last, &mut next),
        }
    }

    /// Adds ids that no later text can change, and stops the stream if there are now enough.
    #[inline]
    pub fn emit(&mut self, ids: impl IntoIterator<Item = u32>) -> Flow {
        for id in ids {
            self.kept.push(id, self.meter)?;
        }
        match self.kept.has_enough() {
            true => Err(Stop::HasEnough),
            false => Ok(()),
        }
    }
}

/// Where the last `count` characters of `text` begin, or 0 if it has fewer.
pub fn start_of_last_chars(text: &str, count: usize) -> usize {
    (text.char_indices().nth_back(count - 1)).map_or(0, |(start, _)| start)
}
