//! Loads a folder's tokenizer as transformers does, which puts tokenizer_config.json and the tokenizer's
//! class above tokenizer.json.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::kernel::Tokenizer;
use tenside_formats::{Quoted, in_file};

use super::template::{Template, content};
use super::tokenizer_file::TokenizerJson;
use crate::folder::Folder;
use crate::settings::{Settings, shown};

/// transformers writes a huge number for a tokenizer that has no limit.
pub(super) const MAX_LENGTH: usize = 1 << 24;
const HOW_TO_SAVE: &str = "`AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)`";

pub(super) struct FolderTokenizer {
    pub(super) tokenizer: Arc<dyn Tokenizer>,
    pub(super) max_length: Option<usize>,
    /// If it does not, the network takes every token to be of type 0.
    pub(super) gives_type_ids: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Bert,
    /// BERT's steps, with no type ids.
    DistilBert,
    /// BERT's steps, with RoBERTa's special tokens.
    Mpnet,
    Roberta,
    XlmRoberta,
    /// It follows tokenizer.json, and gives type ids.
    WithTypeIds,
    /// It is tokenizer.json and nothing more.
    Plain,
    Other,
}

impl Class {
    /// What the class puts around texts, whatever tokenizer.json says.
    fn template(self) -> Option<Template> {
        match self {
            Self::Bert | Self::DistilBert => Some(Template::BERT),
            Self::Mpnet | Self::Roberta => Some(Template::ROBERTA),
            Self::XlmRoberta => Some(Template::XLM_ROBERTA),
            Self::WithTypeIds | Self::Plain | Self::Other => None,
        }
    }

    fn of(settings: Settings, config: Settings) -> Result<Self> {
        let named = (settings.text("tokenizer_class")?).or(config.text("tokenizer_class")?);
        Ok(match named.map(|name| name.trim_end_matches("Fast")) {
            Some(
                "BertTokenizer"
                | "ConvBertTokenizer"
                | "ElectraTokenizer"
                | "MobileBertTokenizer"
                | "SqueezeBertTokenizer",
            ) => Self::Bert,
            Some("DistilBertTokenizer") => Self::DistilBert,
            Some("MPNetTokenizer") => Self::Mpnet,
            Some("DebertaTokenizer" | "DebertaV2Tokenizer" | "FNetTokenizer") => Self::WithTypeIds,
            Some("RobertaTokenizer" | "BartTokenizer") => Self::Roberta,
            Some("XLMRobertaTokenizer") => Self::XlmRoberta,
            Some("PreTrainedTokenizer" | "TokenizersBackend") => Self::Plain,
            Some(_) => Self::Other,
            None => match config.text("model_type")? {
                Some(
                    "bert" | "convbert" | "electra" | "ernie" | "megatron-bert" | "mobilebert"
                    | "nomic_bert" | "squeezebert",
                ) => Self::Bert,
                Some("distilbert") => Self::DistilBert,
                Some("mpnet") => Self::Mpnet,
                Some("deberta" | "deberta-v2" | "fnet") => Self::WithTypeIds,
                Some("roberta" | "bart") => Self::Roberta,
                Some("xlm-roberta") => Self::XlmRoberta,
                _ => Self::Other,
            },
        })
    }
}

impl FolderTokenizer {
    /// `config` is the model's. With `lowers_case`, texts are made lower case before any other step.
    pub(super) fn read(folder: &Folder, config: Settings, lowers_case: bool) -> Result<Self> {
        ensure!(
            folder.has("tokenizer.json"),
            FileNotFound,
            "{:?} has no tokenizer.json; download it, or write it with transformers' \
             `AutoTokenizer.from_pretrained(HUB_NAME).save_pretrained(FOLDER)`",
            folder.path
        );
        let file = folder.settings_file("tokenizer_config.json")?;
        let settings = file.settings()?;
        settings.refuse_if_set(&["auto_map"], "a model's own code is never run")?;
        let others = ["split_special_tokens", "fix_mistral_regex", "init_inputs"];
        settings.refuse_if_set(&others, "that is not supported")?;
        let class = Class::of(settings, config)?;

        let path = folder.path.join("tokenizer.json");
        let mut json = TokenizerJson::read(folder.root, &path, folder.options)?;
        match class {
            Class::Bert | Class::DistilBert | Class::Mpnet => {
                check_bert_steps(&mut json, settings)?
            }
            Class::XlmRoberta => set_xlm_roberta_steps(&mut json, settings)?,
            _ => check_prefix_space(&mut json, settings, class)?,
        }
        if class.template().is_some() {
            let kinds = ["TemplateProcessing", "BertProcessing", "RobertaProcessing"];
            step_of_kind(&mut json, "post_processor", &kinds)?;
        }
        let map = folder.settings_file("special_tokens_map.json")?;
        let mut names_tokens = vec![settings];
        if settings.get("added_tokens_decoder").is_some() {
            follow_added_tokens(&mut json, settings)?;
        } else {
            check_special_tokens(&mut json, map.settings()?)?;
            names_tokens.push(map.settings()?);
            let added = folder.settings_file("added_tokens.json")?;
            check_added_tokens(&mut json, added.settings()?)?;
        }
        check_special_tokens(&mut json, settings)?;
        if lowers_case {
            lower_case_first(&mut json)?;
        }

        let sides = tenside_text::Settings {
            truncates_on_left: is_left(settings, "truncation_side")?,
            pads_on_left: is_left(settings, "padding_side")?,
            pad_token: settings.get("pad_token").and_then(content).map(Into::into),
        };
        let gives_type_ids = match settings.list("model_input_names")? {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => matches!(class, Class::Bert | Class::WithTypeIds),
        };
        let tokenizer = json.load(&sides, folder.options)?;
        if let Some(template) = class.template() {
            let checked =
                template.check(&*tokenizer, &names_tokens, gives_type_ids, folder.options);
            in_file(&path, checked)?;
        }
        Ok(Self {
            max_length: max_length(settings)?,
            tokenizer,
            gives_type_ids,
        })
    }
}

fn max_length(settings: Settings) -> Result<Option<usize>> {
    let mut keys = ["model_max_length", "max_len"].into_iter();
    match keys.find_map(|key| Some((key, settings.get(key)?))) {
        Some((_, value)) if value.as_f64().is_some_and(|len| len > MAX_LENGTH as f64) => Ok(None),
        Some((key, _)) => settings.whole(key, 1..=MAX_LENGTH),
        None => Ok(None),
    }
}

fn is_left(settings: Settings, key: &str) -> Result<Option<bool>> {
    settings.typed(key, r#""left" or "right""#, |side| match side.as_str()? {
        "left" => Some(true),
        "right" => Some(false),
        _ => None,
    })
}

/// Refuses a step that the tokenizer's class would replace with one of another kind.
fn step_of_kind(json: &mut TokenizerJson, name: &str, kinds: &[&str]) -> Result<Value> {
    let step = json.step(name)?;
    match kinds.iter().any(|kind| step["type"] == *kind) {
        true => Ok(step),
        false => Err(replaced_by_class(json, name, &step)),
    }
}

fn replaced_by_class(json: &TokenizerJson, name: &str, step: &Value) -> Error {
    error!(
        Unsupported,
        "{:?}: {name:?} is {}, but the tokenizer's class has another; to follow this file, set \
         \"tokenizer_class\" to \"PreTrainedTokenizerFast\" in tokenizer_config.json",
        json.path,
        shown(&step["type"])
    )
}

/// `wanted` is the setting, or its default.
fn check_agrees(settings: Settings, key: &str, wanted: bool, in_json: bool) -> Result<()> {
    let cause = format_args!("tokenizer.json was saved with {in_json}; make the two agree");
    match wanted == in_json {
        true => Ok(()),
        false => Err(settings.unsupported(key, cause)),
    }
}

fn check_bert_steps(json: &mut TokenizerJson, settings: Settings) -> Result<()> {
    step_of_kind(json, "pre_tokenizer", &["BertPreTokenizer"])?;
    let normalizer = step_of_kind(json, "normalizer", &["BertNormalizer"])?;
    let lowers_case = settings.flag("do_lower_case")?.unwrap_or(true);
    for (key, field, default) in [
        ("do_lower_case", "lowercase", true),
        ("strip_accents", "strip_accents", lowers_case),
        ("tokenize_chinese_chars", "handle_chinese_chars", true),
    ] {
        let wanted = settings.flag(key)?.unwrap_or(default);
        let in_json = normalizer[field].as_bool().unwrap_or(default);
        check_agrees(settings, key, wanted, in_json)?;
    }
    match normalizer["clean_text"] == false {
        true => Err(replaced_by_class(json, "normalizer", &normalizer)),
        false => Ok(()),
    }
}

fn check_prefix_space(json: &mut TokenizerJson, settings: Settings, class: Class) -> Result<()> {
    let mut wanted = settings.flag("add_prefix_space")?;
    if class == Class::Roberta {
        step_of_kind(json, "pre_tokenizer", &["ByteLevel"])?;
        let normalizer = json.step("normalizer")?;
        if !steps_in(&normalizer).is_empty() {
            return Err(replaced_by_class(json, "normalizer", &normalizer));
        }
        wanted.get_or_insert(false);
    }
    let step = json.step("pre_tokenizer")?;
    match wanted.filter(|_| step["type"] == "ByteLevel" && class != Class::Plain) {
        Some(wanted) => {
            let in_json = step["add_prefix_space"] != false;
            check_agrees(settings, "add_prefix_space", wanted, in_json)
        }
        None => Ok(()),
    }
}

fn steps_in(normalizer: &Value) -> &[Value] {
    match normalizer["normalizers"].as_array() {
        Some(steps) => steps,
        None if normalizer.is_null() => &[],
        None => std::slice::from_ref(normalizer),
    }
}

/// Files have spelt SentencePiece's rules for spaces in several ways, which differ on a space at the end
/// of a text. transformers replaces them all.
fn set_xlm_roberta_steps(json: &mut TokenizerJson, settings: Settings) -> Result<()> {
    let normalizer = json.step("normalizer")?;
    let steps = steps_in(&normalizer);
    let is_usual = |step: &&Value| {
        ["Precompiled", "Replace", "Strip"]
            .iter()
            .any(|kind| step["type"] == *kind)
    };
    if let Some(other) = steps.iter().find(|step| !is_usual(step)) {
        return Err(replaced_by_class(json, "normalizer", other));
    }
    let kept = steps.iter().find(|step| step["type"] == "Precompiled");
    let kept = kept.unwrap_or(&Value::Null);
    if *kept != normalizer {
        json.set_step("normalizer", kept)?;
    }
    let scheme = match settings.flag("add_prefix_space")? {
        Some(false) => "never",
        _ => "always",
    };
    let splitters = json!([
        {"type": "WhitespaceSplit"},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": true},
    ]);
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": splitters});
    json.set_step("pre_tokenizer", &pre_tokenizer)
}

fn lower_case_first(json: &mut TokenizerJson) -> Result<()> {
    let normalizer = json.step("normalizer")?;
    let lowercase = json!({"type": "Lowercase"});
    let steps = steps_in(&normalizer);
    if steps.contains(&lowercase) {
        return Ok(());
    }
    let steps: Vec<_> = [&lowercase].into_iter().chain(steps).collect();
    json.set_step(
        "normalizer",
        &json!({"type": "Sequence", "normalizers": steps}),
    )
}

fn not_added(settings: Settings, key: &str, token: &str) -> Error {
    let cause = format_args!(
        "{} is not among the added tokens of tokenizer.json; bring that up to date with {HOW_TO_SAVE}",
        Quoted(token)
    );
    settings.unsupported(key, cause)
}

/// Gives each added token the flags that the settings list for it.
fn follow_added_tokens(json: &mut TokenizerJson, settings: Settings) -> Result<()> {
    const KEY: &str = "added_tokens_decoder";
    let listed = settings.object(KEY)?.members();
    let listed = listed.filter_map(|(_, token)| Some((content(token)?, token)));
    let mut listed: HashMap<_, _> = listed.collect();
    let mut tokens = json.step("added_tokens")?;
    let mut has_changed = false;
    let objects = tokens.as_array_mut().into_iter().flatten();
    for token in objects.filter(|token| token.is_object()) {
        let Some(wanted) = content(token).and_then(|text| listed.remove(text)) else {
            continue;
        };
        for flag in ["lstrip", "normalized", "rstrip", "single_word"] {
            if wanted[flag].is_boolean() && token[flag] != wanted[flag] {
                token[flag] = wanted[flag].clone();
                has_changed = true;
            }
        }
    }
    match listed.into_keys().min() {
        Some(absent) => Err(not_added(settings, KEY, absent)),
        None if has_changed => json.set_step("added_tokens", &tokens),
        None => Ok(()),
    }
}

/// transformers would add each token of added_tokens.json that tokenizer.json lacks.
fn check_added_tokens(json: &mut TokenizerJson, listed: Settings) -> Result<()> {
    let tokens = json.step("added_tokens")?;
    let added = tokens.as_array().into_iter().flatten();
    let added: HashSet<_> = added.filter_map(content).collect();
    match listed.members().find(|(text, _)| !added.contains(text)) {
        Some((absent, _)) => Err(not_added(listed, absent, absent)),
        None => Ok(()),
    }
}

/// transformers would add a special token that tokenizer.json lacks, and so find it in texts.
fn check_special_tokens(json: &mut TokenizerJson, settings: Settings) -> Result<()> {
    let tokens = json.step("added_tokens")?;
    let added = tokens.as_array().into_iter().flatten();
    let added: HashSet<_> = added.filter_map(content).collect();
    for (key, value) in settings.members() {
        let named: Vec<_> = match value {
            _ if key.ends_with("_token") => vec![value],
            Value::Array(list) if key.ends_with("_special_tokens") => list.iter().collect(),
            Value::Object(map) if key.ends_with("_special_tokens") => map.values().collect(),
            _ => continue,
        };
        let mut named = named.into_iter().filter_map(content);
        if let Some(absent) = named.find(|text| !text.is_empty() && !added.contains(text)) {
            return Err(not_added(settings, key, absent));
        }
    }
    Ok(())
}
