"""The service is behind the same tokens, limits, deadlines, metrics and traces as TensorService."""

import queue

import grpc
import numpy as np
import pytest
from kserve.protocol import SERVICE, Client, raw_request, service
from kserve.sample_models import FEATURES, register, register_programs
from operating.collector import attributes
from operating.conftest import TOKENS
from operating.monitoring import MONITOR, Monitor
from service.observing import eventually
from wire import refused, step, strings

LINEAR = raw_request("linear", {"features": FEATURES})
OUTER = [step("matmul", "y", a="a", b="b")]


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def test_every_method_needs_a_token(start, flags, token_file):
    channel = start(*flags, f"--token-file={token_file}").channel
    for method in [*service().methods_by_name, "RepositoryModelLoad"]:
        for metadata in [[], bearer("x" * 16)]:
            with refused("BAD_TOKEN", "UNAUTHENTICATED"):
                channel.unary_unary(f"/{SERVICE}/{method}")(b"", metadata=metadata)
    assert Client(channel, bearer(TOKENS["reader"])).call("ModelInfer", **LINEAR).outputs


def test_a_stream_ends_once_its_token_is_removed(start, flags, token_file):
    client = Client(start(*flags, f"--token-file={token_file}").channel, bearer(TOKENS["reader"]))
    requests = queue.Queue()
    replies = client.stream(iter(requests.get, None))

    def fails():
        requests.put(LINEAR)
        return next(replies).error_message

    assert not fails()
    token_file.write_text("")
    with refused("BAD_TOKEN", "UNAUTHENTICATED"):
        eventually(fails)
    requests.put(None)


def test_a_stream_counts_against_the_limit_on_calls(start, flags):
    client = Client(start(*flags, "--max-calls=1").channel)
    requests = queue.Queue()
    replies = client.stream(iter(requests.get, None))
    requests.put(LINEAR)
    next(replies)
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED"):
        client.call("ModelInfer", **LINEAR)
    requests.put(None)


def test_requests_and_replies_keep_to_the_message_limit(start):
    caller = start("--max-message-size=1MiB", "--max-steps=16", "--max-name-size=64KiB", MONITOR)
    monitor = Monitor(caller.server)
    client = Client(caller.channel)
    register(caller, "outer", OUTER, ["y"], a=None, b=None)
    column = np.ones((600, 1), np.float32)
    assert client.infer("outer", {"a": column[:500], "b": column[:500].T})["y"].all()
    with refused("FETCH_TOO_LARGE", naming="message limit of 1048576 bytes"):
        client.infer("outer", {"a": column, "b": column.T})
    with refused("LIMIT_EXCEEDED", naming="past the limit of 1048576"):
        client.infer("outer", {"a": np.ones(1 << 20, np.uint8)})
    # Each takes two bytes on the wire, and hundreds once it is decoded.
    with refused("LIMIT_EXCEEDED", naming="would take more than"):
        client.call("ModelInfer", model_name="outer", inputs=[{}] * 10_000)
    for nth in range(20):
        register(caller, f"{nth:60000}", [], ["x"], x=None)
    with refused("LIMIT_EXCEEDED", naming="the list of models"):
        client.call("RepositoryIndex")
    eventually(lambda: monitor.metrics()["transit_bytes"] == 0)


def test_the_list_of_a_requests_strings_is_charged_before_it_is_made(start):
    caller = start("--memory-limit=128MiB")
    register_programs(caller)
    client = Client(caller.channel)
    count = 6 << 20
    request = dict(inputs=[dict(name="x", datatype="BYTES", shape=[count])])
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        client.call(
            "ModelInfer", model_name="echo", raw_input_contents=[bytes(4 * count)], **request
        )
    assert caller.server.memory("VmHWM") < 128 << 20
    many = strings([b"a"] * 60_000)
    assert np.array_equal(client.infer("echo", {"x": many})["x"], many)


def test_a_deadline_stops_the_run_which_counts_as_a_failure(alone):
    steps = [step("matmul", "0", a="a", b="b")]
    steps += [step("matmul", str(nth + 1), a=str(nth), b="0") for nth in range(2000)]
    register(alone, "slow", steps, ["2000"], a=None, b=None)
    client = Client(alone.channel)
    column = np.zeros((2048, 1), np.float32)
    with pytest.raises(grpc.RpcError) as caught:
        client.call("ModelInfer", deadline=1, **raw_request("slow", {"a": column, "b": column.T}))
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: client.statistics("slow").inference_stats.fail.count == 1)


def test_a_replica_that_is_leaving_is_live_but_not_ready(start):
    caller = start("--pool", "--shutdown-grace=60s")
    client = Client(caller.channel)
    with caller.session():
        caller.server.process.terminate()
        eventually(lambda: not client.call("ServerReady").ready)
        assert client.call("ServerLive").live


def test_calls_are_counted_by_method(start, flags):
    caller = start(*flags, MONITOR)
    monitor = Monitor(caller.server)
    Client(caller.channel).call("ModelInfer", **LINEAR)
    with pytest.raises(grpc.RpcError):
        caller.channel.unary_unary(f"/{SERVICE}/Invented")(b"")
    wanted = {
        'calls_total{code="OK",method="ModelInfer",reason=""}': 1,
        'calls_total{code="UNIMPLEMENTED",method="other",reason="UNSUPPORTED"}': 1,
    }
    eventually(lambda: wanted.items() <= monitor.metrics().items())


@pytest.mark.ci
def test_a_call_has_a_span_with_its_error(start, collector):
    caller = start(f"--otlp-endpoint={collector.url}")
    with refused("NAME_NOT_FOUND", "NOT_FOUND"):
        Client(caller.channel).infer("absent", {})
    caller.server.process.terminate()
    caller.server.process.wait()
    span = collector.spans()["ModelInfer"]
    assert span.name == f"{SERVICE}/ModelInfer"
    assert attributes(span)["rpc.service"] == SERVICE
    assert '"absent"' in attributes(span)["tenside.error.message"]
