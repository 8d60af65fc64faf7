"""What goes wrong for one caller in a batch affects no other, and leaves nothing behind."""

import contextlib
import time

import numpy as np
import tenside as ts
from batching import networks
from batching.conftest import outcome
from batching.networks import WIDTH, WORDS, floats, rows
from wire import decode

CALLS = [{"inputs": {"x": rows(seed)}} for seed in range(24)]


def used_bytes(served):
    return served.monitor.metrics()['memory_used_bytes{device="cpu"}']


def test_a_bad_index_fails_only_its_own_call(served, mlp):
    table = served.s.upload(floats(0, WORDS, WIDTH), name="shared/table")
    served.s.program(lambda ids: mlp(table[ids])["y"], name="shared/p", types={"ids": "i64[batch]"})
    good = [{"program": "shared/p", "inputs": {"ids": np.array([nth])}} for nth in range(24)]
    bad = {"program": "shared/p", "inputs": {"ids": np.array([WORDS + 7])}}
    wanted = served.assert_as_alone(good)
    [failure] = served.together([bad])
    assert failure[0] == "INDEX_OUT_OF_RANGE"
    for at in range(0, 24, 3):
        got = served.together([*good[:at], bad, *good[at:]])
        assert got == [*wanted[:at], failure, *wanted[at:]]


def test_a_members_index_cannot_reach_past_its_own_row(served, mlp):
    def pick(x, at):
        return ts.take_along_axis(mlp(x)["y"], at, axis=1)

    served.s.program(pick, name="shared/p", types={"at": "i64[batch, 1]"})

    def call(seed, index):
        return {"program": "shared/p", "inputs": {"x": rows(seed), "at": np.array([[index]])}}

    served.assert_as_alone([call(seed, [0, -1, -WIDTH][seed % 3]) for seed in range(24)])
    for _ in range(5):
        outcomes = served.together(
            [call(seed, [WIDTH, -WIDTH - 1][seed % 2]) for seed in range(24)]
        )
        assert {failure[0] for failure in outcomes} == {"INDEX_OUT_OF_RANGE"}


def test_callers_that_leave_affect_no_other(served, mlp):
    wanted = served.assert_as_alone(CALLS)
    for round, _ in enumerate(served.until_batched(20 * len(CALLS))):
        with served.caller.session() as closing:
            staying, leaving = [], []
            for nth, call in enumerate(CALLS):
                staying.append(served.send(**call))
                leaving.append(served.send(**call))
                served.send(**call, timeout=0.001 * (1 + (nth + round) % 9))
                served.send(**call, caller=closing).add_done_callback(lambda _: None)
            for future in leaving:
                future.cancel()
        assert [outcome(future) for future in staying] == wanted


def test_a_batch_lets_no_call_past_its_own_limits(served, mlp):
    wanted = served.assert_as_alone(CALLS)
    with served.caller.session(memory_limit_bytes=4096) as small:
        limited = [{**CALLS[0], "caller": small}, {**CALLS[1], "max_fetch_bytes": 16}]
        for _ in served.until_batched(4 * len(CALLS)):
            got = served.together([*CALLS[:12], *limited, *CALLS[12:]])
            assert got[:12] + got[14:] == wanted
            assert [failure[0] for failure in got[12:14]] == ["MEMORY_LIMIT", "FETCH_TOO_LARGE"]


def test_a_kept_result_is_as_it_would_be_alone_and_is_charged_to_its_session(served, mlp):
    served.s.program(lambda x: {"y": mlp(x)["y"][:, ::2]}, name="shared/p")
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(served.caller.session()) for _ in CALLS]
        calls = [
            {**call, "program": "shared/p", "caller": session, "keep": {"y": "y"}}
            for call, session in zip(CALLS, sessions, strict=True)
        ]

        def state(session, response):
            handle = response.tensors["y"]
            used = session.call("GetSession").session.memory_used_bytes
            return handle.storage_bytes, handle.strides, used, session.download("y").tobytes()

        alone = [state(call["caller"], served.together([call])[0]) for call in calls]
        assert alone[0][0] == 4 * WIDTH
        for _ in served.until_batched(2 * len(calls)):
            responses = served.together(calls)
            assert list(map(state, sessions, responses)) == alone


def test_a_replaced_model_answers_by_its_version_and_then_frees_all(served):
    idle = used_bytes(served)
    wanted = {}
    for kind in ["f32", "dynamic"]:
        earlier = [served.send(**call) for call in CALLS * 4] if wanted else []
        version = served.import_model(networks.mlp(kind)).version
        wanted[version] = [decode(x.outputs["y"]) for x in served.assert_as_alone(CALLS)]
        for nth, response in enumerate(map(outcome, earlier)):
            own = wanted[response.program_version][nth % len(CALLS)]
            assert response.outputs["y"].data == own.tobytes()
    served.s.release("shared/m")
    deadline = time.monotonic() + 10
    while used_bytes(served) != idle:
        assert time.monotonic() < deadline
        time.sleep(0.01)
