//! The settings after a token, such as `memory=25%`, which give its identity's share of the server.

use crate::arena::Share;

/// What each of several identities may take of a limit, unless the file says otherwise.
const DEFAULT_FRACTION: f64 = 0.75;
const MAX_WEIGHT: u32 = 100;
const KEYS: [&str; 7] = [
    "weight",
    "share",
    "memory",
    "sessions",
    "connections",
    "calls",
    "queue",
];

/// What an identity's lines have set, in the order of [`KEYS`].
#[derive(Default)]
pub(super) struct Settings([Option<f64>; KEYS.len()]);

fn parse_weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|it| (1..=MAX_WEIGHT).contains(it));
    let weight = weight.ok_or_else(|| format!("weight is a whole number from 1 to {MAX_WEIGHT}"));
    weight.map(f64::from)
}

fn parse_fraction(key: &str, text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|it| it.parse::<f64>().ok());
    let percent = percent.filter(|&percent| percent > 0.0 && percent <= 100.0);
    let percent =
        percent.ok_or_else(|| format!("{key} is above 0% and up to 100%, as in {key}=25%"));
    Ok(percent? / 100.0)
}

impl Settings {
    /// The word may be a misplaced token, so errors do not quote it.
    pub(super) fn add(&mut self, word: &str) -> Result<(), String> {
        let setting = word.split_once('=').and_then(|(key, value)| {
            let index = KEYS.iter().position(|it| it.eq_ignore_ascii_case(key))?;
            Some((index, value))
        });
        let Some((index, text)) = setting else {
            let keys = KEYS.join(", ");
            return Err(format!(
                "it must have three words, and then only KEY=VALUE without spaces, for these keys: {keys}"
            ));
        };
        let value = match KEYS[index] {
            "weight" => parse_weight(text)?,
            key => parse_fraction(key, text)?,
        };
        match self.0[index].replace(value) {
            Some(earlier) if earlier != value => Err(format!(
                "its identity already has another value for {}",
                KEYS[index]
            )),
            _ => Ok(()),
        }
    }

    /// An identity that `is_alone` has nobody to leave room for.
    pub(super) fn share(&self, is_alone: bool) -> Share {
        let [weight, share, memory, sessions, connections, calls, queue] = self.0;
        let rest = share.unwrap_or(if is_alone { 1.0 } else { DEFAULT_FRACTION });
        Share {
            weight: weight.unwrap_or(1.0),
            memory: memory.unwrap_or(rest),
            sessions: sessions.unwrap_or(rest),
            connections: connections.unwrap_or(rest),
            calls: calls.unwrap_or(rest),
            queue: queue.unwrap_or(rest),
        }
    }
}
