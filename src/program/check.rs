//! Turns steps into a graph of kernels, and says which step is at fault when that fails.

use std::collections::{HashMap, HashSet};

use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::kernel::{Graph, Operand, Scalar};
use tenside_core::tensor::Device;

use crate::ops::{Lowering, Results, size_tensor};
use crate::proto::Step;
use crate::proto::step::Op;

/// Roughly the memory that the checked form of a step takes, for each operand and output.
pub(crate) const BYTES_PER_OPERAND: usize = 256;
/// How many of a step's operands an error describes.
const MOST_DESCRIBED: usize = 6;

/// A graph so far, and the values that are in sight.
#[derive(Default)]
pub(crate) struct Checker<'a> {
    pub(crate) graph: Graph,
    pub(crate) values: HashMap<&'a str, Operand>,
    sizes: HashMap<&'a str, Scalar>,
}

impl<'a> Checker<'a> {
    pub(crate) fn add_steps(&mut self, steps: &'a [Step]) -> Result<()> {
        self.graph.attribute(None);
        self.values.reserve(steps.len());
        for (index, step) in steps.iter().enumerate() {
            let op = op_of(index, step)?;
            let lowered = self.lower(op, step.outputs.len());
            let (results, size) = lowered.map_err(|error| self.blame(error, index, op))?;
            self.graph.attribute(Some((index, op.name())));
            let named = step.outputs.iter().map(String::as_str).zip(results);
            for (name, value) in named.filter(|(name, _)| !name.is_empty()) {
                self.values.insert(name, value);
                match size {
                    Some(size) => self.sizes.insert(name, size),
                    None if self.sizes.is_empty() => None,
                    None => self.sizes.remove(name),
                };
            }
        }
        Ok(())
    }

    /// Also gives the result's value, if it is a size.
    fn lower(&mut self, op: &'a Op, outputs: usize) -> Result<(Results, Option<Scalar>)> {
        let device = self.device_for(op)?;
        let Self {
            graph,
            values,
            sizes,
        } = self;
        graph.on(device, |graph| {
            for (_, name) in op.operands() {
                if let Some(&size) = sizes
                    .get(name)
                    .filter(|_| graph.device_of(values[name].slot) != device)
                {
                    values.insert(name, size_tensor(graph, size));
                }
            }
            let mut cx = Lowering {
                graph,
                values,
                sizes,
                size: None,
            };
            Ok((cx.lower(op, outputs)?, cx.size))
        })
    }

    /// An op runs where its operands are. A `like`, which is never read, counts only if it is alone,
    /// and a size, which follows the others, only after that.
    fn device_for(&self, op: &Op) -> Result<Device> {
        let (mut read, mut like, mut size) = (None, None, None);
        for (field, name) in op.operands() {
            let Some(value) = self.values.get(name) else {
                continue;
            };
            let device = self.graph.device_of(value.slot);
            if self.sizes.contains_key(name) {
                size.get_or_insert((name, device));
                continue;
            }
            let kind = if field == "like" {
                &mut like
            } else {
                &mut read
            };
            let (first, other) = *kind.get_or_insert((name, device));
            ensure!(
                device == other,
                DeviceMismatch,
                "{first:?} is on {other} and {name:?} on {device}; move one with to_device"
            );
        }
        Ok(read
            .or(like)
            .or(size)
            .map_or(self.graph.device, |(_, device)| device))
    }

    fn blame(&self, mut error: Error, index: usize, op: &Op) -> Error {
        let operands = op.operands();
        let describe = |&(field, name): &(&str, &str)| {
            let value = self.values.get(name)?;
            let is_list = operands
                .iter()
                .take(MOST_DESCRIBED)
                .filter(|(other, _)| *other == field)
                .count()
                > 1;
            Some(if is_list {
                format!("{name:?} is {value}")
            } else {
                format!("{field} is {value}")
            })
        };
        let mut parts: Vec<_> = operands
            .iter()
            .take(MOST_DESCRIBED)
            .filter_map(describe)
            .collect();
        if operands.len() > MOST_DESCRIBED {
            parts.push(format!("{} more follow", operands.len() - MOST_DESCRIBED));
        }
        error = match &parts[..] {
            [] => error,
            [only] => error.context(only),
            [most @ .., last] => error.context(format!("{} and {last}", most.join(", "))),
        };
        error.context(format!("step {index} ({})", op.name()))
    }
}

fn op_of(index: usize, step: &Step) -> Result<&Op> {
    let op = step.op.as_ref();
    op.ok_or_else(|| {
        error!(
            InvalidProgram,
            "step {index} has no op, or one that this server does not know"
        )
    })
}

/// Checking copies the numbers that a request spells out. This counts them by the memory they take.
pub(crate) fn operands_for_numbers(count: usize) -> usize {
    count * size_of::<f64>() / BYTES_PER_OPERAND
}

/// Outputs count too, and so do the numbers of `create`.
pub(crate) fn count_operands(steps: &[Step]) -> usize {
    let operands = |step: &Step| match &step.op {
        None => 0,
        Some(op @ Op::Create(create)) => {
            op.operands().len()
                + operands_for_numbers(create.values.len() + create.int_values.len())
        }
        Some(op) => op.operands().len(),
    };
    steps
        .iter()
        .map(|step| operands(step) + step.outputs.len())
        .sum()
}

/// The names that the steps read, and then those in `wanted`, which neither `given` nor an earlier
/// step defines. Each comes once.
pub(crate) fn free_names<'a>(
    given: impl IntoIterator<Item = &'a str>,
    steps: &'a [Step],
    wanted: impl IntoIterator<Item = &'a str>,
) -> Result<Vec<&'a str>> {
    let mut known: HashSet<&str> = given.into_iter().collect();
    let mut free = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let read = op_of(index, step)?
            .operands()
            .into_iter()
            .map(|(_, name)| name);
        free.extend(read.filter(|name| known.insert(name)));
        known.extend(step.outputs.iter().map(String::as_str));
    }
    free.extend(wanted.into_iter().filter(|name| known.insert(name)));
    Ok(free)
}
