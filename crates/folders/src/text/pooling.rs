//! Makes one vector for each text from those of its tokens.

use serde_json::Value as Json;
use tenside_core::error::Result;
use tenside_core::kernel::{BagMode, BinaryFn, ReduceKind, Scalar, UnaryFn};
use tenside_core::tensor::{DType, Device};
use tenside_graph::{Dim, TextGroup, Value, ops};

use crate::program::{Step, fixed, int};
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    First,
    Max,
    Mean,
    /// The sum, divided by the root of the number of tokens.
    MeanSqrtLen,
    /// The first token has a weight of 1, the second of 2, and so on.
    WeightedMean,
    Last,
}

/// Each mode's name, and the flag that older files have for it. Those files join modes in this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (
        Mode::MeanSqrtLen,
        "mean_sqrt_len_tokens",
        "pooling_mode_mean_sqrt_len_tokens",
    ),
    (
        Mode::WeightedMean,
        "weightedmean",
        "pooling_mode_weightedmean_tokens",
    ),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// The modes whose results sentence-transformers' Pooling module joins.
pub(super) fn modes(settings: Settings) -> Result<Vec<Mode>> {
    const KEY: &str = "pooling_mode";
    let names = match settings.get(KEY) {
        Some(Json::Array(names)) => names,
        Some(name) => std::slice::from_ref(name),
        None => return flagged_modes(settings),
    };
    let find = |name: &Json| Some(MODES.iter().find(|own| name == own.1)?.0);
    let modes: Option<Vec<_>> = names.iter().map(find).collect();
    let modes = modes.filter(|modes| (1..=MODES.len()).contains(&modes.len()));
    modes.ok_or_else(|| {
        let known = MODES.map(|(_, name, _)| name).join(", ");
        settings.unsupported(KEY, format_args!("it must be one to six of {known}"))
    })
}

fn flagged_modes(settings: Settings) -> Result<Vec<Mode>> {
    let is_known = |key| MODES.iter().any(|(_, _, flag)| *flag == key);
    let keys = settings.members().map(|(key, _)| key);
    let unknown: Vec<_> = keys
        .filter(|&key| key.starts_with("pooling_mode_") && !is_known(key))
        .collect();
    settings.refuse_if_set(&unknown, "there is no such pooling")?;
    let mut modes = Vec::new();
    for (mode, _, flag) in MODES {
        if settings.flag(flag)? == Some(true) {
            modes.push(mode);
        }
    }
    if modes.is_empty() {
        modes.push(Mode::Mean);
    }
    Ok(modes)
}

/// A group's tokens, as a network gave them.
pub(super) struct Tokens {
    /// `f32[texts, length, width]`, or `f32[1, tokens, width]` if the texts are packed.
    pub(super) vectors: Value,
    pub(super) width: usize,
    pub(super) group: TextGroup,
    /// Whether a text may have no token. Such texts have a group of their own.
    pub(super) may_be_empty: bool,
    /// Texts are packed only on the CPU.
    pub(super) device: Device,
}

impl Tokens {
    /// Gives `f32[texts, modes * width]`.
    pub(super) fn pool(&self, step: &mut Step, modes: &[Mode]) -> Result<Value> {
        let pooled = modes.iter().map(|&mode| self.pool_by(step, mode));
        let inputs: Vec<_> = pooled.collect::<Result<_>>()?;
        match inputs[..] {
            [only] => Ok(only),
            _ => step.add(ops::Join {
                inputs,
                axis: 1,
                on_new_axis: false,
            }),
        }
    }

    fn pool_by(&self, step: &mut Step, mode: Mode) -> Result<Value> {
        let (sum, divisor) = match mode {
            Mode::First | Mode::Last => {
                let places = match mode {
                    Mode::First => self.starts(step)?,
                    _ => {
                        let ends = self.ends(step)?;
                        step.arithmetic(BinaryFn::Subtract, ends, int(1))?
                    }
                };
                let mut rows = self.as_rows(step, self.vectors)?;
                if self.may_be_empty {
                    rows = with_row_of_zeros(step, rows)?;
                }
                return step.take_rows(rows, places);
            }
            Mode::Max => return self.reduce(step, self.vectors, BagMode::Max),
            Mode::Mean => (self.vectors, self.lengths(step)?),
            Mode::MeanSqrtLen => {
                let input = self.lengths(step)?;
                let function = UnaryFn::Sqrt;
                (self.vectors, step.add(ops::Unary { function, input })?)
            }
            Mode::WeightedMean => {
                let weights = step.arithmetic(BinaryFn::Add, self.group.positions, int(1))?;
                let weights = as_float_column(step, weights)?;
                let weighted = step.combine(BinaryFn::Multiply, self.vectors, weights)?;
                let lengths = self.lengths(step)?;
                let next = step.arithmetic(BinaryFn::Add, lengths, int(1))?;
                let twice = step.combine(BinaryFn::Multiply, lengths, next)?;
                (weighted, step.arithmetic(BinaryFn::Divide, twice, int(2))?)
            }
        };
        let sum = self.reduce(step, sum, BagMode::Sum)?;
        step.combine(BinaryFn::Divide, sum, divisor)
    }

    fn starts(&self, step: &mut Step) -> Result<Value> {
        step.slice(self.group.offsets, 0, None, Some(Dim::Fixed(-1)))
    }

    fn ends(&self, step: &mut Step) -> Result<Value> {
        step.slice(self.group.offsets, 0, Some(Dim::Fixed(1)), None)
    }

    /// `f32[texts, 1]`, with 1 for a text that has no tokens.
    fn lengths(&self, step: &mut Step) -> Result<Value> {
        let starts = self.starts(step)?;
        let ends = self.ends(step)?;
        let lengths = step.combine(BinaryFn::Subtract, ends, starts)?;
        let lengths = step.arithmetic(BinaryFn::Maximum, lengths, int(1))?;
        as_float_column(step, lengths)
    }

    fn as_rows(&self, step: &mut Step, vectors: Value) -> Result<Value> {
        step.reshape(vectors, vec![Dim::Fixed(-1), fixed(self.width)])
    }

    /// A bag is summed in the order of its tokens, wherever it lies in the group. GPUs have no bags.
    fn reduce(&self, step: &mut Step, vectors: Value, mode: BagMode) -> Result<Value> {
        if self.device != Device::Cpu {
            return step.add(ops::Reduce {
                kind: match mode {
                    BagMode::Max => ReduceKind::Max,
                    BagMode::Mean => ReduceKind::Mean,
                    BagMode::Sum => ReduceKind::Sum,
                },
                input: vectors,
                axes: vec![1],
                keepdims: false,
            });
        }
        let table = self.as_rows(step, vectors)?;
        let count = step.size_of(table, 0)?;
        let bags = ops::EmbeddingBag {
            table,
            indices: step.arange(Dim::Size(count))?,
            offsets: Some(self.starts(step)?),
            weights: None,
            mode,
            padding_index: None,
        };
        step.add(bags)
    }
}

/// Where there are no other rows, the new one is both the first and the last.
fn with_row_of_zeros(step: &mut Step, input: Value) -> Result<Value> {
    let border = ops::Border {
        axis: 0,
        before: fixed(0),
        after: fixed(1),
    };
    step.add(ops::Pad {
        input,
        borders: vec![border],
        mode: ops::PadMode::Constant,
        fill: Scalar::Int(0),
    })
}

fn as_float_column(step: &mut Step, numbers: Value) -> Result<Value> {
    let input = step.convert(numbers, DType::F32)?;
    let axes = vec![-1];
    step.add(ops::ExpandDims { input, axes })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    fn modes_of(value: Json) -> Result<Vec<Mode>> {
        modes(Settings::new(Path::new("config.json"), &value)?)
    }

    #[test]
    fn flags_are_joined_in_a_fixed_order_and_names_in_their_own() {
        let flags = json!({"pooling_mode_mean_tokens": true, "pooling_mode_max_tokens": true});
        assert_eq!(modes_of(flags).unwrap(), [Mode::Max, Mode::Mean]);
        let names = json!({"pooling_mode": ["mean", "max"], "pooling_mode_cls_token": true});
        assert_eq!(modes_of(names).unwrap(), [Mode::Mean, Mode::Max]);
        assert_eq!(modes_of(json!({})).unwrap(), [Mode::Mean]);
        assert!(modes_of(json!({"pooling_mode": []})).is_err());
    }
}
