//! Finds and lists models, which are the programs under `shared/`.

use prost::Message;
use tenside_core::error::{Reason, Result, bail, ensure};

use super::quoted;
use crate::engine::{Call, Engine, NamedProgram};
use crate::proto::inference::repository_index_response::ModelIndex;
use crate::proto::inference::{
    ModelReadyRequest, ModelReadyResponse, RepositoryIndexRequest, RepositoryIndexResponse,
};

const PREFIX: &str = "shared/";

pub(super) fn model_name(model: &NamedProgram) -> String {
    model.name[PREFIX.len()..].into()
}

/// `version` is empty, or else must be the current one, since no other is kept.
pub(super) fn find_model(call: &Call, name: &str, version: &str) -> Result<NamedProgram> {
    ensure!(!name.is_empty(), InvalidName, "a model's name is needed");
    let program_name = format!("{PREFIX}{name}");
    let Some(model) = call.find_program(&program_name)? else {
        bail!(
            NameNotFound,
            "there is no model {}, since no program is named {}",
            quoted(name),
            quoted(&program_name)
        );
    };
    ensure!(
        version.is_empty() || version == model.version.to_string(),
        NameNotFound,
        "the model {} has version {}, not {}; leave the version empty for the current one",
        quoted(name),
        model.version,
        quoted(version)
    );
    Ok(model)
}

pub(super) fn model_ready(call: &Call, request: ModelReadyRequest) -> Result<ModelReadyResponse> {
    let ready = match find_model(call, &request.name, &request.version) {
        Ok(_) => true,
        Err(error) if error.reason == Reason::NameNotFound => false,
        Err(error) => return Err(error),
    };
    Ok(ModelReadyResponse { ready })
}

/// Describes every model, by name. The protocol has no pages, so the list must fit in a message.
pub(super) async fn describe_models<T: Message>(
    engine: &Engine,
    call: &Call,
    describe: impl Fn(&NamedProgram) -> T,
) -> Result<Vec<T>> {
    let max_len = engine.limits().max_message_bytes;
    let mut descriptions = Vec::new();
    let mut reservations = Vec::new();
    let mut len = 0;
    // Starting after the prefix leaves out a program that would be a model with no name.
    let mut next_after = Some(PREFIX.to_owned());
    while let Some(after) = next_after {
        let page = call.list_programs(PREFIX, &after)?;
        // A list grows by doubling.
        let bytes = |model: &NamedProgram| 2 * size_of::<T>() + model.name.len();
        let page_bytes = page.programs.iter().map(bytes).sum();
        reservations.push(engine.transit.reserve_working(page_bytes)?);
        for description in page.programs.iter().map(&describe) {
            len += prost::encoding::message::encoded_len(1, &description);
            descriptions.push(description);
        }
        ensure!(
            len <= max_len,
            LimitExceeded,
            "the list of models is past the message limit of {max_len} bytes; TensorService's List has pages"
        );
        next_after = page.next_after;
        if next_after.is_some() {
            tokio::task::yield_now().await;
        }
    }
    Ok(descriptions)
}

pub(super) async fn repository_index(
    engine: &Engine,
    call: &Call,
    request: RepositoryIndexRequest,
) -> Result<RepositoryIndexResponse> {
    ensure!(
        request.repository_name.is_empty(),
        Unsupported,
        "there are no named repositories; leave `repository_name` empty"
    );
    let describe = |model: &NamedProgram| ModelIndex {
        name: model_name(model),
        version: model.version.to_string(),
        state: "READY".into(),
    };
    let models = describe_models(engine, call, describe).await?;
    Ok(RepositoryIndexResponse { models })
}
