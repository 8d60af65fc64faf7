"""Each call is a span in its caller's trace, sent to a collector that the test runs."""

import pytest
from operating.collector import attributes
from operating.conftest import TOKENS
from operating.test_tokens import holding
from service.observing import PATIENCE
from wire import refused

pytestmark = pytest.mark.ci

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319d", "b7ad6b7169203332"


def test_spans_continue_the_callers_trace_and_hold_no_secret(start, collector, token_file):
    caller = start(
        f"--otlp-endpoint={collector.url}", f"--token-file={token_file}", "--replica=east"
    )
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

    spans = collector.spans()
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
    assert collector.resource().items() >= wanted.items()
    sent = b"".join(request.SerializeToString() for request in collector.requests)
    assert not [word for word in (id[5:], TOKENS["reader"], "private") if word.encode() in sent]


def test_a_collector_that_is_down_stops_neither_calls_nor_the_exit(start, collector):
    collector.server.stop(0).wait()
    caller = start(f"--otlp-endpoint={collector.url}")
    caller.call("List")
    caller.server.process.terminate()
    assert caller.server.process.wait(PATIENCE) == 0
