"""Programs in which a shape depends on a tensor's elements."""

import numpy as np
import pytest
from service.observing import MIB, session_bytes
from wire import decode, refused, step

X = np.float32([0, 3, 0, 5])
PICK = [step("nonzero", "places", input="x"), step("take", "y", input="x", indices="places")]


def prefix(stop):
    return step("slice", "y", input="x", ranges=[{"dynamic_stop": stop}])


@pytest.mark.parametrize("stop", [np.int64(3), np.uint8([3]), np.float32(3), np.uint64(3)])
def test_a_tensor_with_one_element_is_a_bound(session, stop):
    assert session.fetch([prefix("n")], {"x": X, "n": stop})[0].tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    ("stop", "reason", "naming"),
    [
        (np.int64([1, 2]), "INVALID_SHAPE", "a size is one number"),
        (np.float32(1.5), "INVALID_ATTRIBUTE", "round it with to_size"),
        (np.float32("nan"), "INVALID_ATTRIBUTE", "must be finite"),
        (np.uint64(2**64 - 1), "INVALID_ATTRIBUTE", "fit in i64"),
    ],
)
def test_any_other_tensor_is_refused_at_its_step(session, stop, reason, naming):
    with refused(reason, naming=naming) as caught:
        session.fetch([prefix("n")], {"x": X, "n": stop})
    assert caught.value.details().startswith("step 0 (slice)")


def test_a_large_u64_is_read_exactly(session):
    [size] = session.fetch([step("to_size", "y", input="n")], {"n": np.uint64(2**53 + 1)})
    assert size.item() == 2**53 + 1


def test_a_failure_in_a_later_stage_changes_nothing(session):
    session.upload("old", X)
    held = session_bytes(session)
    steps = [step("exp", "early", input="x"), *PICK, step("add", "z", a="y", b="three")]
    inputs = {"x": X, "three": np.ones((3, 1), np.float32)}
    with refused("INVALID_SHAPE", naming="step 3 (add)"):
        session.run(steps, inputs, keep={"early": "early", "z": "z"}, release=["old"])
    assert [tensor.name for tensor in session.call("List").tensors] == ["old"]
    assert session_bytes(session) == held


def test_each_stage_reserves_its_memory_before_it_runs(alone):
    steps = [step("create", "y", dtype="u8", dynamic_shape=[{"name": "n"}], fill=1)]
    with alone.session(memory_limit_bytes=4 * MIB) as session:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.run(steps, {"n": np.int64(5 * MIB)}, keep={"y": "y"})
        assert session_bytes(session) == 0
        kept = session.run(steps, {"n": np.int64(3 * MIB)}, keep={"y": "y"}).tensors["y"]
        assert kept.shape == [3 * MIB]


def test_a_k_that_comes_with_the_call_keeps_a_search_fused(alone):
    steps = [
        step("matmul", "all", a="q", b="table"),
        step("top_k", ["y", "i"], input="all", dynamic_k="k"),
    ]
    inputs = {"q": np.ones((256, 2), np.float32), "table": np.ones((2, 50_000), np.float32)}
    with alone.session(memory_limit_bytes=16 * MIB) as session:
        assert session.fetch(steps, inputs | {"k": np.int64(3)})[0].shape == (256, 3)


def test_a_reply_that_turns_out_too_large_is_refused_before_the_commit(session):
    steps = [step("nonzero", "y", input="x")]
    with refused("FETCH_TOO_LARGE"):
        session.run(steps, {"x": np.ones(MIB, bool)}, fetch=["y"], keep={"y": "y"})
    assert not session.call("List").tensors


def test_the_server_pays_for_an_earlier_stages_result_under_shared(alone):
    steps = [step("create", "early", dtype="u8", shape=[2 * MIB], fill=1), *PICK]
    with alone.session(memory_limit_bytes=MIB) as session:
        session.run(steps, {"x": X}, keep={"early": "shared/early"}, fetch=["y"])
        assert session_bytes(session) == 0
    assert (alone.download("shared/early") == 1).all()


def test_a_dry_run_says_what_it_cannot_know(session):
    steps = [*PICK, step("exp", "z", input="x")]
    reply = session.run(steps, {"x": X}, fetch=["y", "z"], keep={"places": "p"}, dry_run=True)
    assert (reply.unknown_values, reply.is_partial) == (["places", "y"], True)
    assert (list(reply.outputs), list(reply.tensors)) == (["z"], [])
    assert reply.outputs["z"].shape == [4]
    assert not session.run(steps[2:], {"x": X}, fetch=["z"], dry_run=True).is_partial


def test_a_stored_program_follows_each_runs_elements(session):
    session.call("RegisterProgram", name="p", parameters=["x"], steps=PICK, results=["y"])
    draw = np.random.default_rng(0)
    for _ in range(30):
        x = draw.integers(0, 2, 6) * draw.normal(size=6)
        y = decode(session.run(inputs={"x": x}, program="p").outputs["y"])
        np.testing.assert_array_equal(y, x[x != 0, None], strict=True)


def test_many_small_stages_share_one_limit_on_time(start):
    steps = [step("add", "n", a="n", b_int_value=0), prefix("n")] * 20_000
    with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
        start("--max-run-time=5ms").fetch(steps, {"x": X, "n": np.int64(2)})
