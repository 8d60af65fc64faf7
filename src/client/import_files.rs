//! The local files that an import lets the server read: the named file or one ONNX file, the external
//! data that this names, and a model folder's settings and safetensors files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use prost::encoding::decode_varint;
use tenside_formats::has_extension;

/// The bytes before the length of an external data file's path: the key `location`, and the tag of
/// its value. Searching for these spares the client from parsing the model.
const LOCATION_KEY: &[u8] = b"\x0a\x08location\x12";
/// Linux's `PATH_MAX`.
const MAX_LOCATION_BYTES: usize = 4096;
/// The key, a length, and the longest path.
const MAX_ENTRY_BYTES: usize = LOCATION_KEY.len() + 2 + MAX_LOCATION_BYTES;
const SEARCH_BYTES: u64 = 1 << 20;
/// The files that say how a model's folder is used. A folder's subfolders may have them too.
const SETTINGS_FILES: &[&str] = &[
    "added_tokens.json",
    "config.json",
    "config_sentence_transformers.json",
    "model.safetensors.index.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

pub(super) struct ImportFiles {
    /// What the user named.
    path: PathBuf,
    /// The server's path for that.
    name: PathBuf,
    /// The first ONNX file that the server asked for.
    model: Option<Model>,
}

struct Model {
    asked: PathBuf,
    path: PathBuf,
    /// Found when the server first asks for another file.
    locations: Option<HashSet<PathBuf>>,
}

impl ImportFiles {
    pub(super) fn new(path: &Path, name: &str) -> Self {
        Self {
            path: path.into(),
            name: name.into(),
            model: None,
        }
    }

    /// Whether this is a file of external data, which the server reads once from start to end.
    pub(super) fn is_data(&self, asked: &[u8]) -> bool {
        let is_model = |path: &PathBuf| self.model.as_ref().is_some_and(|own| own.asked == *path);
        relative(asked).is_some_and(|path| !is_model(&path) && !is_part_of_folder(&path))
    }

    /// The local path for a path that the server asked for, or `None` if it may not read that.
    pub(super) fn resolve(&mut self, asked: &[u8]) -> io::Result<Option<PathBuf>> {
        let Some(asked) = relative(asked) else {
            return Ok(None);
        };
        if let Ok(rest) = asked.strip_prefix(&self.name)
            && !is_hidden(rest)
        {
            let is_named = rest.as_os_str().is_empty();
            let path = match is_named {
                true => self.path.clone(),
                false => self.path.join(rest),
            };
            let is_offered = match rest.iter().count() {
                0 | 1 if path.is_dir() => true,
                1 | 2 => self.path.is_dir() && is_part_of_folder(rest) && !path.is_dir(),
                _ => false,
            };
            if is_offered {
                return Ok(Some(path));
            }
            let is_model_folder = |folder: &Path| ["", "onnx"].map(Path::new).contains(&folder);
            let may_be_model = is_named
                || (has_extension(rest, "onnx") && rest.parent().is_some_and(is_model_folder));
            if may_be_model && self.model.is_none() {
                self.model = Some(Model {
                    asked: asked.clone(),
                    path,
                    locations: None,
                });
            }
        }
        match &mut self.model {
            Some(model) if model.asked == asked => Ok(Some(model.path.clone())),
            Some(model) => model.data_file(&asked),
            None => Ok(None),
        }
    }
}

impl Model {
    /// A link may lead to the model's folder, or to the folder that the model's own link leads to.
    /// That is how a Hugging Face cache is laid out.
    fn data_file(&mut self, asked: &Path) -> io::Result<Option<PathBuf>> {
        let locations = match self.locations.take() {
            Some(locations) => locations,
            None => locations_in(File::open(&self.path)?)?,
        };
        let locations = self.locations.insert(locations);
        let location = asked.strip_prefix(parent(&self.asked)).ok();
        let Some(location) = location.filter(|&path| locations.contains(path) && !is_hidden(path))
        else {
            return Ok(None);
        };
        let folder = Path::new(".").join(parent(&self.path));
        let path = folder.join(location);
        let is_inside = match path.canonicalize() {
            Ok(target) => {
                target.starts_with(folder.canonicalize()?)
                    || target.starts_with(parent(&self.path.canonicalize()?))
            }
            Err(_) => !path.exists(),
        };
        Ok(is_inside.then_some(path))
    }
}

fn is_part_of_folder(path: &Path) -> bool {
    let is_named = |name: &&str| path.ends_with(name);
    SETTINGS_FILES.iter().any(is_named) || has_extension(path, "safetensors")
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The path without any `.`, unless it is absolute or has a `..`.
fn relative(path: &[u8]) -> Option<PathBuf> {
    let parts = Path::new(OsStr::from_bytes(path)).components();
    let parts = parts.filter(|&part| part != Component::CurDir);
    parts
        .map(|part| matches!(part, Component::Normal(_)).then_some(part))
        .collect()
}

fn is_hidden(path: &Path) -> bool {
    path.iter().any(|part| part.as_bytes().starts_with(b"."))
}

fn locations_in(mut model: impl Read) -> io::Result<HashSet<PathBuf>> {
    let location_at = |bytes: &[u8]| {
        let mut value = bytes.strip_prefix(LOCATION_KEY)?;
        let len = usize::try_from(decode_varint(&mut value).ok()?).ok();
        relative(value.get(..len.filter(|&len| len <= MAX_LOCATION_BYTES)?)?)
    };
    let mut locations = HashSet::new();
    let mut window = Vec::new();
    while model.by_ref().take(SEARCH_BYTES).read_to_end(&mut window)? > 0 {
        let starts = (0..window.len()).filter(|&start| window[start] == LOCATION_KEY[0]);
        locations.extend(starts.filter_map(|start| location_at(&window[start..])));
        window.drain(..window.len().saturating_sub(MAX_ENTRY_BYTES));
    }
    Ok(locations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_found_wherever_a_read_ends() {
        let entry = [LOCATION_KEY, b"\x07./a/b.c"].concat();
        for before_end in 0..=entry.len() {
            let model = [vec![0; SEARCH_BYTES as usize - before_end], entry.clone()].concat();
            let found = locations_in(&model[..]).unwrap();
            assert_eq!(Vec::from_iter(found), [Path::new("a/b.c")]);
        }
    }

    #[test]
    fn only_the_model_and_the_data_that_it_names_are_offered() {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("m/onnx");
        std::fs::create_dir_all(&folder).unwrap();
        let entry = |name: &str| [LOCATION_KEY, &[name.len() as u8], name.as_bytes()].concat();
        let model = ["data", ".hidden", "link", "../outside"]
            .map(entry)
            .concat();
        for name in ["a.onnx", "b.onnx", "data", "notes", ".hidden", "../outside"] {
            std::fs::write(folder.join(name), &model).unwrap();
        }
        std::os::unix::fs::symlink("../outside", folder.join("link")).unwrap();
        for (path, name, prefix) in [("m", "m", "m/onnx/"), ("m/onnx/a.onnx", "a.onnx", "")] {
            let mut files = ImportFiles::new(&top.path().join(path), name);
            let asked = [
                "notes",
                "a.onnx",
                "b.onnx",
                "data",
                "notes",
                ".hidden",
                "link",
                "../outside",
            ];
            let is_offered = |name: &&str| {
                let found = files.resolve(format!("{prefix}{name}").as_bytes());
                found.unwrap().is_some()
            };
            let offered: Vec<_> = asked.into_iter().filter(is_offered).collect();
            assert_eq!(offered, ["a.onnx", "data"], "{path}");
        }
    }

    #[test]
    fn a_folder_offers_its_settings_and_weights_and_a_file_only_itself() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(top.path().join("m/1_Pooling/deep")).unwrap();
        std::fs::write(top.path().join("m/tokenizer.json"), "{}").unwrap();
        let offered = [
            "m/1_Pooling",
            "m/1_Pooling/config.json",
            "m/model.safetensors",
            "m/tokenizer.json",
        ];
        let withheld = [
            "config.json",
            "m/.cache/config.json",
            "m/1_Pooling/deep",
            "m/1_Pooling/deep/config.json",
            "m/my_config.json",
            "m/pytorch_model.bin",
        ];
        let mut of_folder = ImportFiles::new(&top.path().join("m"), "m");
        let mut of_file = ImportFiles::new(&top.path().join("m/tokenizer.json"), "tokenizer.json");
        assert!(of_file.resolve(b"tokenizer.json").unwrap().is_some());
        for asked in offered.iter().chain(&withheld) {
            let found = of_folder.resolve(asked.as_bytes()).unwrap();
            assert_eq!(found.is_some(), offered.contains(asked), "{asked}");
            assert!(of_file.resolve(asked.as_bytes()).unwrap().is_none());
        }
    }
}
