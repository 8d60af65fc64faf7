//! Carries out a `--preload` file, as calls without a session.

use std::path::Path;
use std::sync::Arc;

use tenside_core::error::{Error, Result, ensure};
use tenside_formats::file_error;

use super::Engine;
use crate::arena::Caller;
use crate::proto::{Preload, from_json};

/// The newest version of the file format. Every older one must go on working.
const FORMAT_VERSION: u32 = 1;

impl Engine {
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
