"""Memory is reserved before it is used, and comes back when nothing refers to it."""

import numpy as np
import pytest
from service.in_flight import OpenUpload
from service.observing import GIB, KIB, MIB, detail, eventually, names, server_bytes, session_bytes
from tenside.v1 import service_pb2
from wire import refused, step


def fill(caller, name, size):
    caller.call("Create", name=name, dtype="DTYPE_U8", shape=[size], fill=1)


def hold_a_bit_of_everything(session):
    session.upload("w", np.ones((512, 512), np.float32))
    session.call("Transpose", name="view", input="w")
    for _ in range(3):
        session.call("MatMul", a="view", b="w", transpose_b=True)
    steps = [step("abs", "y", input="x")]
    session.call("RegisterProgram", name="p", parameters=["x"], steps=steps, results=["y"])
    session.run(program="p", arguments={"x": "w"})
    session.download("view")


def test_releasing_everything_returns_all_memory(alone):
    assert server_bytes(alone) == 0
    with alone.session() as session:
        empty = session_bytes(session), server_bytes(alone)
        hold_a_bit_of_everything(session)
        assert min(session_bytes(session), server_bytes(alone)) >= 4 * MIB
        session.call("Release", prefix="")
        eventually(lambda: (session_bytes(session), server_bytes(alone)) == empty)


def test_closing_returns_all_memory(alone):
    with alone.session() as session:
        hold_a_bit_of_everything(session)
    eventually(lambda: server_bytes(alone) == 0)


def test_a_view_costs_its_bookkeeping_and_keeps_its_storage_alive(session):
    empty = session_bytes(session)
    fill(session, "x", MIB)
    with_tensor = session_bytes(session)
    session.call("View", name="view", input="x", slice={"ranges": [{"stop": 1}]})
    assert 0 < session_bytes(session) - with_tensor < 2 * KIB
    session.call("Release", names=["x"])
    assert session_bytes(session) >= MIB
    session.call("Release", names=["view"])
    eventually(lambda: session_bytes(session) == empty)


def test_rebinding_frees_the_old_tensor(session):
    for _ in range(10):
        fill(session, "x", MIB)
    eventually(lambda: session_bytes(session) < 1.1 * MIB)


def test_a_stored_program_counts_with_its_constants(session):
    steps = [step("create", "y", dtype="u8", shape=[MIB], data=bytes(MIB))]
    session.call("RegisterProgram", name="p", steps=steps, results=["y"])
    assert session_bytes(session) >= MIB


def test_the_session_limit_refuses_with_its_figures_and_loses_nothing(caller):
    with caller.session(memory_limit_bytes=8 * MIB) as session:
        fill(session, "x", 5 * MIB)
        before = names(session)
        for call in (
            lambda: fill(session, "y", 4 * MIB),
            lambda: OpenUpload(session, "y", 4 * MIB).outcome(),
        ):
            with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED") as caught:
                call()
            figures = {key: int(value) for key, value in detail(caught.value).metadata.items()}
            assert figures["allowed_bytes"] == 8 * MIB
            assert figures["wanted_bytes"] == pytest.approx(4 * MIB, rel=0.05)
            assert figures["used_bytes"] == pytest.approx(5 * MIB, rel=0.05)
        assert names(session) == before
        session.call("Release", names=["x"])
        fill(session, "y", 4 * MIB)


def test_the_server_limit_holds_across_sessions_and_shared(start):
    caller = start("--memory-limit=16MiB")
    fill(caller, "shared/x", 6 * MIB)
    with caller.session() as second:
        with caller.session() as first:
            fill(first, "x", 6 * MIB)
            with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED") as caught:
                fill(second, "x", 6 * MIB)
            assert detail(caught.value).metadata["allowed_bytes"] == str(16 * MIB)
        fill(second, "x", 6 * MIB)


def test_a_call_without_a_session_has_the_default_session_limit(start):
    def total(size):
        steps = [step("create", "x", dtype="u8", shape=[size], fill=1), step("sum", "y", input="x")]
        return caller.fetch(steps)[0]

    caller = start("--session-memory-limit=4MiB")
    assert total(3 * MIB) == 3 * MIB
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        total(5 * MIB)


def test_a_refusal_comes_before_any_allocation(start):
    caller = start("--memory-limit=1GiB")
    before = caller.server.memory("VmHWM")
    steps = [step("create", name, dtype="u8", shape=[600 * MIB], fill=1) for name in "ab"]
    with caller.session() as session:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.run(steps, keep={"a": "a", "b": "b"})
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            OpenUpload(session, "x", 1024 * GIB).outcome()
    assert caller.server.memory("VmHWM") - before < 32 * MIB


def test_a_reused_buffer_shows_nothing_of_its_last_owner(alone):
    with alone.session() as first:
        first.call("Create", name="secret", dtype="DTYPE_F32", shape=[1024, 1024], fill=7)
    with alone.session() as second:
        empty = {"a": np.zeros((1024, 0), np.float32), "b": np.zeros((0, 1024), np.float32)}
        second.run([step("matmul", "y", a="a", b="b")], empty, keep={"y": "y"})
        assert not second.download("y").any()


def test_the_pages_of_small_tensors_go_back_to_the_system(alone):
    before = alone.server.memory("RssAnon")
    with alone.session() as session:
        for nth in range(2000):
            fill(session, f"small {nth}", 100 * KIB)
            if nth % 50 == 0:
                fill(session, f"kept {nth}", 100 * KIB)
        assert alone.server.memory("RssAnon") > before + 190 * MIB
        session.call("Release", prefix="small")
        eventually(lambda: alone.server.memory("RssAnon") < before + 48 * MIB)


def test_a_download_that_nobody_reads_does_not_outlast_its_session(alone):
    with alone.session() as session:
        fill(session, "x", 256 * MIB)
        request = service_pb2.DownloadRequest(name="x")
        stalled = session.stub.Download(request, metadata=session.metadata)
        assert next(stalled).HasField("header") and next(stalled).chunk
    eventually(lambda: server_bytes(alone) == 0)
    stalled.cancel()
