//! `TensorService`: reads a call's headers, and hands its request to the engine.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use tonic::server::NamedService;
use tonic::{Request, Response, Status, Streaming};

use self::generated::tensor_service_server::TensorService;
pub(super) use self::generated::tensor_service_server::TensorServiceServer;
use super::access::Credentials;
use super::status::{receive_error, run_error, status};
use crate::arena::Caller;
use crate::engine::{Call, Engine, OneStep};
use crate::error::{Error, Result, ensure, error};
use crate::proto::run_stream_response::Outcome;
use crate::proto::upload_request::Part;
use crate::proto::*;
use crate::transport::Bypass;

#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/server/tenside.v1.rs"));
}

pub(super) const SERVICE_NAME: &str = TensorServiceServer::<Service>::NAME;

/// What the stack adds to a request that it has let in.
type Admission = (Caller, Credentials);

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

pub(super) struct Service {
    pub(super) engine: Arc<Engine>,
}

impl Service {
    fn call<T>(&self, request: &Request<T>) -> Result<Call> {
        let headers = request.metadata();
        // A value that is not ASCII is no number and no id either.
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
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
        }
        self.engine
            .call(admission(request).0.clone(), header(SESSION_HEADER))
    }

    async fn answer<T, R, F>(
        &self,
        request: Request<T>,
        handle: impl FnOnce(Call, T) -> F,
    ) -> Answer<R>
    where
        F: Future<Output = Result<R>>,
    {
        let call = self.call(&request).map_err(status)?;
        let reply = guarded(async { handle(call, request.into_inner()).await }).await;
        reply.map(Response::new).map_err(status)
    }
}

fn admission<T>(request: &Request<T>) -> &Admission {
    request
        .extensions()
        .get()
        .expect("every call comes through the stack")
}

async fn guarded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| Err(Error::panicked()))
}

fn answers<T>(answers: impl Stream<Item = Result<T>> + Send + 'static) -> Answers<T> {
    answers.map_err(status).boxed()
}

/// An upload's messages, with the chunks that went around the decoder.
fn with_chunks(
    messages: Streaming<UploadRequest>,
    bypass: Bypass,
) -> impl Stream<Item = Result<UploadRequest>> {
    let restore = move |message: UploadRequest| UploadRequest {
        part: bypass.take().map(Part::Chunk).or(message.part),
    };
    messages.map_ok(restore).map_err(receive_error)
}

/// The answer to a stream's next request, or `None` at its end.
async fn run_next(
    call: &Call,
    (caller, credentials): &Admission,
    requests: &mut Streaming<RunStreamRequest>,
) -> Result<Option<RunStreamResponse>> {
    let next = call.next_request(async { requests.message().await.map_err(receive_error) });
    let Some(request) = next.await? else {
        return Ok(None);
    };
    ensure!(
        credentials.caller()? == *caller,
        BadToken,
        "the token's identity or role has changed; open a new stream"
    );
    let outcome = match guarded(call.run(request.run.unwrap_or_default())).await {
        Ok(reply) => Outcome::Run(reply),
        Err(error) if request.continue_on_error => Outcome::Error(run_error(&error)),
        Err(error) => return Err(error),
    };
    Ok(Some(RunStreamResponse {
        outcome: Some(outcome),
    }))
}

/// The trait's methods, from a line each.
macro_rules! service {
    ($($method:ident($request:ty) -> $reply:ty = |$call:ident, $message:ident| $body:expr;)+) => {
        #[tonic::async_trait]
        impl TensorService for Service {
            type RunStreamStream = Answers<RunStreamResponse>;
            type DownloadStream = Answers<DownloadResponse>;
            type LoadStreamStream = Answers<LoadStreamResponse>;

            async fn run_stream(
                self: Arc<Self>,
                request: Request<Streaming<RunStreamRequest>>,
            ) -> Answer<Self::RunStreamStream> {
                let admission = admission(&request).clone();
                self.answer(request, async |call, m| Ok(run_all(call, admission, m))).await
            }

            async fn upload(
                self: Arc<Self>,
                mut request: Request<Streaming<UploadRequest>>,
            ) -> Answer<UploadResponse> {
                let bypass = request.extensions_mut().remove().unwrap_or_default();
                self.answer(request, async |call, m| call.upload(with_chunks(m, bypass)).await).await
            }

            async fn load_stream(
                self: Arc<Self>,
                request: Request<Streaming<LoadStreamRequest>>,
            ) -> Answer<Self::LoadStreamStream> {
                self.answer(request, async |call, m| {
                    call.load_stream(m.map_err(receive_error)).await.map(answers)
                }).await
            }

            $(async fn $method(self: Arc<Self>, request: Request<$request>) -> Answer<$reply> {
                self.answer(request, |$call, $message| async move { $body }).await
            })+
        }
    };
}

service! {
    get_server_info(GetServerInfoRequest) -> GetServerInfoResponse = |call, m| call.get_server_info(m).await;
    create_session(CreateSessionRequest) -> CreateSessionResponse = |call, m| call.create_session(m);
    get_session(GetSessionRequest) -> GetSessionResponse = |call, m| call.get_session(m);
    close_session(CloseSessionRequest) -> CloseSessionResponse = |call, m| call.close_session(m);

    create(CreateRequest) -> CreateResponse = |call, m|
        Ok(CreateResponse { tensor: call.run_one(OneStep::create(m)).await? });
    view(ViewRequest) -> ViewResponse = |call, m|
        Ok(ViewResponse { tensor: call.run_one(OneStep::view(m)?).await? });
    transpose(TransposeRequest) -> TransposeResponse = |call, m|
        Ok(TransposeResponse { tensor: call.run_one(OneStep::transpose(m)).await? });
    mat_mul(MatMulRequest) -> MatMulResponse = |call, m|
        Ok(MatMulResponse { tensor: call.run_one(OneStep::matmul(m)).await? });
    to_dtype(ToDtypeRequest) -> ToDtypeResponse = |call, m|
        Ok(ToDtypeResponse { tensor: call.run_one(OneStep::to_dtype(m)).await? });

    run(RunRequest) -> RunResponse = |call, m| call.run(m).await;
    register_program(RegisterProgramRequest) -> RegisterProgramResponse = |call, m|
        call.register_program(m);

    get_upload(GetUploadRequest) -> GetUploadResponse = |call, m| call.get_upload(m);
    download(DownloadRequest) -> Answers<DownloadResponse> = |call, m| call.download(m).map(answers);

    get_tensor(GetTensorRequest) -> GetTensorResponse = |call, m| call.get_tensor(m);
    get_program(GetProgramRequest) -> GetProgramResponse = |call, m| call.get_program(m);
    list(ListRequest) -> ListResponse = |call, m| call.list(m);
    release(ReleaseRequest) -> ReleaseResponse = |call, m| call.release(m);

    load(LoadRequest) -> LoadResponse = |call, m| call.load(m).await;
    save(SaveRequest) -> SaveResponse = |call, m| call.save(m).await;
}

/// A request runs only when the stream is asked for its answer, so a slow reader holds it back.
fn run_all(
    call: Call,
    admission: Admission,
    requests: Streaming<RunStreamRequest>,
) -> Answers<RunStreamResponse> {
    let next = |(call, admission, mut requests)| async {
        let answer = run_next(&call, &admission, &mut requests)
            .await
            .map_err(status)?;
        Ok(answer.map(|answer| (answer, (call, admission, requests))))
    };
    futures_util::stream::try_unfold((call, admission, requests), next).boxed()
}
