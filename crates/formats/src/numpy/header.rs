//! The Python literal that starts a .npy file:
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.

use tenside_core::error::{Error, Result, bail, error};

pub(super) struct Header<'a> {
    /// Such as `<f4`.
    pub(super) descr: &'a str,
    pub(super) fortran_order: bool,
    pub(super) shape: Vec<u64>,
}

impl<'a> Header<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let mut descr = None;
        let mut fortran_order = None;
        let mut shape = None;
        let mut parser = Parser(text);
        parser.list(["{", "}"], |parser| {
            let key = parser.string()?;
            parser.expect(":")?;
            match key {
                "descr" if parser.take("[") => bail!(
                    InvalidFile,
                    "it is a structured array; save each field as an array of its own"
                ),
                "descr" => descr = Some(parser.string()?),
                "fortran_order" => fortran_order = Some(parser.boolean()?),
                "shape" => shape = Some(parser.sizes()?),
                _ => bail!(InvalidFile, "the header has the unknown key {key:?}"),
            }
            Ok(())
        })?;
        if !parser.0.trim_ascii().is_empty() {
            return Err(parser.expected("its end"));
        }
        let missing = |key| error!(InvalidFile, "the header has no {key:?}");
        Ok(Self {
            descr: descr.ok_or_else(|| missing("descr"))?,
            fortran_order: fortran_order.ok_or_else(|| missing("fortran_order"))?,
            shape: shape.ok_or_else(|| missing("shape"))?,
        })
    }
}

/// The text that is still to be read.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn expected(&self, wanted: &str) -> Error {
        let found: String = self.0.trim_ascii().chars().take(24).collect();
        error!(
            InvalidFile,
            "the header is damaged: it has {found:?} in place of {wanted}"
        )
    }

    /// Skips white space, and consumes the token if it comes next.
    fn take(&mut self, token: &str) -> bool {
        let after = self.0.trim_ascii_start().strip_prefix(token);
        self.0 = after.unwrap_or(self.0);
        after.is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        match self.take(token) {
            true => Ok(()),
            false => Err(self.expected(&format!("{token:?}"))),
        }
    }

    /// Parses comma-separated items between brackets. A trailing comma is allowed.
    fn list(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(open)?;
        while !self.take(close) {
            item(self)?;
            if !self.take(",") {
                return self.expect(close);
            }
        }
        Ok(())
    }

    /// Parses a string without escapes, which no key or supported dtype needs.
    fn string(&mut self) -> Result<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.take(quote));
        let parts = quote.and_then(|quote| self.0.split_once(quote));
        let (string, after) = parts.ok_or_else(|| self.expected("a string"))?;
        self.0 = after;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        match self.take("True") {
            true => Ok(true),
            false if self.take("False") => Ok(false),
            false => Err(self.expected("True or False")),
        }
    }

    fn sizes(&mut self) -> Result<Vec<u64>> {
        let mut sizes = Vec::new();
        self.list(["(", ")"], |parser| {
            let text = parser.0.trim_ascii_start();
            let (digits, after) =
                text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
            sizes.push(digits.parse().map_err(|_| parser.expected("a size"))?);
            // Python 2 wrote `3L`.
            parser.0 = after.strip_prefix('L').unwrap_or(after);
            Ok(())
        })?;
        Ok(sizes)
    }
}
