//! Reads a caller's files with few waits for a round trip.
//!
//! The tensors' byte ranges are known in advance, so they are requested several chunks ahead, and
//! one chunk may hold many small tensors. A header's length is not known in advance. So any other
//! read fetches a block, whose size doubles while the reads keep moving forward.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::question::{Purpose, Question, ToCaller, ask};
use crate::proto::FileRead;
use crate::proto::file_read::ByteRange;

/// More than HTTP/2's window lets through at once, so that the caller never waits to be asked.
const MAX_CHUNKS_AHEAD: usize = 4;
const MAX_RANGES_IN_A_CHUNK: usize = 1024;
const MIN_BLOCK_BYTES: u64 = 4 << 10;
/// A zip archive's reader goes back and forth between its list of members and their headers.
const MAX_RECENT_BLOCKS: usize = 2;

/// A range of a file that has arrived.
struct Block {
    path: Bytes,
    start: u64,
    bytes: Bytes,
}

impl Block {
    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn end(&self) -> u64 {
        self.start + self.len()
    }

    fn holds(&self, path: &Bytes, offset: u64) -> bool {
        (self.start..self.end()).contains(&offset) && self.path == path
    }

    /// Whether `offset` lies no further past the block's end than the block is long.
    fn leads_to(&self, path: &Bytes, offset: u64) -> bool {
        let gap = offset.checked_sub(self.end());
        gap.is_some_and(|gap| gap <= self.len()) && self.path == path
    }

    fn copy(&self, buffer: &mut [u8], offset: u64) -> usize {
        let rest = &self.bytes[(offset - self.start) as usize..];
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        count
    }
}

/// A chunk that has been asked for.
struct Awaited {
    read: FileRead,
    answer: oneshot::Receiver<Bytes>,
}

impl Awaited {
    /// Waits for the chunk, and splits it into a block for each range.
    fn wait(self) -> io::Result<VecDeque<Block>> {
        let mut chunk = self.answer.blocking_recv().map_err(io::Error::other)?;
        let block = |range: &ByteRange| Block {
            path: self.read.path.clone(),
            start: range.offset,
            bytes: chunk.split_to(range.length as usize),
        };
        Ok(self.read.ranges.iter().map(block).collect())
    }
}

pub(super) struct ReadAhead {
    to_caller: mpsc::UnboundedSender<ToCaller>,
    chunk_bytes: u64,
    /// A range moves from `planned` to `awaited` to `arrived`, where it stays until its last byte
    /// is read.
    planned: VecDeque<(Bytes, Range<u64>)>,
    awaited: VecDeque<Awaited>,
    arrived: VecDeque<Block>,
    /// Blocks from unplanned reads, with the most recently used at the back.
    recent: VecDeque<Block>,
}

impl ReadAhead {
    pub(super) fn new(to_caller: mpsc::UnboundedSender<ToCaller>, chunk_bytes: u64) -> Self {
        Self {
            to_caller,
            chunk_bytes,
            planned: VecDeque::new(),
            awaited: VecDeque::new(),
            arrived: VecDeque::new(),
            recent: VecDeque::new(),
        }
    }

    /// Records that this range will be read, after those that are already planned.
    pub(super) fn plan(&mut self, path: &Bytes, range: Range<u64>) {
        match self.planned.back_mut() {
            _ if range.is_empty() => {}
            Some((last_path, last)) if last.end == range.start && last_path == path => {
                last.end = range.end;
            }
            _ => self.planned.push_back((path.clone(), range)),
        }
    }

    /// Reads at least one byte. `offset` is below `file_len`.
    pub(super) fn read_at(
        &mut self,
        path: &Bytes,
        file_len: u64,
        buffer: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        if self.arrived.is_empty() {
            self.await_next_chunk()?;
        }
        let Some(block) = self.arrived.front().filter(|next| next.holds(path, offset)) else {
            return self.read_unplanned(path, file_len, buffer, offset);
        };
        let count = block.copy(buffer, offset);
        if offset + count as u64 == block.end() {
            self.arrived.pop_front();
        }
        Ok(count)
    }

    fn await_next_chunk(&mut self) -> io::Result<()> {
        while self.awaited.len() < MAX_CHUNKS_AHEAD
            && let Some(read) = self.next_planned_chunk()
        {
            self.awaited.push_back(self.ask(read, Purpose::Tensors));
        }
        if let Some(next) = self.awaited.pop_front() {
            self.recent.clear();
            self.arrived = next.wait()?;
        }
        Ok(())
    }

    fn next_planned_chunk(&mut self) -> Option<FileRead> {
        let path = self.planned.front()?.0.clone();
        let mut ranges = Vec::new();
        let mut room = self.chunk_bytes;
        while room > 0
            && ranges.len() < MAX_RANGES_IN_A_CHUNK
            && let Some((_, range)) = self.planned.front_mut().filter(|next| next.0 == path)
        {
            let length = room.min(range.end - range.start);
            ranges.push(ByteRange {
                offset: range.start,
                length,
            });
            room -= length;
            range.start += length;
            if range.is_empty() {
                self.planned.pop_front();
            }
        }
        Some(FileRead { path, ranges })
    }

    fn read_unplanned(
        &mut self,
        path: &Bytes,
        file_len: u64,
        buffer: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        let block = match self.take_recent(|block| block.holds(path, offset)) {
            Some(block) => block,
            None => {
                let length = self
                    .take_recent(|block| block.leads_to(path, offset))
                    .map_or(MIN_BLOCK_BYTES, |previous| 2 * previous.len())
                    .max(buffer.len() as u64)
                    .min(self.chunk_bytes)
                    .min(file_len - offset);
                self.fetch(path, ByteRange { offset, length })?
            }
        };
        let count = block.copy(buffer, offset);
        if self.recent.len() == MAX_RECENT_BLOCKS {
            self.recent.pop_front();
        }
        self.recent.push_back(block);
        Ok(count)
    }

    fn take_recent(&mut self, fits: impl Fn(&Block) -> bool) -> Option<Block> {
        let index = self.recent.iter().position(fits)?;
        self.recent.remove(index)
    }

    fn fetch(&self, path: &Bytes, range: ByteRange) -> io::Result<Block> {
        let read = FileRead {
            path: path.clone(),
            ranges: vec![range],
        };
        let block = self.ask(read, Purpose::Header).wait()?.pop_front();
        Ok(block.expect("each range gives a block"))
    }

    fn ask(&self, read: FileRead, purpose: Purpose) -> Awaited {
        let answer = ask(&self.to_caller, |sender| {
            Question::Read(read.clone(), purpose, sender)
        });
        Awaited { read, answer }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE_LEN: u64 = 1 << 20;
    const CHUNK_BYTES: u64 = 64 << 10;
    static PATHS: [Bytes; 2] = [Bytes::from_static(b"a"), Bytes::from_static(b"b")];

    fn content(path: &Bytes, range: Range<u64>) -> Vec<u8> {
        range.map(|at| (at % 251) as u8 ^ path[0]).collect()
    }

    /// Gives the questions that a caller was asked while `use_files` ran.
    fn asked(use_files: impl FnOnce(&mut ReadAhead)) -> Vec<FileRead> {
        let (to_caller, mut received) = mpsc::unbounded_channel();
        let caller = std::thread::spawn(move || {
            let mut reads = Vec::new();
            while let Some(ToCaller::Question(Question::Read(read, _, answer))) =
                received.blocking_recv()
            {
                let part = |range: &ByteRange| {
                    assert!(range.offset + range.length <= FILE_LEN);
                    content(&read.path, range.offset..range.offset + range.length)
                };
                let chunk: Bytes = read.ranges.iter().flat_map(part).collect();
                assert!(chunk.len() as u64 <= CHUNK_BYTES);
                drop(answer.send(chunk));
                reads.push(read);
            }
            reads
        });
        use_files(&mut ReadAhead::new(to_caller, CHUNK_BYTES));
        caller.join().unwrap()
    }

    fn check_read(reads: &mut ReadAhead, path: &Bytes, range: Range<u64>) {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let mut done = 0;
        while done < bytes.len() {
            let offset = range.start + done as u64;
            done += reads
                .read_at(path, FILE_LEN, &mut bytes[done..], offset)
                .unwrap();
        }
        assert_eq!(bytes, content(path, range));
    }

    #[test]
    fn small_planned_ranges_share_questions_and_what_lies_between_is_not_asked_for() {
        let ranges = (0..4096).map(|nth| nth * 32..nth * 32 + 8);
        let questions = asked(|reads| {
            ranges
                .clone()
                .for_each(|range| reads.plan(&PATHS[0], range));
            ranges.for_each(|range| check_read(reads, &PATHS[0], range));
        });
        let asked_ranges = questions.iter().flat_map(|read| &read.ranges);
        assert_eq!(
            asked_ranges.map(|range| range.length).sum::<u64>(),
            4096 * 8
        );
        assert_eq!(questions.len(), 4);
    }

    #[test]
    fn a_header_that_is_read_in_small_steps_takes_few_questions() {
        let steps = (0..FILE_LEN).step_by(64).map(|start| start..start + 64);
        let questions = asked(|reads| steps.for_each(|range| check_read(reads, &PATHS[0], range)));
        assert_eq!(questions.len(), 20);
    }

    #[test]
    fn reads_give_the_files_bytes_whether_or_not_they_follow_the_plan() {
        let mut state = 1u64;
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) % bound
        };
        for _ in 0..20 {
            let mut draw = |_| {
                let start = below(FILE_LEN);
                let scale = 1 << below(18);
                let end = FILE_LEN.min(start + below(scale));
                (&PATHS[below(2) as usize], start..end, below(12))
            };
            let steps: Vec<_> = (0..30).map(&mut draw).collect();
            asked(|reads| {
                // One step in twelve is not planned, and one is planned but never read.
                for (path, range, _) in steps.iter().filter(|step| step.2 != 0) {
                    reads.plan(path, range.clone());
                }
                for (path, range, _) in steps.iter().filter(|step| step.2 != 1) {
                    check_read(reads, path, range.clone());
                }
            });
        }
    }
}
