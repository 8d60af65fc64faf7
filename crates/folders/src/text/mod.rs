//! Tokenizers, and folders of models that take texts.

// From the top layer down. A layer imports only from those below it.

mod model;

mod modules;

mod network;
mod pooling;

mod bert;
mod dense;

mod layers;
mod template;
mod tokenizer_config;

mod checkpoint;
mod tokenizer_file;

pub(crate) use self::model::TextModel;
pub(crate) use self::tokenizer_file::TokenizerFile;
