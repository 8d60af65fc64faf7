"""A call resolves its names in one snapshot and commits at once, or not at all."""

import concurrent.futures

import grpc
import numpy as np
import pytest
from service.in_flight import OpenUpload, start_long_matmul
from service.observing import MIB, detail, eventually, names, session_bytes
from wire import reason_of, refused, step

X = np.arange(6, dtype=np.float32).reshape(2, 3)

# Only running finds this one out.
FAILS_LATE = [
    step("create", "big", dtype="f32", shape=[MIB], fill=1),
    step("create", "index", dtype="i64", int_fill=MIB),
    step("take", "y", input="big", indices="index"),
]
FAILS_EARLY = [*FAILS_LATE[:2], step("add", "y", a="big", b="index")]
FAILURES = [(FAILS_LATE, "INDEX_OUT_OF_RANGE"), (FAILS_EARLY, "INVALID_DTYPE")]


def test_step_outputs_are_temporaries_that_may_shadow_names(session):
    version = session.upload("x", X).version
    steps = [step("add", "x", a="x", b_value=1), step("multiply", "x", a="x", b_value=2)]
    np.testing.assert_array_equal(session.fetch(steps)[0], (X + 1) * 2)
    np.testing.assert_array_equal(session.download("x"), X)
    assert names(session, "x") == {"x": version}


def test_an_input_shadows_a_name(session):
    session.upload("x", X)
    np.testing.assert_array_equal(session.fetch([], {"x": -X}, ["x"])[0], -X)


def test_keep_grows_a_name_from_itself(session):
    session.upload("kv", X)
    for _ in range(2):
        session.run([step("concat", "kv", inputs=["kv", "new"])], {"new": -X}, keep={"kv": "kv"})
    np.testing.assert_array_equal(session.download("kv"), np.concatenate([X, -X, -X]))


def test_keep_alone_renames_and_swaps(session):
    session.upload("old", X)
    session.upload("b", -X)
    session.run(keep={"old": "a"}, release=["old"])
    assert names(session, "old") == {}
    session.run(keep={"a": "b", "b": "a"})
    np.testing.assert_array_equal(session.download("a"), -X)
    np.testing.assert_array_equal(session.download("b"), X)


def test_keep_answers_with_handles_and_generates_empty_names(session):
    kept = session.run(inputs={"x": X, "y": -X}, keep={"x": "", "y": "named"}).tensors
    assert kept["y"] == session.call("GetTensor", name="named").tensor
    np.testing.assert_array_equal(session.download(kept["x"].name), X)


def test_binding_one_name_twice_is_refused(session):
    with refused("INVALID_NAME"):
        session.run(inputs={"x": X, "y": X}, keep={"x": "same", "y": "same"})


def test_a_call_reads_what_it_releases_and_releases_before_it_binds(session):
    session.upload("a", X)
    session.upload("b", X)
    session.run([step("add", "y", a="a", b="b")], keep={"y": "a"}, release=["a", "b", "unknown"])
    assert names(session, "b") == {}
    np.testing.assert_array_equal(session.download("a"), 2 * X)


@pytest.mark.parametrize(("steps", "reason"), FAILURES)
def test_a_failed_call_changes_no_name_and_holds_no_memory(session, steps, reason):
    session.upload("a", X)
    session.upload("b", X)
    before, used = names(session), session_bytes(session)
    with refused(reason):
        session.run(steps, keep={"big": "a", "y": "new"}, release=["b"])
    assert names(session) == before
    eventually(lambda: session_bytes(session) == used)


def test_a_failed_call_leaves_a_tensor_that_it_would_have_replaced_whole(session):
    session.upload("x", X)
    with refused("INDEX_OUT_OF_RANGE"):
        session.run([step("negative", "x", input="x"), *FAILS_LATE], keep={"x": "x", "y": "y"})
    np.testing.assert_array_equal(session.download("x"), X)


@pytest.mark.parametrize(("steps", "reason"), FAILURES)
def test_discard_drops_names_even_if_the_call_fails(session, steps, reason):
    session.upload("garbage", X)
    with refused(reason):
        session.run(steps, fetch=["y"], discard=["garbage", "unknown"])
    assert names(session, "garbage") == {}


def test_discard_comes_before_the_call_starts(caller):
    with caller.session(memory_limit_bytes=6 * MIB) as session:
        session.run(FAILS_LATE[:1], keep={"big": "garbage"})
        session.run(FAILS_LATE[:1], keep={"big": "big"}, discard=["garbage"])
        with refused("NAME_NOT_FOUND", "NOT_FOUND"):
            session.run([step("sum", "y", input="big")], fetch=["y"], discard=["big"])


def test_a_program_is_checked_whole_before_anything_runs(session):
    with refused("INVALID_DTYPE", naming="step 3 (add)"):
        session.run([*FAILS_LATE, step("add", "z", a="y", b="index")], fetch=["z"])


def test_readers_never_see_half_a_swap(alone):
    def swap(value):
        steps = [step("create", name, dtype="i64", int_fill=value) for name in "ab"]
        writer.run(steps, keep={"a": "a", "b": "shared/b"})

    with alone.session() as writer, concurrent.futures.ThreadPoolExecutor(1) as pool:
        swap(0)
        swaps = [pool.submit(swap, value) for value in range(1, 300)]
        seen = set()
        while not swaps[-1].done():
            seen.add(tuple(int(x) for x in writer.fetch([], names=["a", "shared/b"])))
        for done in swaps:
            done.result()
    assert len(seen) > 1
    assert all(a == b for a, b in seen)


WRITES = {
    "Create": {"dtype": "DTYPE_F32", "fill": 1},
    "View": {"input": "x", "reshape": {"shape": [-1]}},
    "Transpose": {"input": "x"},
    "MatMul": {"a": "x", "b": "x", "transpose_b": True},
    "ToDtype": {"input": "x", "dtype": "DTYPE_F16"},
    "RegisterProgram": {"parameters": ["p"], "results": ["p"]},
}


@pytest.mark.parametrize("method", [*WRITES, "Run", "Upload", "Release"])
def test_if_version_makes_a_write_conditional(session, method):
    def write(**if_version):
        if method == "Upload":
            session.upload("y", X, if_version=if_version)
        elif method == "Run":
            session.run(keep={"x": "y"}, if_version=if_version)
        elif method == "Release":
            session.call("Release", names=["y"], if_version=if_version)
        else:
            session.call(method, name="y", if_version=if_version, **WRITES[method])

    x, stale, y = (session.upload(name, X).version for name in "xyy")
    for condition, current in [({"y": stale}, y), ({"y": 0}, y), ({"y": y, "unbound": x}, 0)]:
        with refused("VERSION_MISMATCH", "ABORTED") as caught:
            write(**condition)
        assert detail(caught.value).metadata["version"] == str(current)
    assert names(session, "y") == {"y": y}
    write(x=x, y=y, unbound=0)
    assert names(session, "y") != {"y": y}


def test_if_version_must_still_hold_when_an_upload_commits(session):
    empty = session_bytes(session)
    upload = OpenUpload(session, "x", MIB, if_version={"x": 0})
    eventually(lambda: session_bytes(session) >= empty + MIB)
    session.upload("x", X)
    with refused("VERSION_MISMATCH", "ABORTED"):
        upload.send(chunk=bytes(MIB)).finish()
    np.testing.assert_array_equal(session.download("x"), X)


def test_without_if_version_the_last_commit_wins(session):
    upload = OpenUpload(session, "x", MIB)
    eventually(lambda: session_bytes(session) >= MIB)
    session.upload("x", X)
    last = upload.send(chunk=bytes(MIB)).finish()
    assert session.call("GetTensor", name="x").tensor == last


def test_racing_conditional_increments_lose_no_update(session):
    def increment(_):
        # Large enough that calls overlap between their snapshot and their commit.
        steps = [step("add", "n", a="n", b_int_value=1)]
        while True:
            version = session.call("GetTensor", name="n").tensor.version
            try:
                return session.run(steps, keep={"n": "n"}, if_version={"n": version})
            except grpc.RpcError as error:
                if reason_of(error) != "VERSION_MISMATCH":
                    raise

    session.upload("n", np.zeros(MIB, np.int32))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(40)))
    assert set(np.unique(session.download("n"))) == {40}


def test_a_running_call_has_bound_and_released_nothing_yet(alone):
    with alone.session() as session:
        version = session.upload("x", X).version
        running = start_long_matmul(session, release=["x"])
        assert names(session) == {"x": version}
        assert not running.done()
