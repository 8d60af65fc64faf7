//! The bytes of a request's body, from when they arrive until the call reads them.
//!
//! h2 would keep what a busy call has not read yet, up to each stream's window, and no limit would
//! count it. So the inbox takes every frame at once, and moves those that the call leaves unread into
//! reserved memory. The caller gets its window back only as the call reads.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::RecvStream;
use parking_lot::Mutex;
use tenside_core::error::{Error, Result, error};
use tenside_core::memory::{Evictable, HoldsMemory, LARGE_MESSAGE_BYTES, Transit};

use crate::engine::Engine;
use crate::server::windows::WindowRequest;

#[derive(Clone)]
pub(in crate::server) struct Inbox(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// `None` once the call has been shed for lack of memory. h2 then drops any further data.
    stream: Option<RecvStream>,
    /// The bytes that the call has left unread. They come before `fresh`.
    backlog: Option<Evictable<Backlog>>,
    /// Frames that the call has not yet had the chance to read.
    fresh: VecDeque<Bytes>,
    /// Whether the body ended cleanly, once it has ended. The call sees this after the bytes above.
    end: Option<Result<()>>,
    reader: Option<Waker>,
    large_windows: Arc<WindowRequest>,
}

#[derive(Default)]
struct Backlog {
    pieces: VecDeque<Bytes>,
    len: usize,
}

impl HoldsMemory for Backlog {
    fn held_bytes(&self) -> u64 {
        self.len.saturating_sub(LARGE_MESSAGE_BYTES) as u64
    }
}

pub(super) fn evicted() -> Error {
    error!(
        Overloaded,
        "the request stalled while other calls needed its memory"
    )
}

/// Removes up to `max_len` bytes from the first piece.
fn take_front(pieces: &mut VecDeque<Bytes>, max_len: usize) -> Option<Bytes> {
    let first = pieces.front_mut()?;
    match first.len() > max_len {
        true => Some(first.split_to(max_len)),
        false => pieces.pop_front(),
    }
}

impl State {
    /// Takes every frame that h2 has for the stream, and returns their total size.
    fn receive(&mut self, cx: &mut Context<'_>) -> usize {
        let mut received = 0;
        while self.end.is_none()
            && let Some(stream) = &mut self.stream
        {
            match stream.poll_data(cx) {
                Poll::Pending => break,
                Poll::Ready(None) => self.end = Some(Ok(())),
                Poll::Ready(Some(Err(cause))) => {
                    self.end = Some(Err(error!(Cancelled, "the stream broke: {cause}")));
                }
                Poll::Ready(Some(Ok(frame))) if frame.is_empty() => {}
                Poll::Ready(Some(Ok(frame))) => {
                    received += frame.len();
                    self.fresh.push_back(frame);
                }
            }
        }
        received
    }

    /// Wakes the reader if it waits in another task and has something to read. Returns whether it
    /// was woken.
    fn wake_other_task(&mut self, cx: &Context<'_>) -> bool {
        let has_news = !self.fresh.is_empty() || self.end.is_some();
        let reader = self.reader.take_if(|_| has_news);
        let other = reader.filter(|reader| !reader.will_wake(cx.waker()));
        other.map(Waker::wake).is_some()
    }

    /// Copies the unread frames into reserved memory. A frame would keep the connection's whole
    /// buffer alive.
    fn move_to_backlog(&mut self, transit: &Transit) -> Result<()> {
        let len = self.fresh.iter().map(Bytes::len).sum();
        let new_backlog = || transit.evictable(Backlog::default());
        let backlog = self.backlog.get_or_insert_with(new_backlog);
        let moved = backlog.touch(|backlog| {
            let mut buffer = transit.backlog_buffer(len, backlog.len)?;
            self.fresh.drain(..).for_each(|frame| buffer.append(&frame));
            backlog.pieces.push_back(buffer.into_bytes());
            backlog.len += len;
            Ok(())
        });
        moved.unwrap_or_else(|| Err(evicted()))
    }

    /// Stops receiving. The call gets the error `why` once it has read the backlog.
    fn shed(&mut self, why: Error) {
        self.fresh.clear();
        self.stream = None;
        self.end = Some(Err(why));
    }

    fn take(&mut self, max_len: usize) -> Option<Bytes> {
        let take_waiting = |backlog: &mut Backlog| {
            let bytes = take_front(&mut backlog.pieces, max_len)?;
            backlog.len -= bytes.len();
            Some(bytes)
        };
        if let Some(backlog) = &self.backlog {
            match backlog.touch(take_waiting) {
                None => self.shed(evicted()),
                Some(None) => self.backlog = None,
                Some(bytes) => return bytes,
            }
        }
        take_front(&mut self.fresh, max_len)
    }
}

impl Inbox {
    pub(in crate::server) fn new(stream: RecvStream, large_windows: Arc<WindowRequest>) -> Self {
        Self(Arc::new(Mutex::new(State {
            stream: Some(stream),
            large_windows,
            ..State::default()
        })))
    }

    /// An inbox whose whole body has already arrived.
    #[cfg(any(test, fuzzing))]
    pub(in crate::server) fn of_frames(frames: impl Iterator<Item = Bytes>) -> Self {
        Self(Arc::new(Mutex::new(State {
            fresh: frames.collect(),
            end: Some(Ok(())),
            ..State::default()
        })))
    }

    /// Lets the connection's streams send more at a time.
    pub(super) fn widen_windows(&self) {
        self.0.lock().large_windows.make();
    }

    /// Runs `call`, and receives the body meanwhile. The inbox receives nothing outside this
    /// method.
    pub(in crate::server) async fn receive_during<T>(
        &self,
        engine: &Engine,
        mut call: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            let received = state.receive(cx);
            let is_about_to_be_read = state.wake_other_task(cx);
            drop(state);
            engine.metrics.received_bytes.inc_by(received as u64);
            let outcome = call.as_mut().poll(cx);
            let mut state = self.0.lock();
            if outcome.is_pending()
                && !is_about_to_be_read
                && !state.fresh.is_empty()
                && let Err(why) = state.move_to_backlog(&engine.transit)
            {
                state.shed(why);
            }
            outcome
        })
        .await
    }

    /// The next bytes, at least one and up to `max_len`, or `None` at the body's end.
    pub(super) async fn read(&self, max_len: usize) -> Result<Option<Bytes>> {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            if let Some(bytes) = state.take(max_len) {
                if let Some(stream) = &mut state.stream {
                    // This fails only when releasing more bytes than were received.
                    drop(stream.flow_control().release_capacity(bytes.len()));
                }
                return Poll::Ready(Ok(Some(bytes)));
            }
            match &state.end {
                Some(end) => Poll::Ready(end.clone().map(|()| None)),
                None => {
                    state.reader = Some(cx.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }
}
