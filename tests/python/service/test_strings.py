"""Strings on the wire: their forms, their limits and their memory. Conformance has the ops."""

import numpy as np
import pytest
from service.observing import KIB, MIB, detail, eventually, names, server_bytes, session_bytes
from tenside.v1 import service_pb2, tensor_pb2
from wire import Caller, dtype_name, refused, step, strings

TEXTS = ["", "één", "a\0", "🙂" * 99]
ZEROS = step("create", "zeros", dtype="i64", shape=[4096], int_fill=0)


def fetched(caller, name, **fields):
    return caller.run(fetch=[name], **fields).outputs[name]


@pytest.mark.parametrize("field", ["string_values", "bytes_values"])
@pytest.mark.parametrize(("texts", "shape"), [(TEXTS, [4]), (TEXTS[1:2], [])])
def test_strings_need_no_dtype_and_no_shape(session, field, texts, shape):
    as_bytes = [text.encode() for text in texts]
    given = {field: texts if field == "string_values" else as_bytes}
    handle = session.call("Create", name="created", **given).tensor
    assert (dtype_name(handle.dtype), handle.shape, handle.device) == ("string", shape, "cpu")
    inputs = {"sent": tensor_pb2.TensorData(**given)}
    for name in ["created", "sent"]:
        output = fetched(session, name, inputs=inputs)
        assert (output.shape, output.bytes_values, output.string_values) == (shape, as_bytes, [])
        output = fetched(session, name, inputs=inputs, as_values=True)
        assert (output.shape, output.bytes_values, output.string_values) == (shape, [], texts)


def test_an_input_with_no_field_is_an_empty_list_of_strings(caller):
    output = fetched(caller, "x", inputs={"x": tensor_pb2.TensorData()})
    assert (dtype_name(output.dtype), output.shape) == ("string", [0])


def test_bytes_that_are_not_text_cannot_be_fetched_as_values_and_nothing_is_bound(session):
    inputs = {"x": strings(["a", "b", b"\xff"])}
    with refused("INVALID_DATA", naming="item 2") as caught:
        session.run(inputs=inputs, fetch=["x"], keep={"x": "kept"}, as_values=True)
    assert detail(caught.value).metadata["item"] == "2"
    assert names(session) == {}


@pytest.mark.parametrize("as_values", [False, True])
def test_download_refuses_strings(session, as_values):
    session.call("Create", name="x", string_values=TEXTS)
    with refused("INVALID_DTYPE", naming="fetch"):
        list(session.call("Download", name="x", as_values=as_values))


def test_upload_refuses_strings(session):
    header = dict(name="x", dtype="DTYPE_STRING", shape=[1])
    requests = [service_pb2.UploadRequest(header=header), service_pb2.UploadRequest(chunk=bytes(8))]
    with refused("INVALID_DTYPE"):
        session.stub.Upload(iter(requests), metadata=session.metadata)
    assert names(session) == {}


@pytest.mark.parametrize("file", ["x.safetensors", "x.gguf", "x.npy"])
def test_save_refuses_strings_and_load_makes_none(start, tmp_path, file):
    with start("--threads=2", f"--volume=v={tmp_path},rw").session() as session:
        session.call("Create", name="x", string_values=TEXTS)
        with refused("INVALID_DTYPE"):
            session.call("Save", volume="v", path=file, tensors={"x": "x"})
        assert list(tmp_path.iterdir()) == []
        session.upload("x", np.ones(4, np.float32))
        session.call("Save", volume="v", path=file, tensors={"x": "x"})
        with refused("INVALID_DTYPE"):
            session.call("Load", volume="v", path=file, dtype="DTYPE_STRING")


def test_the_one_step_calls_view_strings_and_do_not_compute_on_them(session):
    session.call("Create", name="x", string_values=TEXTS)
    session.call("View", name="m", input="x", reshape={"shape": [2, 2]})
    session.call("Transpose", name="t", input="m")
    assert fetched(session, "t", as_values=True).string_values == [TEXTS[i] for i in (0, 2, 1, 3)]
    with refused("INVALID_DTYPE", naming="strings"):
        session.call("ToDtype", input="x", dtype="DTYPE_U64")
    with refused("INVALID_DTYPE", naming="strings"):
        session.call("View", input="x", as_strided={"shape": [5], "strides": [1]})


def test_strings_are_charged_by_their_bytes_and_a_copy_lets_the_rest_go(session):
    before = session_bytes(session)
    handle = session.call("Create", name="x", bytes_values=[bytes(MIB), b"ab", bytes(MIB)]).tensor
    assert handle.size_bytes == 3 * 8 and 2 * MIB < handle.storage_bytes < 2 * MIB + KIB
    assert 2 * MIB < session_bytes(session) - before < 3 * MIB

    middle = step("slice", "y", input="x", ranges=[dict(start=1, stop=2)])
    session.run([middle], keep={"y": "y"}, release=["x"])
    assert session_bytes(session) - before > 2 * MIB
    session.run([step("copy", "y", input="y")], keep={"y": "y"})
    assert session_bytes(session) - before < 4 * KIB
    assert fetched(session, "y").bytes_values == [b"ab"]
    session.call("Release", names=["y"])
    assert session_bytes(session) == before


def test_strings_past_the_memory_limit_are_refused(caller):
    with caller.session(memory_limit_bytes=MIB) as session:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.call("Create", name="x", bytes_values=[bytes(2 * MIB)])
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.run(inputs={"x": strings([bytes(2 * MIB)])}, keep={"x": "x"})
        assert (names(session), session_bytes(session)) == ({}, 0)


REPEATED = step("broadcast_to", "many", input="x", shape=[4096])
BLOW_UPS = {
    "take": [ZEROS, step("take", "y", input="x", indices="zeros")],
    "copy": [REPEATED, step("copy", "y", input="many")],
    "concat": [step("concat", "y", inputs=["x"] * 4096)],
}


@pytest.mark.parametrize("op", BLOW_UPS)
@pytest.mark.parametrize(
    ("length", "refusal"),
    [(64 * KIB, ("MEMORY_LIMIT", "RESOURCE_EXHAUSTED")), (2 * MIB, ("LIMIT_EXCEEDED",))],
)
def test_repeating_a_long_string_is_refused_before_the_memory_is_taken(alone, op, length, refusal):
    with alone.session(memory_limit_bytes=16 * MIB) as session:
        session.call("Create", name="x", shape=[1], bytes_values=[bytes(length)])
        before, peak = session_bytes(session), alone.server.memory("VmHWM")
        with refused(*refusal, naming=f"({op})"):
            session.run(BLOW_UPS[op], keep={"y": "y"})
        assert (session_bytes(session), list(names(session))) == (before, ["x"])
        assert alone.server.memory("VmHWM") - peak < 32 * MIB


def test_a_reply_whose_strings_are_too_long_commits_nothing(session):
    session.call("Create", name="x", shape=[1], bytes_values=[bytes(2 * KIB)])
    before = names(session), session_bytes(session)
    fields = dict(fetch=["many"], keep={"many": "many"}, release=["x"])
    with refused("FETCH_TOO_LARGE", naming="in slices"):
        session.run([REPEATED], **fields)
    assert (names(session), session_bytes(session)) == before

    reply = session.run([REPEATED], **fields, max_fetch_bytes=9 * MIB)
    assert reply.outputs["many"].bytes_values == [bytes(2 * KIB)] * 4096
    assert list(names(session)) == ["many"]


def test_a_huge_broadcast_is_refused_without_being_walked(session):
    huge = step("broadcast_to", "y", input="x", shape=[2**50])
    inputs = {"x": strings([""])}
    with refused("FETCH_TOO_LARGE"):
        session.fetch([huge], inputs)
    with refused("LIMIT_EXCEEDED"):
        session.run([huge, step("copy", "y", input="y")], inputs, keep={"y": "y"})


@pytest.mark.parametrize("op", ["equal", "isin"])
def test_the_run_time_limit_stops_comparisons_of_long_strings(start, op):
    caller = start("--threads=2", "--max-run-time=200ms")
    fields = dict(a="many", b="y") if op == "equal" else dict(input="many", members="y")
    steps = [step("broadcast_to", "many", input="x", shape=[1 << 22]), step(op, "z", **fields)]
    with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
        caller.fetch(steps, dict.fromkeys("xy", strings([bytes(MIB)])), max_fetch_bytes=8 * MIB)


def test_shared_strings_outlive_their_session_and_are_freed_with_their_name(alone):
    with alone.session() as session:
        session.run(inputs={"x": strings([bytes(2 * MIB), "b"])}, keep={"x": "shared/x"})
    pick = step("take", "y", input="shared/x", indices="i")
    [y] = Caller(alone.channel).fetch([pick], {"i": np.int64([1, 1])})
    assert y.tolist() == [b"b", b"b"] and server_bytes(alone) > 2 * MIB
    alone.call("Release", names=["shared/x"])
    eventually(lambda: server_bytes(alone) < MIB)


def test_one_stored_program_serves_strings_of_any_length(session):
    steps = [
        step("create", "known", string_values=["a", "b"]),
        step("concat", "all", inputs=["known", "x"]),
        step("isin", "found", input="x", members="known"),
    ]
    session.call(
        "RegisterProgram", name="p", parameters=["x"], steps=steps, results=["all", "found"]
    )
    for texts in [["b", ""], ["long" * 9999, "a"], ["", ""]]:
        outputs = session.run(program="p", inputs={"x": strings(texts)}, as_values=True).outputs
        assert outputs["all"].string_values == ["a", "b", *texts]
        assert outputs["found"].int_values == [text in ("a", "b") for text in texts]


def test_a_single_string_and_a_list_of_one_fit_each_others_types(session):
    types = {
        "one": dict(dtype="DTYPE_STRING"),
        "many": dict(dtype="DTYPE_STRING", shape=[dict(name="n")]),
    }
    steps = [step("equal", "same", a="one", b="many"), step("add", "count", a="n", b_int_value=0)]

    def run(one, many):
        inputs = {"one": strings(one), "many": strings(many)}
        return session.fetch(steps, inputs, ["same", "count"], parameter_types=types)

    for one in ["a", ["a"]]:
        for many in ["a", ["a"]]:
            same, count = run(one, many)
            assert (same.tolist(), count) == ([True], 1)
    with refused("INVALID_SHAPE", naming='"one"'):
        run(["a", "b"], ["a", "b"])


def test_a_dry_run_gives_shapes_and_steps_are_timed(session):
    steps = [step("stack", "y", inputs=["x", "x"]), step("equal", "z", a="y", b="x")]
    inputs = {"x": strings(TEXTS)}
    planned = session.run(steps, inputs, fetch=["y"], keep={"z": "z"}, dry_run=True)
    output = planned.outputs["y"]
    assert (dtype_name(output.dtype), output.shape, output.bytes_values) == ("string", [2, 4], [])
    assert planned.tensors["z"].shape == [2, 4] and names(session) == {}

    timed = session.run(steps, inputs, fetch=["z"], time_steps=True, as_values=True)
    assert timed.outputs["z"].int_values == [1] * 8
    assert [time.ToNanoseconds() > 0 for time in timed.step_times] == [True, True]
