//! `GRPCInferenceService`, which is KServe v2 with some of Triton's extensions. It turns requests
//! into the engine's runs and lookups. docs/serving.md says what callers see.

mod datatype;
mod framing;
mod infer;
mod inputs;
mod models;
mod outputs;
mod parameters;
mod signature;
mod statistics;
mod stream;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use prost::{Message, Name};
use tenside_core::error::{Result, error};

#[cfg(fuzzing)]
pub(crate) use self::framing::{join_strings, split_strings};
#[cfg(fuzzing)]
pub(crate) use self::inputs::read_inputs;
use super::grpc::{Outgoing, Reply, Requests};
use super::health::Health;
use super::service::{Admitted, unary};
use super::traces;
use crate::engine::{Answer, Call, Engine};
use crate::proto::inference::*;

/// The server's name, and each model's platform and backend.
const SERVER_NAME: &str = "tenside";
/// Triton's `model_repository` is not listed, since it also promises to load and unload.
const EXTENSIONS: [&str; 2] = ["model_configuration", "statistics"];
/// An error quotes no more of a caller's text than this.
const MAX_QUOTED_BYTES: usize = 512;

/// Starts the handler of a method. One that is not among the [`METHODS`] is refused.
pub(super) fn dispatch(
    method: &str,
    admitted: Admitted,
    requests: Requests,
    health: &Health,
) -> BoxFuture<'static, Result<Reply>> {
    let engine = admitted.engine.clone();
    /// For a method with one request and one reply, for which no room has been reserved.
    macro_rules! lookup {
        (|$call:ident, $request:ident| $body:expr) => {
            unary(admitted, requests, |$call: Call, $request| async move {
                with_room(&engine, $body?)
            })
            .boxed()
        };
    }
    match method {
        "ServerLive" => {
            let reply = ServerLiveResponse { live: true };
            about_server::<ServerLiveRequest>(admitted, requests, reply).boxed()
        }
        "ServerReady" => {
            let ready = health.is_ready();
            let reply = ServerReadyResponse { ready };
            about_server::<ServerReadyRequest>(admitted, requests, reply).boxed()
        }
        "ServerMetadata" => {
            let reply = ServerMetadataResponse {
                name: SERVER_NAME.into(),
                version: env!("CARGO_PKG_VERSION").into(),
                extensions: EXTENSIONS.map(String::from).into(),
            };
            about_server::<ServerMetadataRequest>(admitted, requests, reply).boxed()
        }
        "ModelReady" => lookup!(|call, m| models::model_ready(&call, m)),
        "ModelMetadata" => lookup!(|call, m| signature::model_metadata(&call, m)),
        "ModelConfig" => lookup!(|call, m| signature::model_config(&call, m)),
        "RepositoryIndex" => lookup!(|call, m| models::repository_index(&engine, &call, m).await),
        "ModelStatistics" => {
            lookup!(|call, m| statistics::model_statistics(&engine, &call, m).await)
        }
        "ModelInfer" => unary(admitted, requests, |call, request| async move {
            let outcome = infer::model_infer(&engine, &call, request).await;
            outcome.inspect_err(traces::record_failed_run)
        })
        .boxed(),
        "ModelStreamInfer" => stream::model_stream_infer(admitted, requests).boxed(),
        _ => ready(Err(error!(
            Unsupported,
            "this service has only the methods {}",
            METHODS.join(", ")
        )))
        .boxed(),
    }
}

/// Answers without starting a call in the engine, which a draining server would refuse.
async fn about_server<Request: Name + Default>(
    admitted: Admitted,
    requests: Requests,
    reply: impl Message,
) -> Result<Reply> {
    requests.only::<Request>().await?;
    Outgoing::encode(&admitted.engine.transit, reply.into()).map(Reply::One)
}

fn with_room<T: Message>(engine: &Engine, message: T) -> Result<Answer<T>> {
    let room = engine.transit.reserve_reply(message.encoded_len(), 0)?;
    Ok(Answer { message, room })
}

/// A caller's text, for an error's message.
fn quoted(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)];
    let cut = if start.len() < text.len() { "..." } else { "" };
    format!("{start:?}{cut}")
}
