//! Text from a file, in an error message.

use std::fmt;

const MAX_CHARS: usize = 256;

/// Shows text as `{:?}` does, but only the start of a long one. A name in a file can have 100 MB,
/// and no budget counts an error's message.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(MAX_CHARS) {
            Some((end, _)) => write!(formatter, "{:?}...", &self.0[..end]),
            None => write!(formatter, "{:?}", self.0),
        }
    }
}

/// The first few of some names, with commas between them.
pub fn first_few<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let quote = |name: T| Quoted(name.as_ref()).to_string();
    let mut shown: Vec<_> = names.by_ref().take(3).map(quote).collect();
    if names.next().is_some() {
        shown.push("...".into());
    }
    shown.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_and_cut_between_characters() {
        assert_eq!(Quoted("a\n").to_string(), r#""a\n""#);
        let shown = Quoted(&"é".repeat(1000)).to_string();
        assert_eq!(shown, format!("\"{}\"...", "é".repeat(MAX_CHARS)));
    }
}
