"""Runs that read a name and rebind it take effect one after another, and readers never wait."""

import numpy as np
import pytest
from service.in_flight import LONG_MATMUL
from service.observing import MIB, PATIENCE, eventually, session_bytes
from tenside.v1 import service_pb2
from wire import encode, refused, step

# Wide enough that a run goes to the compute threads, so that runs overlap.
WIDTH = 16_384
NO_ROWS = np.zeros((0, WIDTH), np.float32)


def start_run(caller, timeout=6 * PATIENCE, **fields):
    request = service_pb2.RunRequest(**fields)
    return caller.stub.Run.future(request, metadata=caller.metadata, timeout=timeout)


def row(value):
    return {"row": encode(np.full((1, WIDTH), value, np.float32))}


def append(name):
    return step("concat", "grown", inputs=[name, "row"])


def first_column(caller, name):
    return sorted(caller.download(name)[:, 0])


@pytest.mark.parametrize("name", ["shared/x", "x"])
@pytest.mark.parametrize("how", ["steps", "argument", "stored program"])
def test_every_concurrent_append_survives(alone, name, how):
    with alone.session() as session:
        session.upload(name, NO_ROWS)
        session.call(
            "RegisterProgram", name="p", parameters=["row"], steps=[append(name)], results=["grown"]
        )
        fields = {
            "steps": dict(steps=[append(name)]),
            "argument": dict(steps=[append("table")], arguments={"table": name}),
            "stored program": dict(program="p"),
        }[how]
        runs = [
            start_run(session, inputs=row(n), keep={"grown": name}, **fields) for n in range(100)
        ]
        versions = {run.result().tensors["grown"].version for run in runs}
        assert len(versions) == 100
        assert first_column(session, name) == list(range(100))


def test_runs_that_update_the_same_names_in_any_order_all_finish(alone):
    names = ["shared/a", "shared/b", "shared/c"]
    for name in names:
        alone.upload(name, np.zeros(MIB, np.int32))
    runs = []
    for nth in range(60):
        chosen = [names[nth % 3], names[(nth + 1) % 3]]
        steps = [step("add", f"{name}+", a=name, b_int_value=1) for name in chosen]
        runs.append(start_run(alone, steps=steps, keep={f"{name}+": name for name in chosen}))
    for run in runs:
        run.result()
    assert [set(alone.download(name)) for name in names] == [{40}] * 3


def test_a_run_that_moves_a_name_takes_every_append_before_it(alone):
    alone.upload("shared/x", NO_ROWS)
    alone.upload("shared/empty", NO_ROWS)
    runs = []
    for nth in range(60):
        fields = dict(steps=[append("shared/x")], inputs=row(nth), keep={"grown": "shared/x"})
        runs.append(start_run(alone, **fields))
        if nth % 10 == 5:
            # Copying takes long enough for appends to come between the read and the commit.
            take = [step("copy", "taken", input="shared/x")]
            keep = {"taken": f"shared/part {nth}", "shared/empty": "shared/x"}
            runs.append(start_run(alone, steps=take, keep=keep))
    for run in runs:
        run.result()
    parts = ["shared/x", *(f"shared/part {nth}" for nth in range(5, 60, 10))]
    assert sorted(value for part in parts for value in first_column(alone, part)) == list(range(60))


def start_slow_update(session, products):
    """Adds 1 to shared/x, after a delay. Gives the future once the run has read the name."""
    ones = step("create", "m", dtype="f32", shape=[1024, 1024], fill=0)
    delay = [ones, *[step("matmul", "m", a="m", b="m")] * products, step("max", "zero", input="m")]
    steps = [*delay, step("add", "y", a="shared/x", b="zero"), step("add", "y", a="y", b_value=1)]
    run = start_run(session, steps=steps, keep={"y": "shared/x"})
    eventually(lambda: session_bytes(session) > MIB)
    return run


def test_an_upload_during_an_update_is_not_lost(alone):
    alone.upload("shared/x", np.float32(0))
    with alone.session() as session:
        run = start_slow_update(session, products=30)
        alone.upload("shared/x", np.float32(100))
        assert not run.done()
        run.result()
    assert alone.download("shared/x") == 101


def test_a_release_during_an_update_is_not_undone(alone):
    alone.upload("shared/x", np.float32(0))
    with alone.session() as session:
        run = start_slow_update(session, products=30)
        alone.call("Release", names=["shared/x"])
        with refused("NAME_NOT_FOUND", "NOT_FOUND"):
            run.result()
    assert not alone.call("List").tensors


def test_an_update_that_plain_writes_keep_overtaking_is_aborted(alone):
    alone.upload("shared/x", np.float32(0))
    with alone.session() as session:
        run = start_slow_update(session, products=8)
        while not run.done():
            alone.upload("shared/x", np.float32(100))
        with refused("VERSION_MISMATCH", "ABORTED", naming="plain writes"):
            run.result()
    assert alone.download("shared/x") == 100


def test_only_other_updates_of_the_name_wait_and_a_cancel_passes_the_turn_on(alone):
    alone.upload("shared/x", np.float32(1))
    alone.upload("shared/y", np.float32(1))

    def increment(name, **options):
        steps = [step("add", "next", a=name, b_value=1)]
        return start_run(alone, steps=steps, keep={"next": name}, **options)

    with alone.session() as session:
        steps = [*LONG_MATMUL, step("negative", "next", input="shared/x")]
        endless = start_run(session, steps=steps, keep={"next": "shared/x", "product": "product"})
        eventually(lambda: session_bytes(session) >= 64 * MIB)
        waiting = increment("shared/x")
        assert increment("shared/x", timeout=0.3).exception().code().name == "DEADLINE_EXCEEDED"
        assert alone.fetch([step("abs", "y", input="shared/x")]) == [1]
        assert alone.download("shared/x") == 1
        increment("shared/y").result()
        assert not waiting.done()
        endless.cancel()
        waiting.result()
    assert alone.download("shared/x") == 2
