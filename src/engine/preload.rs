//! Carries out `--model` and a `--preload` file, as calls without a session.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use tenside_core::error::{Error, Result, ensure};
use tenside_formats::file_error;

use super::Engine;
use crate::arena::Caller;
use crate::proto::{Preload, from_json};

/// The newest version of the file format. Every older one must go on working.
const FORMAT_VERSION: u32 = 1;

/// `NAME=PATH`
#[derive(Clone, Debug)]
pub(crate) struct ModelSpec {
    /// Starts with `shared/`.
    pub(crate) name: String,
    path: String,
}

impl FromStr for ModelSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.strip_prefix("shared/").unwrap_or(text);
        let parts = text.split_once('=');
        let parts = parts.filter(|(name, path)| !name.is_empty() && !path.is_empty());
        let (name, path) = parts.ok_or("a model is NAME=PATH")?;
        Ok(Self {
            name: format!("shared/{name}"),
            path: path.into(),
        })
    }
}

impl Engine {
    pub(crate) async fn import_model(self: &Arc<Self>, model: ModelSpec) -> Result<()> {
        let call = self.call(Caller::SERVER, None)?;
        call.import_local(model.name, model.path).await
    }

    pub(crate) async fn preload(self: &Arc<Self>, path: &Path) -> Result<()> {
        let json = tokio::fs::read(path).await.map_err(file_error)?;
        #[derive(serde::Deserialize)]
        struct Versioned {
            #[serde(default, alias = "formatVersion")]
            format_version: u32,
        }
        // A newer file would otherwise be blamed for its new fields.
        if let Ok(Versioned { format_version }) =
            serde_json::from_str(tenside_formats::json_text(&json)?)
        {
            check_version(format_version)?;
        }
        let preload: Preload = from_json(&json)?;
        check_version(preload.format_version)?;

        let call = self.call(Caller::SERVER, None)?;
        let within = |list: &'static str, index: usize| {
            move |error: Error| error.context(format!("{list}[{index}]"))
        };
        for (index, load) in preload.loads.into_iter().enumerate() {
            call.load(load).await.map_err(within("loads", index))?;
        }
        for (index, import) in preload.imports.into_iter().enumerate() {
            call.import(import)
                .await
                .map_err(within("imports", index))?;
        }
        for (index, table) in preload.tables.into_iter().enumerate() {
            call.create_table(table)
                .await
                .map_err(within("tables", index))?;
        }
        for (index, run) in preload.runs.into_iter().enumerate() {
            call.run(run).await.map_err(within("runs", index))?;
        }
        for (index, program) in preload.programs.into_iter().enumerate() {
            call.register_program(program)
                .await
                .map_err(within("programs", index))?;
        }
        Ok(())
    }
}

fn check_version(version: u32) -> Result<()> {
    ensure!(
        version <= FORMAT_VERSION,
        InvalidFile,
        "it has format version {version}, and this release reads up to {FORMAT_VERSION}"
    );
    Ok(())
}
