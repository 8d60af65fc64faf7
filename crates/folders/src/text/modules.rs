//! Reads the files in which sentence-transformers lists a model's modules, and their settings.

use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::kernel::Prompts;
use tenside_formats::{Charge, in_file};

use super::dense;
use super::layers::Built;
use super::pooling::{self, Mode};
use super::tokenizer_config::MAX_LENGTH;
use crate::folder::{Folder, SettingsFile};
use crate::settings::Settings;

const MAX_MODULES: usize = 64;
const MAX_WIDTH: usize = 1 << 24;
const TRANSFORMER_FILE: &str = "sentence_bert_config.json";
/// Every embedding model has these prompts, which are empty unless it says otherwise.
const USUAL_PROMPTS: [&str; 2] = ["document", "query"];
/// The name under which modules hand each other a text's vector.
const VECTOR: &str = "sentence_embedding";

/// What config_sentence_transformers.json says about the whole model.
#[derive(Default)]
pub(super) struct ModelSettings {
    pub(super) is_cross_encoder: bool,
    /// Empty if none has any text.
    pub(super) prompts: Prompts,
    pub(super) max_width: Option<usize>,
}

impl ModelSettings {
    /// `charge` pays for the prompts.
    pub(super) fn read(folder: &Folder, charge: &mut Charge) -> Result<Self> {
        let file = folder.settings_file("config_sentence_transformers.json")?;
        let settings = file.settings()?;
        let is_cross_encoder = match settings.text("model_type")? {
            None | Some("SentenceTransformer") => false,
            Some("CrossEncoder") => true,
            Some(_) => {
                let cause = "only SentenceTransformer and CrossEncoder are supported";
                return Err(settings.unsupported("model_type", cause));
            }
        };
        // Without modules, the library reads nothing more from this file.
        if !folder.has("modules.json") {
            return Ok(Self {
                is_cross_encoder,
                ..Self::default()
            });
        }
        Ok(Self {
            is_cross_encoder,
            prompts: prompts(settings, is_cross_encoder, charge)?,
            max_width: settings.whole("truncate_dim", 1..=MAX_WIDTH)?,
        })
    }
}

fn prompts(settings: Settings, is_cross_encoder: bool, charge: &mut Charge) -> Result<Prompts> {
    const DEFAULT: &str = "default_prompt_name";
    let listed = settings.object("prompts")?;
    let names = listed.members().map(|(name, _)| name);
    let is_missing = |name: &&str| !listed.members().any(|(own, _)| own == *name);
    let usual = USUAL_PROMPTS.into_iter().filter(|_| !is_cross_encoder);
    let mut by_name = Vec::new();
    for name in names.chain(usual.filter(is_missing)) {
        let prompt = listed.text(name)?.unwrap_or_default();
        charge.add_allocation(name.len())?;
        // The default prompt is a second copy.
        charge.add_allocation(2 * prompt.len())?;
        charge.push(&mut by_name, (name.to_owned(), prompt.to_owned()))?;
    }
    let mut default = String::new();
    if let Some(name) = settings.text(DEFAULT)? {
        let found = by_name.iter().find(|(own, _)| own == name);
        let found = found.ok_or_else(|| settings.invalid(DEFAULT, "there is no such prompt"))?;
        default.clone_from(&found.1);
    }
    if by_name.iter().all(|(_, prompt)| prompt.is_empty()) {
        return Ok(Prompts::default());
    }
    Ok(Prompts { default, by_name })
}

/// The settings of the first module, which has the tokenizer and the network.
#[derive(Default)]
pub(super) struct TransformerSettings {
    pub(super) max_length: Option<usize>,
    pub(super) lowers_case: bool,
    /// Whether it gives logits, and not the tokens' vectors.
    pub(super) classifies: bool,
}

impl TransformerSettings {
    pub(super) fn read(folder: &Folder) -> Result<Self> {
        let is_older =
            |name: &&str| name.starts_with("sentence_") && name.ends_with("_config.json");
        if let Some(older) = folder.names().find(is_older) {
            ensure!(
                folder.has(TRANSFORMER_FILE),
                Unsupported,
                "{:?} is not read; rename it to {TRANSFORMER_FILE}",
                folder.path.join(older)
            );
        }
        let file = folder.settings_file(TRANSFORMER_FILE)?;
        let settings = file.settings()?;
        let classifies = match settings.text("transformer_task")? {
            None | Some("feature-extraction") => false,
            Some("sequence-classification") => true,
            Some(_) => {
                let cause = "only feature-extraction and sequence-classification are supported";
                return Err(settings.unsupported("transformer_task", cause));
            }
        };
        let (network_output, module_output) = match classifies {
            true => ("logits", "scores"),
            false => ("last_hidden_state", "token_embeddings"),
        };
        settings.only_supports("module_output_name", module_output)?;
        let modalities = settings.object("modality_config")?;
        if modalities.members().any(|(name, _)| name != "text") {
            return Err(settings.unsupported("modality_config", "only plain text is supported"));
        }
        let text = modalities.object("text")?;
        text.only_supports("method", "forward")?;
        text.only_supports("method_output_name", network_output)?;
        refuse_other_settings(settings)?;
        Ok(Self {
            max_length: settings.whole("max_seq_length", 1..=MAX_LENGTH)?,
            lowers_case: settings.flag("do_lower_case")?.unwrap_or(false),
            classifies,
        })
    }
}

/// The file's settings are the module's arguments, so any may change the result.
fn refuse_other_settings(settings: Settings) -> Result<()> {
    let known = [
        "backend",
        "do_lower_case",
        "max_seq_length",
        "modality_config",
        "module_output_name",
        "transformer_task",
        "unpad_inputs",
    ];
    let keys = settings.members().map(|(key, _)| key);
    let others: Vec<_> = keys.filter(|key| !known.contains(key)).collect();
    settings.refuse_if_set(&others, "that is not supported")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Transformer,
    Pooling,
    Dense,
    Normalize,
}

/// What is done to each text's vector after pooling.
pub(super) enum Head {
    Layers(Built),
    Normalize,
}

/// The modules of modules.json, each with the name of its folder.
pub(super) struct Modules {
    file: SettingsFile,
    listed: Vec<(Kind, String)>,
}

impl Modules {
    pub(super) fn read(folder: &Folder) -> Result<Self> {
        let file = folder.settings_file("modules.json")?;
        let entries = file.value.as_array().map_or(&[][..], Vec::as_slice);
        ensure!(
            (1..=MAX_MODULES).contains(&entries.len()),
            InvalidFile,
            "{:?} must be a list of 1 to {MAX_MODULES} modules",
            file.path
        );
        let mut listed = Vec::new();
        for entry in entries {
            let entry = Settings::new(&file.path, entry)?;
            let class = entry.required("type", entry.text("type")?)?;
            let in_library = class.strip_prefix("sentence_transformers.");
            let kind = match in_library.and_then(|rest| rest.rsplit('.').next()) {
                Some("Transformer") => Kind::Transformer,
                Some("Pooling") => Kind::Pooling,
                Some("Dense") => Kind::Dense,
                Some("Normalize") => Kind::Normalize,
                Some("Dropout") => continue,
                _ => {
                    let cause = "only sentence-transformers' Transformer, Pooling, Dense, Normalize \
                                 and Dropout modules are supported";
                    return Err(entry.unsupported("type", cause));
                }
            };
            let is_in_order = match listed.len() {
                0 => kind == Kind::Transformer,
                1 => kind == Kind::Pooling,
                _ => matches!(kind, Kind::Dense | Kind::Normalize),
            };
            if !is_in_order {
                let cause = "a model must be one Transformer, one Pooling, and then other modules";
                return Err(entry.unsupported("type", cause));
            }
            let path = entry.text("path")?.unwrap_or_default();
            let path = path.trim_start_matches("./").trim_end_matches('/');
            let path = if path == "." { "" } else { path };
            // Git keeps no empty folder, as that of a Normalize may be.
            if !(path.is_empty() || folder.has(path) || kind == Kind::Normalize) {
                return Err(entry.invalid("path", "the model's folder has no such subfolder"));
            }
            let path = if folder.has(path) { path } else { "" };
            listed.push((kind, path.to_owned()));
        }
        ensure!(
            !listed.is_empty(),
            InvalidFile,
            "{:?} has no Transformer",
            file.path
        );
        Ok(Self { file, listed })
    }

    /// Gives `None` for a module in the top folder.
    fn folder_of<'a>(&self, index: usize, top: &Folder<'a>) -> Result<Option<Folder<'a>>> {
        let (_, name) = &self.listed[index];
        let folder = top.subfolder(name)?;
        ensure!(
            folder.is_some() || name.is_empty(),
            InvalidFile,
            "{:?} is not a folder",
            top.path.join(name)
        );
        Ok(folder)
    }

    pub(super) fn transformer_folder<'a>(&self, top: &Folder<'a>) -> Result<Option<Folder<'a>>> {
        self.folder_of(0, top)
    }

    /// Refuses modules that do not end in a vector for each text, or that go on from logits.
    pub(super) fn check_end(&self, classifies: bool) -> Result<()> {
        let cause = match (classifies, self.listed.len()) {
            (false, 1) => "it has no Pooling module",
            (true, 2..) => "it has modules after a classifier",
            _ => return Ok(()),
        };
        let refusal = error!(Unsupported, "{cause}, which is not supported");
        in_file(&self.file.path, Err(refusal))
    }

    /// The pooling's modes, and the width that it says each token has.
    pub(super) fn pooling(
        &self,
        top: &Folder,
        has_prompts: bool,
    ) -> Result<(Vec<Mode>, Option<usize>)> {
        let (_, file) = self.required_settings(1, top)?;
        let settings = file.settings()?;
        if has_prompts && settings.flag("include_prompt")? == Some(false) {
            let cause = "a prompt's tokens cannot be left out of the pooling";
            return Err(settings.unsupported("include_prompt", cause));
        }
        let width = (settings.whole("embedding_dimension", 1..=MAX_WIDTH)?)
            .or(settings.whole("word_embedding_dimension", 1..=MAX_WIDTH)?);
        Ok((pooling::modes(settings)?, width))
    }

    fn required_settings<'a>(
        &self,
        index: usize,
        top: &Folder<'a>,
    ) -> Result<(Folder<'a>, SettingsFile)> {
        let folder = self.folder_of(index, top)?;
        let Some(folder) = folder.filter(|folder| folder.has("config.json")) else {
            let path = top.path.join(&self.listed[index].1);
            bail!(FileNotFound, "{path:?} has no config.json for its module");
        };
        let file = folder.settings_file("config.json")?;
        Ok((folder, file))
    }

    /// The modules after the pooling, which gives vectors of this width. Gives their result's width too.
    pub(super) fn heads(
        &self,
        top: &Folder,
        mut width: usize,
        is_cross_encoder: bool,
    ) -> Result<(Vec<Head>, usize)> {
        let mut heads = Vec::new();
        for (index, (kind, _)) in self.listed.iter().enumerate().skip(2) {
            let gives_scores = is_cross_encoder && index == self.listed.len() - 1;
            let check_names = |settings: Settings| {
                settings.only_supports("module_input_name", VECTOR)?;
                settings.only_supports(
                    "module_output_name",
                    if gives_scores { "scores" } else { VECTOR },
                )
            };
            if *kind == Kind::Normalize {
                if let Some(folder) = self.folder_of(index, top)? {
                    check_names(folder.settings_file("config.json")?.settings()?)?;
                }
                heads.push(Head::Normalize);
                continue;
            }
            let (folder, file) = self.required_settings(index, top)?;
            check_names(file.settings()?)?;
            let (layers, outputs) = dense::read(&folder, file.settings()?, width)?;
            heads.push(Head::Layers(layers));
            width = outputs;
        }
        Ok((heads, width))
    }
}
