//! Folders of models that take pictures.

// From the top layer down. A layer imports only from those below it.

mod model;

mod processor;

pub(crate) use self::model::PictureModel;
pub(crate) use self::processor::Processor;
