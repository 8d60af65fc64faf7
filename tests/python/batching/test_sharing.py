"""Batches and shared scans keep to the scheduler's turns, shares and shedding."""

import collections

import numpy as np
import pytest
import tenside as ts
from batching import networks
from batching.conftest import outcome
from batching.networks import rows
from operating.conftest import TOKENS, stack  # noqa: F401
from operating.monitoring import MONITOR, Monitor
from operating.tenants import calling, matmul, start_run
from rows import Rows, column, vectors
from service.observing import eventually
from tenside.v1 import table_pb2
from wire import encode, step


def reasons(calls):
    outcomes = map(outcome, calls)
    return collections.Counter(each[0] if isinstance(each, tuple) else "OK" for each in outcomes)


def count_done(calls):
    return sum(call.done() for call in calls)


def call_model(caller, count=1):
    return start_run(caller, [], program="shared/m", inputs={"x": encode(rows(0, count))})


@pytest.fixture
def with_model(start, stack, tmp_path):  # noqa: F811
    """Gives a heavy caller with these shares, a light one and the server, once calls batch."""

    def with_model(*flags, shares="", depth=4, count=1):
        lines = f"light write {TOKENS['writer']}\nheavy read {TOKENS['reader']} {shares}"
        (tmp_path / "tokens").write_text(lines)
        (tmp_path / "model.onnx").write_bytes(networks.mlp(depth=depth))
        server = start(MONITOR, "--threads=1", f"--token-file={tmp_path / 'tokens'}", *flags).server
        with ts.connect(server.address, token=TOKENS["writer"]) as client, client.session() as s:
            s.import_model(tmp_path / "model.onnx", name="shared/m")
        heavy, light = (calling(stack, server, token) for token in ("reader", "writer"))
        monitor = Monitor(server)

        def has_batched():
            reasons([call_model(light, count) for _ in range(8)])
            return monitor.metrics()["batch_size_sum"]

        eventually(has_batched)
        return heavy, light, server

    return with_model


def test_indices_that_are_slow_to_work_out_are_not_checked(served, mlp):
    def pick(x):
        y = mlp(x)["y"]
        noise = ts.random_normal((1024, 1024), seed=1)
        total = ts.sum(noise @ noise)
        return {"y": ts.take(y, ts.arange(y.shape[0]) + ts.astype(total != total, "i64"), axis=0)}

    served.s.program(pick, name="shared/p")
    assert "its indices take too long to check" in served.verdict("shared/p")


def jobs_started(monitor):
    metrics = monitor.metrics()
    return sum(
        count for name, count in metrics.items() if name.startswith("queue_delay_seconds_count")
    )


def test_a_proof_takes_a_turn(served, mlp):
    before = jobs_started(served.monitor)
    served.verdict()
    assert jobs_started(served.monitor) > before


def test_a_run_of_many_tiny_stages_takes_turns(served):
    stage = [
        step("create", "x", dtype="i64", dynamic_shape=[{"name": "n"}], fill=1),
        step("sum", "y", input="x"),
        step("to_size", "n", input="y"),
    ]
    before = jobs_started(served.monitor)
    start_run(served.caller, stage * 300, inputs={"n": encode(np.int64(2))}).result()
    # Reading the request may be one.
    assert jobs_started(served.monitor) > before + 1


@pytest.mark.parametrize("heavy_calls", [1, 4])
def test_a_run_behind_its_callers_queue_holds_up_no_other(with_model, heavy_calls):
    heavy, light, _ = with_model()
    # These are small enough to share the short lane with the calls of the model.
    flood = [start_run(heavy, matmul(600)) for _ in range(240)]

    def let_calls_arrive():
        before = count_done(flood)
        eventually(lambda: count_done(flood) > before + 2)

    # Calls that are sent together may reach the scheduler in any order.
    let_calls_arrive()
    theirs = [call_model(heavy) for _ in range(heavy_calls)]
    let_calls_arrive()
    call_model(light).result()
    assert count_done(theirs) == 0
    for call in flood:
        call.cancel()
    assert reasons(theirs) == {"OK": heavy_calls}


def test_a_light_caller_passes_a_flood_of_the_same_model(with_model, stack):  # noqa: F811
    """The two differ only in their connections."""
    server = with_model(depth=16, count=96)[2]
    heavy, light = (calling(stack, server, "reader", has_session=False) for _ in range(2))
    flood = [call_model(heavy, 96) for _ in range(200)]
    eventually(lambda: count_done(flood) > 1)
    before = count_done(flood)
    call_model(light, 96).result()
    assert count_done(flood) < (before + len(flood)) / 2


@pytest.mark.parametrize("kind", ["model", "search"])
def test_calls_that_wait_for_each_other_are_shed_for_a_light_caller(with_model, kind):
    heavy, light, _ = with_model("--max-calls=32", shares="calls=100%", depth=16, count=96)
    if kind == "model":

        def send():
            return call_model(heavy, 96)
    else:
        table = Rows.create(light, "shared/t", column("vector", "f32", 256))
        stored = vectors(10000, 256)
        for nth in range(12):
            table.upsert(key=np.arange(10000) + nth * 10000, vector=stored)
        table.settled()
        search = table_pb2.SearchRowsRequest(
            table="shared/t", column="vector", queries=encode(stored[:1]), k=5
        )

        def send():
            return heavy.stub.SearchRows.future(search, metadata=heavy.metadata)

    for _ in range(3):
        flood = [send() for _ in range(60)]
        eventually(lambda flood=flood: count_done(flood))
        assert light.fetch(matmul(2)) == [2]
        assert set(reasons(flood)) == {"OK", "OVERLOADED"}


def test_calls_that_wait_for_a_batch_keep_to_the_identitys_share(with_model):
    heavy, light, _ = with_model("--max-queue=200", shares="queue=1%", depth=16, count=96)
    flood = [call_model(heavy, 96) for _ in range(60)]
    assert reasons([call_model(light, 96) for _ in range(20)]) == {"OK": 20}
    refusals = [each[1] for each in map(outcome, flood) if isinstance(each, tuple)]
    assert any("its share of 2 waiting calls" in refusal for refusal in refusals)


def test_a_batch_keeps_to_the_memory_limit_of_its_members(served, mlp):
    """Each member has 1 MiB before the sort and 1 MiB after it, so 24 MiB pay for under 12."""

    def spread(x):
        wide = ts.tile(x, (1, 256))
        return {"y": mlp(x)["y"] + ts.sum(ts.sort(wide, axis=1), axis=1, keepdims=True)}

    served.s.program(spread, name="shared/p")
    call = {"program": "shared/p", "inputs": {"x": rows(0, 2)}}
    [wanted] = served.together([call])
    with served.caller.session(memory_limit_bytes=24 << 20) as small:
        for _ in served.until_batched(4):
            assert served.together([{**call, "caller": small}] * 40) == [wanted] * 40
    metrics = served.monitor.metrics()
    assert metrics['batch_size_bucket{le="16"}'] == metrics["batch_size_count"]
