//! `TensorService`: reads a call's headers and its request, and hands them to the engine.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::future::{BoxFuture, pending};
use futures_util::stream::try_unfold;
use futures_util::{FutureExt, StreamExt};
use http::HeaderMap;
use prost::{Message, Name};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::memory::CallKind;

use super::access::Credentials;
use super::grpc::{Outgoing, Reply, Requests};
use super::status::run_error;
use super::traces;
use crate::arena::Caller;
use crate::engine::{Answer, Call, Engine, OneStep};
use crate::proto::run_stream_response::Outcome;
use crate::proto::*;

/// A call that has passed authentication and admission.
pub(super) struct Admitted {
    pub(super) engine: Arc<Engine>,
    pub(super) headers: HeaderMap,
    pub(super) caller: Caller,
    pub(super) credentials: Credentials,
}

/// Starts the handler of one of the [`METHODS`].
pub(super) fn dispatch(
    method: &str,
    admitted: Admitted,
    requests: Requests,
) -> BoxFuture<'static, Result<Reply>> {
    /// For a method with one request and one reply, which may or may not come as an [`Answer`].
    macro_rules! unary {
        (|$call:ident, $request:ident| -> $reply:ty $body:block) => {
            unary(admitted, requests, |$call, $request| async move {
                Ok(Answer::<$reply>::from($body))
            })
            .boxed()
        };
    }
    /// For a method that is a program of one step.
    macro_rules! one_step {
        (|$request:ident| -> $reply:ident $step:block) => {
            unary!(|call, $request| -> $reply {
                let tensor = call.run_one($step).await?;
                $reply { tensor }
            })
        };
    }
    match method {
        "GetServerInfo" => {
            unary!(|call, m| -> GetServerInfoResponse { call.get_server_info(m).await? })
        }
        "CreateSession" => unary!(|call, m| -> CreateSessionResponse { call.create_session(m)? }),
        "GetSession" => unary!(|call, m| -> GetSessionResponse { call.get_session(m)? }),
        "CloseSession" => unary!(|call, m| -> CloseSessionResponse { call.close_session(m)? }),

        "Create" => one_step!(|m| -> CreateResponse { OneStep::create(m) }),
        "View" => one_step!(|m| -> ViewResponse { OneStep::view(m)? }),
        "Transpose" => one_step!(|m| -> TransposeResponse { OneStep::transpose(m) }),
        "MatMul" => one_step!(|m| -> MatMulResponse { OneStep::matmul(m) }),
        "ToDtype" => one_step!(|m| -> ToDtypeResponse { OneStep::to_dtype(m) }),

        "Run" => unary!(|call, m| -> RunResponse {
            match call.run(m).await {
                Ok(answer) => answer,
                Err(error) => {
                    traces::record_failed_run(&error);
                    return Err(error);
                }
            }
        }),
        "RunStream" => run_stream(admitted, requests).boxed(),
        "RegisterProgram" => {
            unary!(|call, m| -> RegisterProgramResponse { call.register_program(m).await? })
        }

        "Upload" => upload(admitted, requests).boxed(),
        "GetUpload" => unary!(|call, m| -> GetUploadResponse { call.get_upload(m).await? }),
        "Download" => download(admitted, requests).boxed(),

        "GetTensor" => unary!(|call, m| -> GetTensorResponse { call.get_tensor(m)? }),
        "GetProgram" => unary!(|call, m| -> GetProgramResponse { call.get_program(m).await? }),
        "List" => unary!(|call, m| -> ListResponse { call.list(m)? }),
        "Release" => unary!(|call, m| -> ReleaseResponse { call.release(m).await? }),

        "Load" => unary!(|call, m| -> LoadResponse { call.load(m).await? }),
        "Import" => unary!(|call, m| -> ImportResponse { call.import(m).await? }),
        "LoadStream" => load_stream(admitted, requests).boxed(),
        "Save" => unary!(|call, m| -> SaveResponse { call.save(m).await? }),

        "CreateTable" => unary!(|call, m| -> CreateTableResponse { call.create_table(m).await? }),
        "GetTable" => unary!(|call, m| -> GetTableResponse { call.get_table(m)? }),
        "UpsertRows" => unary!(|call, m| -> UpsertRowsResponse { call.upsert_rows(m).await? }),
        "DeleteRows" => unary!(|call, m| -> DeleteRowsResponse { call.delete_rows(m).await? }),
        "GetRows" => unary!(|call, m| -> GetRowsResponse { call.get_rows(m).await? }),
        "CountRows" => unary!(|call, m| -> CountRowsResponse { call.count_rows(m).await? }),
        "SearchRows" => unary!(|call, m| -> SearchRowsResponse { call.search_rows(m).await? }),

        "AttachShard" => unary!(|call, m| -> AttachShardResponse { call.attach_shard(m).await? }),
        "DetachShard" => unary!(|call, m| -> DetachShardResponse { call.detach_shard(m).await? }),
        "Backup" => backup(admitted, requests).boxed(),

        _ => unreachable!("{method} is in the protos, and has no handler"),
    }
}

impl Admitted {
    /// For a stream's next request, whose token may have been removed since the stream opened.
    pub(super) fn check_token_again(&self) -> Result<()> {
        ensure!(
            self.credentials.caller()? == self.caller,
            BadToken,
            "the token's identity or role has changed; open a new stream"
        );
        Ok(())
    }

    pub(super) fn start(&self) -> Result<Call> {
        // A value that is not ASCII becomes "?", which is refused as a revision and as a session
        // id.
        let header = |name| Some(self.headers.get(name)?.to_str().unwrap_or("?"));
        let mut stated_revision = None;
        if let Some(text) = header(MIN_REVISION_HEADER) {
            let needed: u64 = text.parse().map_err(|_| {
                error!(
                    InvalidRequest,
                    "{MIN_REVISION_HEADER} is {text:?}, not a number"
                )
            })?;
            ensure!(
                needed <= API_REVISION.into(),
                RevisionTooNew,
                "the call needs API revision {needed}, and this server has {API_REVISION}"
            );
            stated_revision = Some(needed);
        }
        let call = self
            .engine
            .call(self.caller.clone(), header(SESSION_HEADER))?;
        Ok(call.with_stated_revision(stated_revision))
    }
}

/// Turns a panic into an error, so that it fails only its own call.
pub(super) async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| Err(Error::panicked()))
}

pub(super) async fn unary<Request, Response, F>(
    admitted: Admitted,
    requests: Requests,
    handle: impl FnOnce(Call, Request) -> F,
) -> Result<Reply>
where
    Request: Name + Default,
    Response: Message,
    F: Future<Output = Result<Answer<Response>>>,
{
    let (request, held) = requests.only().await?;
    // In a box of its own it is copied once, where this future would copy it three times.
    let answer = Box::pin(handle(admitted.start()?, request)).await;
    let answer = answer.map_err(|error| held.note_in(error))?;
    Outgoing::encode(&admitted.engine.transit, answer).map(Reply::One)
}

async fn upload(admitted: Admitted, requests: Requests) -> Result<Reply> {
    let reply = admitted.start()?.upload(requests.upload_messages()).await?;
    Outgoing::encode(&admitted.engine.transit, reply.into()).map(Reply::One)
}

async fn download(admitted: Admitted, requests: Requests) -> Result<Reply> {
    let (request, _held) = requests.only().await?;
    let (parts, interruption) = admitted.start()?.download(request).await?;
    let engine = admitted.engine;
    let encode = move |part: Result<_>| Outgoing::of_download(&engine.transit, part?);
    Ok(Reply::Stream {
        messages: parts.map(encode).boxed(),
        interruption: interruption.boxed(),
    })
}

async fn backup(admitted: Admitted, requests: Requests) -> Result<Reply> {
    let (BackupRequest {}, _held) = requests.only().await?;
    let parts = admitted.start()?.backup().await?;
    let engine = admitted.engine;
    let encode =
        move |part: Result<BackupResponse>| Outgoing::encode(&engine.transit, part?.into());
    Ok(Reply::Stream {
        messages: parts.map(encode).boxed(),
        interruption: pending().boxed(),
    })
}

async fn load_stream(admitted: Admitted, requests: Requests) -> Result<Reply> {
    let replies = admitted.start()?.load_stream(requests.messages()).await?;
    let engine = admitted.engine;
    let encode = move |reply: Result<_>| Outgoing::encode(&engine.transit, reply?);
    Ok(Reply::Stream {
        messages: replies.map(encode).boxed(),
        interruption: pending().boxed(),
    })
}

/// Each request runs only when the stream is polled for its response, so a client that reads slowly
/// delays its later requests.
async fn run_stream(admitted: Admitted, mut requests: Requests) -> Result<Reply> {
    requests.allow_idle_start();
    let call = admitted.start()?;
    let next = async |(call, admitted, mut requests): (Call, Admitted, Requests)| {
        let answer = run_next(&call, &admitted, &mut requests).await?;
        Ok(answer.map(|answer| (answer, (call, admitted, requests))))
    };
    Ok(Reply::Stream {
        messages: try_unfold((call, admitted, requests), next).boxed(),
        interruption: pending().boxed(),
    })
}

/// Runs a stream's next request and encodes the response. Returns `None` at the stream's end.
async fn run_next(
    call: &Call,
    admitted: &Admitted,
    requests: &mut Requests,
) -> Result<Option<Outgoing>> {
    let next = call.next_request(requests.next::<RunStreamRequest>());
    let Some((request, held)) = next.await? else {
        return Ok(None);
    };
    admitted.check_token_again()?;
    // Boxed, so that an idle stream does not hold the memory of a run's large future.
    let run = Box::pin(catch_panic(async {
        admitted.engine.transit.admit_call(CallKind::Short)?;
        call.run(request.run.unwrap_or_default()).await
    }));
    let outcome = match run.await.map_err(|error| held.note_in(error)) {
        Ok(answer) => answer.map(Outcome::Run),
        Err(error) if request.continue_on_error => {
            traces::add_failed_run_event(&error);
            Outcome::Error(run_error(&error)).into()
        }
        Err(error) => {
            traces::record_failed_run(&error);
            return Err(error);
        }
    };
    let answer = outcome.map(|outcome| RunStreamResponse {
        outcome: Some(outcome),
    });
    Outgoing::encode(&admitted.engine.transit, answer).map(Some)
}
