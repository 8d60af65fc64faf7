//! The files of a model that llama.cpp's `gguf-split` has cut up: `NAME-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use tenside_core::error::{Result, ensure};

use crate::Metadata;

const COUNT_KEY: &str = "split.count";
const TENSOR_COUNT_KEY: &str = "split.tensors.count";
pub(crate) const SPLIT_KEYS: [&str; 3] = [COUNT_KEY, "split.no", TENSOR_COUNT_KEY];

#[derive(PartialEq)]
pub(crate) enum Parts {
    Whole(PathBuf),
    /// The path up to the numbers, how many parts there are, and the extension as it is spelled.
    Split(String, u32, String),
}

impl Parts {
    /// The parts of the model that a file belongs to, judging by the file's name.
    pub(crate) fn of(path: &Path) -> Self {
        let number = |digits: &str| {
            let is_number = digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
            digits.parse::<u32>().ok().filter(|_| is_number)
        };
        let split = || {
            let (rest, extension) = path.to_str()?.rsplit_once('.')?;
            let (rest, count) = rest.rsplit_once("-of-")?;
            let (start, nth) = rest.rsplit_once('-')?;
            let nth = number(nth)?;
            let count = number(count)?;
            (extension.eq_ignore_ascii_case("gguf") && (1..=count).contains(&nth))
                .then(|| Self::Split(start.into(), count, extension.into()))
        };
        split().unwrap_or_else(|| Self::Whole(path.into()))
    }

    fn count(&self) -> u32 {
        match self {
            Self::Whole(_) => 1,
            Self::Split(_, count, _) => *count,
        }
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        (1..=self.count()).map(move |nth| match self {
            Self::Whole(path) => path.clone(),
            Self::Split(start, count, extension) => {
                format!("{start}-{nth:05}-of-{count:05}.{extension}").into()
            }
        })
    }

    /// Checks the metadata that counts the parts and the tensors, and removes it.
    pub(crate) fn finish(&self, tensor_count: usize, metadata: &mut Metadata) -> Result<()> {
        let Some(count) = metadata
            .get(COUNT_KEY)
            .and_then(|count| count.parse::<u32>().ok())
        else {
            return Ok(());
        };
        // A model that `gguf-split` has merged again says 0.
        ensure!(
            count.max(1) == self.count(),
            InvalidFile,
            "the file is one of {count} parts; keep them together, named as in NAME-00001-of-{count:05}.gguf"
        );
        let noted = metadata.get(TENSOR_COUNT_KEY);
        if let Self::Split(..) = self
            && let Some(Ok(noted)) = noted.map(|text| text.parse::<usize>())
        {
            ensure!(
                noted == tensor_count,
                InvalidFile,
                "the parts have {tensor_count} tensors, but say that the model has {noted}; they are not all of one model"
            );
        }
        metadata.retain(|key, _| !SPLIT_KEYS.contains(&key.as_str()));
        Ok(())
    }
}
