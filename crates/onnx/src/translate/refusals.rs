//! Collects all that a model needs and Tenside lacks, for one error that lists it.

use std::collections::BTreeMap;
use std::fmt::Write;

use tenside_core::error::{Reason, Result, bail};
use tenside_formats::Quoted;

use crate::model::Node;

/// An error lists no more kinds than this, so that it fits in a gRPC status.
const MAX_LISTED: usize = 40;

#[derive(Default)]
pub(super) struct Refusals {
    /// By the op, and the reason if the op itself is known.
    by_kind: BTreeMap<(String, String), Refused>,
    unlisted: usize,
}

struct Refused {
    count: usize,
    first: String,
}

/// The op's name, with its domain unless that is the default one.
pub(super) fn op_name(node: &Node) -> String {
    match node.domain.as_str() {
        "" => Quoted(&node.op_type).to_string(),
        domain => Quoted(&format!("{domain}.{}", node.op_type)).to_string(),
    }
}

/// Many exporters name only a node's outputs.
pub(super) fn node_name(node: &Node) -> &str {
    let mut names = [&node.name].into_iter().chain(&node.outputs);
    names.find(|name| !name.is_empty()).map_or("", |name| name)
}

impl Refusals {
    /// `reason` is empty if the op is unknown.
    pub(super) fn add_node(&mut self, node: &Node, reason: String) {
        self.add(op_name(node), reason, node_name(node));
    }

    /// Gives `None` for an outcome that is a refusal. `kind` says what has the name, such as "an input".
    pub(super) fn note<T>(
        &mut self,
        kind: &str,
        name: &str,
        outcome: Result<T>,
    ) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.reason == Reason::Unsupported => {
                self.add(kind.into(), error.message, name);
                Ok(None)
            }
            _ => outcome.map(Some),
        }
    }

    fn add(&mut self, kind: String, reason: String, name: &str) {
        let key = (kind, reason);
        if let Some(refused) = self.by_kind.get_mut(&key) {
            refused.count += 1;
        } else if self.by_kind.len() < MAX_LISTED {
            let first = Quoted(name).to_string();
            self.by_kind.insert(key, Refused { count: 1, first });
        } else {
            self.unlisted += 1;
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.by_kind.is_empty() {
            return Ok(());
        }
        let mut lines = Vec::new();
        for ((kind, reason), Refused { count, first }) in &self.by_kind {
            let mut line = match count {
                1 => format!("{kind} (once, at {first})"),
                _ => format!("{kind} ({count} times, first at {first})"),
            };
            if !reason.is_empty() {
                let _ = write!(line, ": {reason}");
            }
            lines.push(line);
        }
        if self.unlisted > 0 {
            lines.push(format!("{} more", self.unlisted));
        }
        bail!(
            Unsupported,
            "the model uses what Tenside does not support: {}",
            lines.join("; ")
        )
    }
}
