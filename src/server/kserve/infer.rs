//! ModelInfer, as one run of a stored program.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use tenside_core::error::{Reason, Result, bail, ensure};
use tenside_core::memory::{LARGE_MESSAGE_BYTES, Reservation};

use super::inputs::{count_raw_strings, count_typed, read_inputs};
use super::models::find_model;
use super::outputs::{requested_names, write_outputs};
use super::parameters::check_parameters;
use super::signature::{has_batch_axis, is_scalar_parameter};
use super::statistics::{Attempt, Success};
use crate::engine::{Answer, Call, Engine};
use crate::proto::inference::{ModelInferRequest, ModelInferResponse};
use crate::proto::{RunRequest, TensorData};
use crate::stored_program::Definition;

/// The id comes back in the response, whose room does not allow for a long one.
pub(super) const MAX_ID_BYTES: usize = 4096;
/// Roughly the nanoseconds that it takes to slice a raw string, and to copy a typed element.
const COST_PER_STRING: f64 = 20.0;
const COST_PER_ELEMENT: f64 = 2.0;

type Inputs = BTreeMap<String, TensorData>;

pub(super) async fn model_infer(
    engine: &Engine,
    call: &Call,
    mut request: ModelInferRequest,
) -> Result<Answer<ModelInferResponse>> {
    let model = find_model(call, &request.model_name, &request.model_version)?;
    let definition = &model.program.definition;
    let attempt = Attempt::start(&model.program);
    ensure!(
        request.id.len() <= MAX_ID_BYTES,
        LimitExceeded,
        "the request's id is past the limit of {MAX_ID_BYTES} bytes"
    );
    check_parameters(&request.parameters)?;
    let requested = requested_names(&model.program, &request.outputs)?;
    let (mut inputs, string_lists) = take_inputs(engine, call, &mut request).await?;
    fit_to_parameters(&mut inputs, definition)?;
    let items = batch_size(&inputs, definition);

    // Triton's clients take a reply of any size.
    let max_len = engine.limits().max_message_bytes;
    let mut run = RunRequest {
        program: model.name.clone(),
        inputs,
        fetch: requested.clone(),
        max_fetch_bytes: max_len as u64,
        ..RunRequest::default()
    };
    if !request.model_version.is_empty() {
        run.if_version.insert(model.name.clone(), model.version);
    }
    let run_started = Instant::now();
    let Answer { message, room } = match call.run(run).await {
        Ok(answer) => answer,
        Err(error) if error.reason == Reason::FetchTooLarge => {
            bail!(
                FetchTooLarge,
                "the outputs would pass the message limit of {max_len} bytes; send a smaller batch, or ask for fewer outputs"
            );
        }
        Err(error) => {
            if error.reason == Reason::VersionMismatch {
                // A model that has just been replaced gets the same error as one replaced earlier.
                find_model(call, &request.model_name, &request.model_version)?;
            }
            return Err(error.while_holding(string_lists.map_or(0, |own| own.bytes())));
        }
    };
    let run_ended = Instant::now();

    let mut response = ModelInferResponse {
        model_name: request.model_name,
        model_version: message.program_version.to_string(),
        id: request.id,
        ..ModelInferResponse::default()
    };
    let order = match requested.is_empty() {
        true => &definition.results,
        false => &requested,
    };
    let held = room.as_ref().map_or(0, |room| room.bytes());
    write_outputs(&mut response, message.outputs, order, &engine.transit)
        .map_err(|error| error.while_holding(held))?;
    attempt.succeed(Success {
        items,
        run_started,
        run_ended,
    });
    Ok(Answer {
        message: response,
        room,
    })
}

/// Also returns the reservation for the lists of raw strings, which take eight times their bytes if
/// the strings are empty.
async fn take_inputs(
    engine: &Engine,
    call: &Call,
    request: &mut ModelInferRequest,
) -> Result<(Inputs, Option<Reservation>)> {
    let strings = count_raw_strings(request);
    let lists_len = strings * size_of::<Bytes>();
    let lists =
        (lists_len >= LARGE_MESSAGE_BYTES).then(|| engine.transit.reserve_working(lists_len));
    let lists = lists.transpose()?;
    let inputs = std::mem::take(&mut request.inputs);
    let raw_contents = std::mem::take(&mut request.raw_input_contents);
    let typed = inputs.iter().filter_map(|input| input.contents.as_ref());
    let elements: usize = typed.map(count_typed).sum();
    let cost = strings as f64 * COST_PER_STRING + elements as f64 * COST_PER_ELEMENT;
    let read = move || Ok((read_inputs(inputs, raw_contents)?, lists));
    call.convert(cost, read).await
}

/// Refuses a missing input in the protocol's words, and turns `[1]` into a scalar where one is needed.
fn fit_to_parameters(inputs: &mut Inputs, definition: &Definition) -> Result<()> {
    let parameters = &definition.parameters;
    if let Some(name) = parameters.iter().find(|name| !inputs.contains_key(*name)) {
        bail!(
            InvalidProgram,
            "the input {name:?} is missing; the model needs {parameters:?}"
        );
    }
    for (name, input) in inputs {
        if input.shape == [1] && is_scalar_parameter(definition, name) {
            input.shape.clear();
        }
    }
    Ok(())
}

fn batch_size(inputs: &Inputs, definition: &Definition) -> u64 {
    let first_input = inputs.values().next();
    let first_len = first_input.and_then(|input| input.shape.first());
    let batch_len = first_len.filter(|_| has_batch_axis(definition));
    batch_len.map_or(1, |&len| len as u64)
}
