//! What a file's name says about the safetensors checkpoint that it belongs to.

const EXTENSION: &str = ".safetensors";
/// What transformers and diffusers call their checkpoints.
pub(super) const STANDARD_BASES: [&str; 2] = ["model", "diffusion_pytorch_model"];
/// Tags that mark another copy of the same weights. Any other tag, as in `model.vision`, may mark a
/// part of the model, and so stays in the base.
const VARIANTS: [&str; 12] = [
    "fp8", "fp16", "fp32", "fp64", "bf16", "f16", "f32", "int8", "4bit", "8bit", "ema", "non_ema",
];

/// A file's role in its checkpoint, in the order in which transformers prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role<'a> {
    /// `model.safetensors`
    Whole,
    /// `model.safetensors.index.json`
    Index,
    /// `model-00001-of-00002.safetensors`
    Shard {
        set: ShardSet<'a>,
        number: u32,
        /// How many digits spell the number.
        width: usize,
    },
}

/// What the names of a checkpoint's shards have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShardSet<'a> {
    before_number: &'a str,
    after_number: &'a str,
    pub(super) count: u32,
}

impl ShardSet<'_> {
    pub(super) fn file_name(&self, number: u32, width: usize) -> String {
        let Self {
            before_number,
            after_number,
            ..
        } = self;
        format!("{before_number}{number:0width$}{after_number}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CheckpointName<'a> {
    /// The `model` of `model.fp16.safetensors`.
    pub(super) base: &'a str,
    /// The `fp16` of `model.fp16.safetensors`, or empty.
    pub(super) variant: &'a str,
    pub(super) role: Role<'a>,
    pub(super) file_name: &'a str,
}

impl<'a> CheckpointName<'a> {
    pub(super) fn parse(file_name: &'a str) -> Option<Self> {
        let (stem, late_variant, role) = match strip_suffix(file_name, EXTENSION) {
            Some(stem) => as_shard(file_name, stem).unwrap_or((stem, "", Role::Whole)),
            None => as_index(file_name)?,
        };
        let (base, variant) = match late_variant {
            "" => split_variant(stem),
            _ => (stem, late_variant),
        };
        Some(Self {
            base,
            variant,
            role,
            file_name,
        })
    }

    pub(super) fn is_same_checkpoint(&self, other: &Self) -> bool {
        self.base == other.base && self.variant == other.variant
    }

    /// The shard's number and that number's width, if the file is one of this set.
    pub(super) fn number_in(&self, wanted: ShardSet<'_>) -> Option<(u32, usize)> {
        match self.role {
            Role::Shard { set, number, width } if set == wanted => Some((number, width)),
            _ => None,
        }
    }

    /// Whether the file may be a shard, since its name ends in a number or has a form such as
    /// `1-of-8`.
    pub(super) fn is_numbered(&self) -> bool {
        match self.role {
            Role::Whole => self.base.ends_with(is_digit) || self.base.contains("-of-"),
            Role::Index => false,
            Role::Shard { .. } => true,
        }
    }

    /// Whether the name alone shows the file to be a shard. `step-1-of-9` may be a whole checkpoint.
    pub(super) fn is_surely_shard(&self) -> bool {
        let Role::Shard { set, width, .. } = self.role else {
            return false;
        };
        let is_padded = width > 1 && self.file_name[set.before_number.len()..].starts_with('0');
        is_padded || STANDARD_BASES.contains(&self.base)
    }
}

fn is_digit(character: char) -> bool {
    character.is_ascii_digit()
}

/// Splits `model.fp16` into `model` and `fp16`.
fn split_variant(stem: &str) -> (&str, &str) {
    let is_variant = |tag: &str| VARIANTS.iter().any(|each| each.eq_ignore_ascii_case(tag));
    let parts = stem.rsplit_once('.').filter(|(_, tag)| is_variant(tag));
    parts.unwrap_or((stem, ""))
}

/// As `str::strip_suffix`, but ignores ASCII case.
pub(super) fn strip_suffix<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (start, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(start)
}

/// Parses `model.fp16-00001-of-00002`, or the `model-00001-of-00002.fp16` of older releases of
/// diffusers, into a stem, a variant and a role.
fn as_shard<'a>(file_name: &'a str, stem: &'a str) -> Option<(&'a str, &'a str, Role<'a>)> {
    let (start, end) = stem.rsplit_once("-of-")?;
    let before_number = start.trim_end_matches(is_digit);
    let digits = &start[before_number.len()..];
    let (count, variant) = end.split_once('.').unwrap_or((end, ""));
    if !count.chars().all(is_digit) {
        return None;
    }
    let set = ShardSet {
        before_number,
        after_number: &file_name[start.len()..],
        count: count.parse().ok()?,
    };
    let role = Role::Shard {
        set,
        number: digits.parse().ok().filter(|&number| number <= set.count)?,
        width: digits.len(),
    };
    Some((
        before_number.trim_end_matches(['-', '_', '.']),
        variant,
        role,
    ))
}

/// Parses `model.safetensors.index.json`, with any variant before or after the `index`.
fn as_index(file_name: &str) -> Option<(&str, &str, Role<'_>)> {
    let name = strip_suffix(file_name, ".json")?;
    let (start, variant) = match strip_suffix(name, ".index") {
        Some(start) => (start, ""),
        None => {
            let (start, variant) = name.rsplit_once('.')?;
            (strip_suffix(start, ".index")?, variant)
        }
    };
    if let Some(stem) = strip_suffix(start, EXTENSION) {
        return Some((stem, variant, Role::Index));
    }
    let (start, variant) = start.rsplit_once('.')?;
    Some((strip_suffix(start, EXTENSION)?, variant, Role::Index))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(file_name: &str) -> CheckpointName<'_> {
        CheckpointName::parse(file_name).unwrap()
    }

    #[test]
    fn a_variant_is_found_wherever_writers_put_it() {
        for (file_name, is_index) in [
            ("model.fp16.safetensors", false),
            ("model.fp16-00001-of-00002.safetensors", false),
            ("model-00001-of-00002.fp16.SafeTensors", false),
            ("model.safetensors.index.fp16.json", true),
            ("model.safetensors.fp16.index.json", true),
            ("model.fp16.safetensors.INDEX.JSON", true),
        ] {
            let name = parse(file_name);
            assert_eq!((name.base, name.variant), ("model", "fp16"), "{file_name}");
            assert_eq!(name.role == Role::Index, is_index, "{file_name}");
        }
    }

    #[test]
    fn a_tag_that_may_mark_a_part_is_no_variant() {
        for stem in ["model.vision", "model.layers.0", "v1.5-pruned"] {
            let file_name = format!("{stem}.safetensors");
            let name = parse(&file_name);
            assert_eq!((name.base, name.variant), (stem, ""));
        }
    }

    #[test]
    fn a_shard_gives_the_names_of_the_others() {
        for (second, other) in [
            (
                "m-00002-of-000163.SAFETENSORS",
                "m-00017-of-000163.SAFETENSORS",
            ),
            ("m_002-of-163.safetensors", "m_017-of-163.safetensors"),
            ("m-2-of-163.safetensors", "m-17-of-163.safetensors"),
        ] {
            let name = parse(second);
            let Role::Shard { set, number, width } = name.role else {
                panic!("{second} is a shard");
            };
            assert_eq!((name.base, number, set.count), ("m", 2, 163));
            assert_eq!(set.file_name(17, width), other);
        }
    }

    #[test]
    fn other_numbers_make_no_shard() {
        for stem in ["best-of-9", "m-00003-of-00002", "m-00001-of-+0002", "-of-"] {
            assert_eq!(parse(&format!("{stem}.safetensors")).role, Role::Whole);
        }
    }

    #[test]
    fn other_files_belong_to_no_checkpoint() {
        for name in [
            "pytorch_model.bin.index.json",
            "config.json",
            "éééééééa",
            "",
        ] {
            assert_eq!(CheckpointName::parse(name), None, "{name}");
        }
    }
}
