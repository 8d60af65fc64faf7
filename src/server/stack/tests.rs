//! Checks which paths need a token, and which limit each counts against.

use tenside_core::error::Reason;
use tonic::{Code, Status};

use super::*;
use crate::server::Config;

const TOKEN: &str = "0123456789abcdef";
const UNKNOWN_SERVICE: &str = "/tensorflow.serving.PredictionService/Predict";
const PUBLIC_PATHS: [&str; 4] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

/// A stack with one token, which takes one call at a time.
fn stack() -> Stack {
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, format!("tester read {TOKEN}")).unwrap();
    let token_file = format!("--token-file={}", tokens.path().display());
    let flags = [&token_file, "--max-calls=1", "--memory-limit=1GiB"];
    let Config(flags) = Config::from_flags(flags).unwrap();
    let engine = Engine::new(flags.settings().unwrap()).unwrap();
    let access = Access::open(&flags.access).unwrap();
    Stack::new(engine, access, None, &Health::new()).unwrap()
}

/// Sends one empty message. Returns the service's code and the record that keeps the call in
/// flight, or else the reason for which a layer refused the call.
async fn call(stack: &Stack, path: &str, token: Option<&str>) -> Result<(Code, Record), Reason> {
    let mut request = Request::post(path);
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    let route = Route::of(path);
    let mut record = Record::new(stack.engine.clone(), route.label(), Span::none());
    let reply = stack.start(Incoming {
        route,
        head: request.body(()).unwrap().into_parts().0,
        inbox: Inbox::of_frames([Bytes::from_static(&[0; 5])].into_iter()),
        peer: &Peer::default(),
        record: &mut record,
    });
    let status = match reply.await.map_err(|error| error.reason)? {
        Reply::Http { response, .. } => Status::from_header_map(response.headers()),
        _ => None,
    };
    Ok((status.map_or(Code::Ok, |status| status.code()), record))
}

async fn outcome(stack: &Stack, path: &str, token: Option<&str>) -> Result<Code, Reason> {
    call(stack, path, token).await.map(|(code, _)| code)
}

#[tokio::test]
async fn every_path_that_is_not_listed_needs_a_token() {
    let stack = stack();
    for (path, code) in [
        ("/tenside.v1.TensorService/List", Code::Ok),
        ("/tenside.v1.TensorService/Unknown", Code::Unimplemented),
        ("/inference.GRPCInferenceService/ServerLive", Code::Ok),
        (UNKNOWN_SERVICE, Code::Unimplemented),
        ("/grpc.health.v1.HealthAdmin/Check", Code::Unimplemented),
        (
            "/grpc.reflection.v2.ServerReflection/Info",
            Code::Unimplemented,
        ),
        ("/other/grpc.health.v1.Health/Check", Code::Unimplemented),
        ("/", Code::Unimplemented),
    ] {
        for token in [None, Some("fedcba9876543210")] {
            assert_eq!(
                outcome(&stack, path, token).await,
                Err(Reason::BadToken),
                "{path}"
            );
        }
        assert_eq!(outcome(&stack, path, Some(TOKEN)).await, Ok(code), "{path}");
    }
}

#[tokio::test]
async fn health_and_reflection_need_no_token() {
    let stack = stack();
    for path in PUBLIC_PATHS {
        for token in [None, Some("fedcba9876543210")] {
            assert_eq!(outcome(&stack, path, token).await, Ok(Code::Ok), "{path}");
        }
    }
}

#[tokio::test]
async fn an_unknown_service_counts_against_the_limit_on_calls() {
    let stack = stack();
    let list = "/tenside.v1.TensorService/List";
    let in_flight = call(&stack, UNKNOWN_SERVICE, Some(TOKEN)).await.unwrap();
    for path in [UNKNOWN_SERVICE, list] {
        assert_eq!(
            outcome(&stack, path, Some(TOKEN)).await,
            Err(Reason::Overloaded)
        );
        assert_eq!(outcome(&stack, path, None).await, Err(Reason::BadToken));
    }
    for path in PUBLIC_PATHS {
        assert_eq!(outcome(&stack, path, None).await, Ok(Code::Ok), "{path}");
    }
    drop(in_flight);
    assert_eq!(outcome(&stack, list, Some(TOKEN)).await, Ok(Code::Ok));
}
