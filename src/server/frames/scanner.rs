//! Follows the frame boundaries of a connection's inbound bytes, and decides which bytes may pass.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::authority::AuthorityRepair;
use super::frame::{BlockError, HEAD_LEN, HEADERS, Head, HeaderBlock, RST_STREAM};

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(super) struct Scan {
    /// How many bytes at the start of the input pass unchanged.
    pub(super) passed: usize,
    pub(super) stop: Stop,
}

/// What comes after the bytes that passed.
pub(super) enum Stop {
    EndOfInput,
    /// Part of a frame's head or of a header block, which lacks at least this many bytes.
    Incomplete {
        missing: usize,
    },
    /// A RST_STREAM frame that must wait, because the budget of resets is used up.
    OutOfResets,
    /// A header block of `len` bytes, which is to be replaced by `frames`.
    Replace {
        len: usize,
        frames: Vec<u8>,
    },
}

enum Position {
    /// In the preface, with this much of it still to come.
    Preface(&'static [u8]),
    /// This many bytes before the next frame.
    BeforeFrame(usize),
    /// The connection does not speak HTTP/2.
    OtherProtocol,
}

pub(super) struct Scanner {
    position: Position,
    /// `None` after a header block that could not be read, since HPACK's state is then unknown. That
    /// block and all later ones pass unchanged, for h2 to judge.
    repair: Option<AuthorityRepair>,
}

impl Default for Scanner {
    fn default() -> Self {
        Self {
            position: Position::Preface(PREFACE),
            repair: Some(AuthorityRepair::default()),
        }
    }
}

impl Scanner {
    /// The next input must start after the bytes that passed or were replaced.
    pub(super) fn scan(&mut self, input: &[u8], resets_left: &AtomicUsize) -> Scan {
        let mut passed = 0;
        while passed < input.len() {
            match self.step(&input[passed..], resets_left) {
                Ok(len) => passed += len,
                Err(stop) => return Scan { passed, stop },
            }
        }
        let stop = Stop::EndOfInput;
        Scan { passed, stop }
    }

    /// Advances the state machine once, and returns how many bytes pass.
    fn step(&mut self, input: &[u8], resets_left: &AtomicUsize) -> Result<usize, Stop> {
        match self.position {
            Position::Preface(expected) => {
                let len = expected.len().min(input.len());
                self.position = match expected.strip_prefix(&input[..len]) {
                    Some([]) => Position::BeforeFrame(0),
                    Some(rest) => Position::Preface(rest),
                    None => Position::OtherProtocol,
                };
                Ok(len)
            }
            Position::BeforeFrame(0) => {
                self.position = Position::BeforeFrame(self.admit_frame(input, resets_left)?);
                Ok(0)
            }
            Position::BeforeFrame(distance) => {
                let len = distance.min(input.len());
                self.position = Position::BeforeFrame(distance - len);
                Ok(len)
            }
            Position::OtherProtocol => Ok(input.len()),
        }
    }

    /// The length of the frame or the header block that starts `input`, if it may pass unchanged.
    fn admit_frame(&mut self, input: &[u8], resets_left: &AtomicUsize) -> Result<usize, Stop> {
        let Some(head) = Head::parse(input) else {
            let missing = HEAD_LEN - input.len();
            return Err(Stop::Incomplete { missing });
        };
        match head.kind {
            HEADERS => return self.admit_headers(head, input),
            RST_STREAM => match resets_left.load(Relaxed) {
                0 => return Err(Stop::OutOfResets),
                left => resets_left.store(left - 1, Relaxed),
            },
            _ => {}
        }
        Ok(head.frame_len())
    }

    fn admit_headers(&mut self, head: Head, input: &[u8]) -> Result<usize, Stop> {
        let Some(repair) = &mut self.repair else {
            return Ok(head.frame_len());
        };
        match HeaderBlock::parse(head, input) {
            Ok(block) => match repair.apply(&block.fields) {
                Ok(None) => return Ok(block.wire_len),
                Ok(Some(fields)) => {
                    return Err(Stop::Replace {
                        len: block.wire_len,
                        frames: block.frames_with(&fields),
                    });
                }
                Err(_) => {}
            },
            Err(BlockError::Incomplete { missing }) => return Err(Stop::Incomplete { missing }),
            Err(BlockError::Refused) => {}
        }
        self.repair = None;
        Ok(head.frame_len())
    }
}
