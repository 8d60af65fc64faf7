//! Reads `OTEL_*` variables by the rules of OpenTelemetry's specification: an empty value is unset,
//! keywords have no case, and a value that cannot be used is logged and then taken as unset.

use std::collections::HashMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

/// Stands in for a timeout of 0, which means no limit.
const NO_TIMEOUT: Duration = Duration::from_millis(u32::MAX as u64);

/// The `OTEL_*` variables that have a value.
pub(super) struct Environment(HashMap<String, String>);

impl Environment {
    pub(super) fn of_process() -> Self {
        let mut variables = Vec::new();
        for (name, value) in std::env::vars_os() {
            let Some(name) = name.to_str().filter(|name| name.starts_with("OTEL_")) else {
                continue;
            };
            match value.into_string() {
                Ok(value) => variables.push((name.to_owned(), value)),
                Err(_) => tracing::warn!("ignoring {name:?}: it is not UTF-8"),
            }
        }
        Self::new(variables)
    }

    pub(super) fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let has_value = |(_, value): &(String, String)| !value.trim().is_empty();
        Self(variables.into_iter().filter(has_value).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<Variable<'_>> {
        let (name, value) = self.0.get_key_value(name)?;
        let value = value.trim();
        Some(Variable { name, value })
    }

    /// Reads an exporter's option from the variable for traces, or else from the one for all
    /// signals.
    pub(super) fn exporter_option<'a, T>(
        &'a self,
        option: &str,
        read: impl Fn(Variable<'a>) -> Option<T>,
    ) -> Option<T> {
        let names = ["OTEL_EXPORTER_OTLP_TRACES", "OTEL_EXPORTER_OTLP"];
        names
            .into_iter()
            .find_map(|prefix| read(self.get(&format!("{prefix}_{option}"))?))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Variable<'a> {
    pub(super) name: &'a str,
    pub(super) value: &'a str,
}

impl<'a> Variable<'a> {
    /// Logs that the variable has no effect. Its value may be a secret, and is left out.
    pub(super) fn ignore(self, why: &str) {
        tracing::warn!("ignoring {}: {why}", self.name);
    }

    /// Anything but `true` is false.
    pub(super) fn boolean(self) -> bool {
        self.keyword(&["true", "false"]) == Some("true")
    }

    pub(super) fn keyword(self, known: &[&'static str]) -> Option<&'static str> {
        let Self { name, value } = self;
        let found = known.iter().find(|word| word.eq_ignore_ascii_case(value));
        if found.is_none() {
            let known = known.join(", ");
            tracing::warn!("ignoring {value:?} in {name}: the known values are {known}");
        }
        found.copied()
    }

    /// The known words in a comma-separated list, or `None` if it has none.
    pub(super) fn keywords(self, known: &[&'static str]) -> Option<Vec<&'static str>> {
        let keyword = |value| Variable { value, ..self }.keyword(known);
        let found: Vec<_> = self.items().filter_map(keyword).collect();
        (!found.is_empty()).then_some(found)
    }

    pub(super) fn number<T>(self, range: RangeInclusive<T>) -> Option<T>
    where
        T: FromStr + PartialOrd + Debug,
    {
        let number = self
            .value
            .parse()
            .ok()
            .filter(|found| range.contains(found));
        if number.is_none() {
            let (min, max) = range.into_inner();
            let value = self.value;
            self.ignore(&format!(
                "{value:?} is not a number from {min:?} to {max:?}"
            ));
        }
        number
    }

    pub(super) fn duration(self) -> Option<Duration> {
        let milliseconds = self.number(0..=u32::MAX)?;
        Some(Duration::from_millis(milliseconds.into()))
    }

    pub(super) fn timeout(self) -> Option<Duration> {
        match self.duration()? {
            Duration::ZERO => Some(NO_TIMEOUT),
            timeout => Some(timeout),
        }
    }

    /// The items of a list like `a=1,b=x%20y`, with `None` for one that is malformed.
    pub(super) fn pairs(self) -> impl Iterator<Item = Option<(String, String)>> {
        let decode = |text: &str| {
            let decoded = percent_decode_str(text.trim()).decode_utf8();
            decoded.ok().map(String::from)
        };
        self.items().map(move |item| {
            let (key, value) = item.split_once('=')?;
            Some((decode(key).filter(|key| !key.is_empty())?, decode(value)?))
        })
    }

    fn items(self) -> impl Iterator<Item = &'a str> {
        let items = self.value.split(',').map(str::trim);
        items.filter(|item| !item.is_empty())
    }
}

/// Builds an environment from words like `NAME=value`, adding `OTEL_` to each name.
#[cfg(test)]
pub(super) fn environment(words: &str) -> Environment {
    Environment::new(words.split_whitespace().map(|word| {
        let (name, value) = word.split_once('=').unwrap();
        (format!("OTEL_{name}"), value.to_owned())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variable(value: &str) -> Variable<'_> {
        let name = "OTEL_TEST";
        Variable { name, value }
    }

    #[test]
    fn only_true_is_true() {
        let read = ["true", "TRUE", "false", "1", "yes"].map(|value| variable(value).boolean());
        assert_eq!(read, [true, true, false, false, false]);
    }

    #[test]
    fn an_empty_or_unusable_option_for_traces_gives_way_to_the_general_one() {
        for (value, expected) in [("", 7), ("-1", 7), ("5s", 7), ("5", 5), ("0", u32::MAX)] {
            let words = format!("EXPORTER_OTLP_TRACES_TIMEOUT={value} EXPORTER_OTLP_TIMEOUT=7");
            let timeout = environment(&words).exporter_option("TIMEOUT", Variable::timeout);
            assert_eq!(timeout, Some(Duration::from_millis(expected.into())));
        }
    }

    #[test]
    fn a_ratio_must_be_in_range() {
        let read = ["0.25", "1.5", "NaN"].map(|value| variable(value).number(0.0..=1.0));
        assert_eq!(read, [Some(0.25), None, None]);
    }

    #[test]
    fn pairs_are_trimmed_and_decoded() {
        let pairs: Vec<_> = variable(" a = x%2Cy ,,b==,c,=d,e=%ff").pairs().collect();
        let pair = |key: &str, value: &str| Some((key.to_owned(), value.to_owned()));
        assert_eq!(pairs, [pair("a", "x,y"), pair("b", "="), None, None, None]);
    }
}
