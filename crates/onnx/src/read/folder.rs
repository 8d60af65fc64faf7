//! Finds the ONNX file that a path stands for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenside_core::error::{Result, bail};
use tenside_core::memory::Budget;
use tenside_formats::{Charge, Root, first_few, has_extension, in_file};

const USUAL_FILE: &str = "model.onnx";
const USUAL_SUBFOLDER: &str = "onnx";

/// A file stands for itself. A folder stands for its `model.onnx` or `onnx/model.onnx`, or else
/// for its only `.onnx` file.
pub(super) fn model_file(root: &dyn Root, path: &Path, budget: &Arc<Budget>) -> Result<PathBuf> {
    let mut charge = Charge::new(budget);
    let mut list = |folder: &Path| in_file(folder, root.list(folder, &mut charge));
    let has = |names: &[OsString], wanted: &str| names.iter().any(|name| name == wanted);
    let Some(names) = list(path)? else {
        return Ok(path.into());
    };
    if has(&names, USUAL_FILE) {
        return Ok(path.join(USUAL_FILE));
    }
    let subfolder = path.join(USUAL_SUBFOLDER);
    let inner_names = match has(&names, USUAL_SUBFOLDER) {
        true => list(&subfolder)?.unwrap_or_default(),
        false => Vec::new(),
    };
    if has(&inner_names, USUAL_FILE) {
        return Ok(subfolder.join(USUAL_FILE));
    }
    for (folder, mut names) in [(path, names), (&subfolder, inner_names)] {
        names.retain(is_model_name);
        names.sort_unstable();
        match &names[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
            several => bail!(
                InvalidRequest,
                "{folder:?} has {} ONNX files, so name one of them: {}",
                several.len(),
                first_few(several.iter().map(|name| name.to_string_lossy()))
            ),
        }
    }
    bail!(
        FileNotFound,
        "{path:?} has no .onnx file, and none in a folder `onnx`; export the model to ONNX"
    )
}

/// Archives from macOS have a hidden `._model.onnx` beside each `model.onnx`.
fn is_model_name(name: &OsString) -> bool {
    has_extension(Path::new(name), "onnx") && !name.as_encoded_bytes().starts_with(b".")
}
