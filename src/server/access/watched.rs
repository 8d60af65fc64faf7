//! A value that is parsed from files, and reloaded when they change. The files are checked only
//! when the value is used, so an idle server never wakes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

type Contents = Result<Vec<Vec<u8>>, String>;
type Parse<T> = fn(&[Vec<u8>]) -> Result<T, String>;

pub(super) struct Watched<T> {
    what: &'static str,
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    contents: Contents,
    read_at: Instant,
}

fn read(paths: &[PathBuf]) -> Contents {
    let read = |path| std::fs::read(path).map_err(|cause| format!("{path:?}: {cause}"));
    paths.iter().map(read).collect()
}

impl<T> Watched<T> {
    pub(super) fn new(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: Parse<T>,
    ) -> Result<Self, String> {
        let contents = read(&paths).map_err(|cause| format!("{what}: {cause}"))?;
        let value = parse(&contents).map_err(|cause| format!("{what} from {paths:?}: {cause}"))?;
        let state = Mutex::new(State {
            value: Arc::new(value),
            contents: Ok(contents),
            read_at: Instant::now(),
        });
        Ok(Self {
            what,
            paths,
            parse,
            state,
        })
    }

    /// Returns the current value. While the files are invalid, as in the middle of a change, it
    /// returns the last valid one.
    pub(super) fn get(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.read_at.elapsed() < RELOAD_INTERVAL {
            return state.value.clone();
        }
        state.read_at = Instant::now();
        // The lock is released for the read, so a slow disk delays only this caller.
        let contents = parking_lot::MutexGuard::unlocked(&mut state, || read(&self.paths));
        if contents != state.contents {
            match contents
                .clone()
                .and_then(|contents| (self.parse)(&contents))
            {
                Ok(value) => {
                    tracing::info!(what = self.what, "reloaded");
                    state.value = Arc::new(value);
                }
                Err(cause) => {
                    tracing::warn!(
                        what = self.what,
                        ?cause,
                        "cannot reload; keeping the previous files"
                    )
                }
            }
            state.contents = contents;
        }
        state.value.clone()
    }
}
