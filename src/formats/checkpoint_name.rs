//! What a file's name says about the safetensors checkpoint that it belongs to.

const EXTENSION: &str = ".safetensors";
/// How many digits transformers gives a shard's number.
const SHARD_DIGITS: usize = 5;

/// In the order in which transformers prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role<'a> {
    /// `model.safetensors`
    Whole,
    /// `model.safetensors.index.json`
    Index,
    /// `model-00001-of-00002.safetensors`
    Shard { set: ShardSet<'a>, number: u32 },
}

/// What the names of a checkpoint's shards have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShardSet<'a> {
    before_number: &'a str,
    after_number: &'a str,
    pub(super) count: u32,
}

impl ShardSet<'_> {
    pub(super) fn file_name(&self, number: u32) -> String {
        let Self {
            before_number,
            after_number,
            ..
        } = self;
        format!("{before_number}-{number:0SHARD_DIGITS$}{after_number}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CheckpointName<'a> {
    /// The `model` of `model.fp16.safetensors`.
    pub(super) base: &'a str,
    /// Its `fp16`, or nothing.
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
            "" => stem.split_once('.').unwrap_or((stem, "")),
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

    /// Whether the name has a form such as `1-of-8`. Without an index, that makes it a shard only if
    /// it is spelled as transformers spells it.
    pub(super) fn may_be_shard(&self) -> bool {
        let is_digit = |character: char| character.is_ascii_digit();
        let parts = self.file_name.rsplit_once("-of-");
        parts.is_some_and(|(before, after)| {
            before.ends_with(is_digit) && after.starts_with(is_digit)
        })
    }
}

/// Whatever the suffix's case.
pub(super) fn strip_suffix<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (start, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(start)
}

/// `model.fp16-00001-of-00002`, or as older releases of diffusers wrote, `model-00001-of-00002.fp16`.
fn as_shard<'a>(file_name: &'a str, stem: &'a str) -> Option<(&'a str, &'a str, Role<'a>)> {
    let (start, end) = stem.rsplit_once("-of-")?;
    let (before_number, number) = start.rsplit_once('-')?;
    let (count, variant) = end.split_once('.').unwrap_or((end, ""));
    let mut digits = number.bytes().chain(count.bytes());
    // Some writers give the count a digit more.
    let is_padded = number.len() == SHARD_DIGITS && count.len() >= SHARD_DIGITS;
    if !is_padded || !digits.all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let set = ShardSet {
        before_number,
        after_number: &file_name[start.len()..],
        count: count.parse().ok()?,
    };
    let number = number.parse().ok().filter(|&number| number <= set.count)?;
    Some((before_number, variant, Role::Shard { set, number }))
}

/// `model.safetensors.index.json`, with any variant before or after the `index`.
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
    fn a_shard_gives_the_names_of_the_others() {
        let Role::Shard { set, number } = parse("my-model-00002-of-000163.SAFETENSORS").role else {
            panic!("it is a shard");
        };
        assert_eq!((number, set.count), (2, 163));
        assert_eq!(set.file_name(17), "my-model-00017-of-000163.SAFETENSORS");
    }

    #[test]
    fn other_numbers_make_no_shard() {
        for stem in [
            "step-1-of-9",
            "m-00003-of-00002",
            "m-+0001-of-00002",
            "-of-",
        ] {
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
