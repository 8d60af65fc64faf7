//! ModelStreamInfer, which answers requests in turn and outlives their failures.

use futures_util::future::pending;
use futures_util::stream::try_unfold;
use futures_util::{FutureExt, StreamExt};
use tenside_core::error::Result;
use tenside_core::memory::CallKind;

use super::infer::{MAX_ID_BYTES, model_infer};
use crate::engine::{Answer, Call};
use crate::proto::inference::infer_parameter::ParameterChoice;
use crate::proto::inference::{
    InferParameter, ModelInferRequest, ModelInferResponse, ModelStreamInferResponse,
};
use crate::server::grpc::{Outgoing, Reply, Requests};
use crate::server::service::{Admitted, catch_panic};
use crate::server::status::run_error;
use crate::server::traces;

/// Each request runs only when the stream is polled for its response, so a client that reads slowly
/// delays its later requests.
pub(super) async fn model_stream_infer(
    admitted: Admitted,
    mut requests: Requests,
) -> Result<Reply> {
    requests.allow_idle_start();
    let call = admitted.start()?;
    let next = async |(call, admitted, mut requests): (Call, Admitted, Requests)| {
        let answer = answer_next(&call, &admitted, &mut requests).await?;
        Ok(answer.map(|answer| (answer, (call, admitted, requests))))
    };
    Ok(Reply::Stream {
        messages: try_unfold((call, admitted, requests), next).boxed(),
        interruption: pending().boxed(),
    })
}

/// Returns `None` at the stream's end.
async fn answer_next(
    call: &Call,
    admitted: &Admitted,
    requests: &mut Requests,
) -> Result<Option<Outgoing>> {
    let next = call.next_request(requests.next::<ModelInferRequest>());
    let Some((request, held)) = next.await? else {
        return Ok(None);
    };
    admitted.check_token_again()?;
    let engine = &admitted.engine;
    let id = match request.id.len() {
        ..=MAX_ID_BYTES => request.id.clone(),
        _ => String::new(),
    };
    // Boxed, so that an idle stream does not hold the memory of a run's large future.
    let run = Box::pin(catch_panic(async {
        engine.transit.admit_call(CallKind::Short)?;
        model_infer(engine, call, request).await
    }));
    let answer = match run.await.map_err(|error| held.note_in(error)) {
        Ok(answer) => answer.map(|response| final_response(response, String::new())),
        Err(error) => {
            traces::add_failed_run_event(&error);
            let response = ModelInferResponse {
                id,
                ..ModelInferResponse::default()
            };
            // The protocol has no field for a code, so the reason goes in the text.
            let error = run_error(&error);
            let message = format!("{} ({})", error.message, error.reason);
            Answer::from(final_response(response, message))
        }
    };
    Outgoing::encode(&engine.transit, answer).map(Some)
}

/// Triton's clients wait for this mark before they count a request as ended.
fn final_response(
    mut response: ModelInferResponse,
    error_message: String,
) -> ModelStreamInferResponse {
    let mark = InferParameter {
        parameter_choice: Some(ParameterChoice::BoolParam(true)),
    };
    (response.parameters).insert("triton_final_response".into(), mark);
    ModelStreamInferResponse {
        error_message,
        infer_response: Some(response),
    }
}
