"""Each call is a span in its caller's trace, sent to a collector that the test runs."""

import concurrent.futures

import grpc
import pytest
from operating.conftest import TOKENS
from operating.test_tokens import holding
from service.observing import PATIENCE
from wire import refused

pytestmark = pytest.mark.ci

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319d", "b7ad6b7169203332"


@pytest.fixture
def collector():
    """Its address, and the requests that it has had."""
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    requests = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            requests.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}", requests, server
    server.stop(0)


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def test_spans_continue_the_callers_trace_and_hold_no_secret(start, collector, token_file):
    endpoint, requests, _ = collector
    caller = start(f"--otlp-endpoint={endpoint}", f"--token-file={token_file}", "--replica=east")
    id = holding(caller, "reader").call("CreateSession").session.id

    def within(traceparent):
        session = holding(caller, "reader", id)
        session.metadata.append(("traceparent", traceparent))
        return session

    with refused("NAME_NOT_FOUND", "NOT_FOUND"):
        within(f"00-{TRACE}-{PARENT}-01").call("GetTensor", name="private name")
    within(f"00-{TRACE}-{PARENT}-00").call("List")
    within("nonsense").call("GetSession")
    caller.server.process.terminate()
    assert caller.server.process.wait(PATIENCE) == 0

    batches = [batch for request in requests for batch in request.resource_spans]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    spans = {span.name.removeprefix("tenside.v1.TensorService/"): span for span in spans}
    assert set(spans) == {"CreateSession", "GetTensor", "GetSession"}
    span = spans["GetTensor"]
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert (
        span.kind == span.SPAN_KIND_SERVER and span.start_time_unix_nano < span.end_time_unix_nano
    )
    wanted = {
        "rpc.method": "GetTensor",
        "rpc.grpc.status_code": 5,
        "tenside.reason": "NAME_NOT_FOUND",
    }
    assert attributes(span).items() >= wanted.items()
    assert spans["GetSession"].trace_id.hex() != TRACE and not spans["GetSession"].parent_span_id
    wanted = {"service.name": "tenside", "service.instance.id": "east"}
    assert attributes(batches[0].resource).items() >= wanted.items()
    sent = b"".join(request.SerializeToString() for request in requests)
    assert not [word for word in (id[5:], TOKENS["reader"], "private") if word.encode() in sent]


def test_a_collector_that_is_down_stops_neither_calls_nor_the_exit(start, collector):
    endpoint, _, server = collector
    server.stop(0).wait()
    caller = start(f"--otlp-endpoint={endpoint}")
    caller.call("List")
    caller.server.process.terminate()
    assert caller.server.process.wait(PATIENCE) == 0
