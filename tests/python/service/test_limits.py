"""Input up to each limit is taken; input past it is refused quickly and in bounded memory."""

import os

import numpy as np
import pytest
from google.rpc import error_details_pb2
from service.in_flight import LONG_MATMUL, OpenRunStream, OpenUpload
from service.observing import GIB, KIB, MARGIN, MIB, PATIENCE, cpu_seconds, detail, names
from tenside.v1 import service_pb2
from wire import refused, step

X = np.float32(1)


def filled(size, name="x"):
    return step("create", name, dtype="u8", shape=[size], fill=1)


def test_the_server_reports_the_default_limits(caller):
    limits = caller.call("GetServerInfo").limits
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < limits.session_memory_limit_bytes == limits.memory_limit_bytes <= 0.801 * machine
    assert (limits.max_rank, limits.max_steps, limits.max_name_bytes) == (16, 65_536, 512)
    assert (limits.max_message_bytes, limits.chunk_bytes) == (64 * MIB, MIB)
    assert limits.default_fetch_bytes == 4 * MIB
    assert (limits.max_names, limits.max_sessions) == (1_000_000, 10_000)
    assert (limits.default_ttl.seconds, limits.max_ttl.seconds) == (300, 24 * 3600)
    assert limits.max_run_time.seconds == 300


def test_rank(session):
    session.upload("x", np.ones([1] * 16, np.uint8))
    for call in (
        lambda: session.upload("y", np.ones([1] * 17, np.uint8)),
        lambda: session.run(inputs={"y": np.ones([1] * 17, np.uint8)}, fetch=["y"]),
        lambda: session.fetch([step("expand_dims", "y", input="x", axes=[0])]),
    ):
        with refused("LIMIT_EXCEEDED", naming="16"):
            call()


def test_a_request_may_be_nearly_64_mib(caller):
    x = np.ones(64 * MIB - KIB, np.uint8)
    assert caller.fetch([step("size_of", "n", input="x")], {"x": x}) == [x.size]


def test_message_size(start):
    with start("--max-message-size=8MiB").session() as session:
        too_large = {"dtype": "DTYPE_U8", "shape": [8 * MIB], "data": bytes(8 * MIB)}
        for call in (
            lambda: session.call("Create", **too_large),
            lambda: OpenUpload(session, "x", 8 * MIB).send(chunk=bytes(8 * MIB)).finish(),
            lambda: OpenRunStream(session).send(inputs={"x": too_large}).receive(),
        ):
            with refused("LIMIT_EXCEEDED"):
                call()
        assert names(session) == {}


def test_chunk_size(start):
    with start("--chunk-size=64KiB").session() as session:
        session.run([filled(200 * KIB)], keep={"x": "x"})
        _, *messages = session.call("Download", name="x")
    assert [len(message.chunk) for message in messages] == [64 * KIB] * 3 + [8 * KIB]


def test_fetch_size_is_the_sum_of_the_outputs_and_the_error_points_to_download(caller):
    assert caller.fetch([filled(4 * MIB - KIB)])[0].size == 4 * MIB - KIB
    with refused("FETCH_TOO_LARGE", naming="Download"):
        caller.fetch([filled(4 * MIB + 1)])
    with refused("FETCH_TOO_LARGE"):
        caller.run([filled(3 * MIB, "a"), filled(3 * MIB, "b")], fetch=["a", "b"])


def test_fetch_size_counts_values_as_they_are_sent(caller):
    floats = step("create", "x", dtype="f16", shape=[MIB], fill=1)
    with refused("FETCH_TOO_LARGE"):
        caller.run([floats], fetch=["x"], as_values=True)


def test_a_request_may_allow_a_larger_fetch_up_to_the_message_limit(caller):
    assert caller.fetch([filled(8 * MIB)], max_fetch_bytes=9 * MIB)[0].size == 8 * MIB
    with refused("FETCH_TOO_LARGE"):
        caller.fetch([filled(64 * MIB + 1)], max_fetch_bytes=64 * MIB)
    with refused("LIMIT_EXCEEDED"):
        caller.fetch([filled(1)], max_fetch_bytes=64 * MIB + 1)


def test_fetch_size_is_checked_before_running(alone):
    with refused("FETCH_TOO_LARGE"):
        alone.fetch(LONG_MATMUL)
    assert cpu_seconds(alone.server) < 1


def test_steps(session):
    steps = [step("add", "x", a="x", b_value=1)] * 65_536
    assert session.fetch(steps, {"x": X}) == [65_537]
    with refused("LIMIT_EXCEEDED"):
        session.fetch([*steps, steps[0]], {"x": X})
    with refused("LIMIT_EXCEEDED"):
        session.call("RegisterProgram", parameters=["x"], steps=[*steps, steps[0]], results=["x"])


def delimited(message, field, payload):
    """The wire form of one length-delimited field."""
    chunk = service_pb2.UploadRequest(chunk=payload).SerializeToString()
    return bytes([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2]) + chunk[1:]


def empty_elements(message, field):
    return delimited(message, field, b"") * (30 * MIB)


def empty_steps(message):
    return empty_elements(message, "steps")


@pytest.mark.parametrize(
    ("method", "request_bytes"),
    [
        ("Run", lambda: empty_steps(service_pb2.RunRequest)),
        ("RegisterProgram", lambda: empty_steps(service_pb2.RegisterProgramRequest)),
        (
            "RunStream",
            lambda: delimited(
                service_pb2.RunStreamRequest, "run", empty_steps(service_pb2.RunRequest)
            ),
        ),
        ("Create", lambda: delimited(service_pb2.CreateRequest, "shape", b"\1" * (60 * MIB))),
        ("Create", lambda: delimited(service_pb2.CreateRequest, "int_values", bytes(60 * MIB))),
        ("Release", lambda: empty_elements(service_pb2.ReleaseRequest, "names")),
        ("Load", lambda: empty_elements(service_pb2.LoadRequest, "include")),
        ("Run", lambda: empty_elements(service_pb2.RunRequest, "inputs")),
        (
            "Upload",
            lambda: delimited(
                service_pb2.UploadRequest,
                "header",
                delimited(service_pb2.UploadHeader, "shape", b"\1" * (60 * MIB)),
            ),
        ),
    ],
    ids=[
        "steps",
        "stored steps",
        "streamed steps",
        "axes",
        "integers",
        "names",
        "patterns",
        "map entries",
        "uploaded axes",
    ],
)
def test_input_that_would_expand_when_decoded_is_refused_in_bounded_memory(
    alone, method, request_bytes
):
    before = alone.server.memory("VmHWM")
    call = alone.channel.stream_stream(f"/tenside.v1.TensorService/{method}")
    with alone.session() as session, refused("LIMIT_EXCEEDED"):
        list(call(iter([request_bytes()]), metadata=session.metadata))
    assert alone.server.memory("VmHWM") - before < 4 * 64 * MIB


def test_name_size_is_in_bytes(session):
    assert session.upload("é" * 256, X).name == "é" * 256
    too_long = "é" * 256 + "x"
    for call in (
        lambda: session.upload(too_long, X),
        lambda: session.call("Create", name=too_long, dtype="DTYPE_F32", fill=1),
        lambda: session.run(inputs={"x": X}, keep={"x": too_long}),
        lambda: session.call("RegisterProgram", name=too_long, parameters=["x"], results=["x"]),
    ):
        with refused("LIMIT_EXCEEDED", naming="512"):
            call()


@pytest.mark.parametrize("prefix", ["", "shared/"])
def test_names(start, prefix):
    a, b, c = (prefix + name for name in "abc")
    with start("--max-names=2").session() as session:
        session.upload(a, X)
        with refused("TOO_MANY_NAMES", "RESOURCE_EXHAUSTED"):
            session.run(inputs={"b": X, "c": X}, keep={"b": b, "c": c})
        assert list(names(session)) == [a]
        session.upload(b, X)
        session.upload(b, X)
        with refused("TOO_MANY_NAMES", "RESOURCE_EXHAUSTED"):
            session.upload(c, X)
        session.run(keep={a: c}, release=[a])
        assert list(names(session)) == [b, c]


def test_sessions_and_the_error_says_when_to_retry(start):
    caller = start("--max-sessions=2")
    with caller.session():
        with caller.session(), refused("TOO_MANY_SESSIONS", "RESOURCE_EXHAUSTED") as caught:
            caller.call("CreateSession")
        assert detail(caught.value, error_details_pb2.RetryInfo).retry_delay.ToNanoseconds() > 0
        assert caller.call("CreateSession").session.id


@pytest.mark.parametrize("seconds", [24 * 3600 + 1, 2**63 - 1])
def test_lease(caller, seconds):
    with caller.session(ttl={"seconds": 24 * 3600}), refused("LIMIT_EXCEEDED"):
        caller.call("CreateSession", ttl={"seconds": seconds})


def after_long_work(*steps, **fields):
    """A call that would outlast its deadline, if anything ran before the refusal."""
    fields["keep"] = {"product": "product"} | fields.get("keep", {})
    request = service_pb2.RunRequest(steps=[*LONG_MATMUL, *steps], **fields)
    return lambda session: session.stub.Run(request, metadata=session.metadata, timeout=PATIENCE)


def far_past_each_limit():
    """The call, its reason, and the limit as its message must give it."""
    vast = step("broadcast_to", "x", input="row", shape=[1 << 30, 1 << 18])
    copies = [step("copy", f"x{at}", input="row") for at in range(101)]
    return {
        "rank": (
            after_long_work(step("create", "x", dtype="u8", shape=[1] * 100_000, fill=1)),
            "LIMIT_EXCEEDED",
            16,
        ),
        "fetch": (after_long_work(vast, fetch=["x"]), "FETCH_TOO_LARGE", 4 * MIB),
        "fetch allowed": (after_long_work(max_fetch_bytes=2**64 - 1), "LIMIT_EXCEEDED", 64 * MIB),
        "steps": (after_long_work(*[copies[0]] * 2000), "LIMIT_EXCEEDED", 1000),
        "name": (after_long_work(keep={"row": "x" * MIB}), "LIMIT_EXCEEDED", 512),
        "names": (
            after_long_work(*copies, keep={f"x{at}": "" for at in range(101)}),
            "TOO_MANY_NAMES",
            100,
        ),
        "session memory": (after_long_work(filled(2 * GIB), keep={"x": "x"}), "MEMORY_LIMIT", GIB),
        "server memory": (
            after_long_work(filled(1 << 50), keep={"x": "shared/x"}),
            "MEMORY_LIMIT",
            GIB,
        ),
    }


@pytest.mark.parametrize("limit", far_past_each_limit())
def test_a_refusal_gives_the_limit_and_comes_before_any_work_or_allocation(start, limit):
    call, reason, figure = far_past_each_limit()[limit]
    caller = start("--max-steps=1000", "--max-names=100", "--memory-limit=1GiB")
    before = caller.server.memory("VmHWM")
    code = (
        "RESOURCE_EXHAUSTED" if reason in ("TOO_MANY_NAMES", "MEMORY_LIMIT") else "INVALID_ARGUMENT"
    )
    with caller.session() as session:
        with refused(reason, code, naming=str(figure)) as caught:
            call(session)
        assert names(session) == {}
    assert len(caught.value.details().encode()) < 2 * KIB
    assert caller.server.memory("VmHWM") - before < 32 * MIB


@pytest.mark.parametrize("method", ["Create", "Run", "RunStream", "Upload", "GetServerInfo"])
def test_a_message_far_past_the_limit_is_refused_by_its_length_alone(alone, method):
    before = alone.server.memory("VmHWM")
    call = alone.channel.stream_stream(f"/tenside.v1.TensorService/{method}")
    with alone.session() as session, refused("LIMIT_EXCEEDED", naming=str(64 * MIB)):
        list(call(iter([bytes(256 * MIB)]), metadata=session.metadata))
    assert alone.server.memory("VmHWM") - before < 32 * MIB


def test_an_upload_id_is_limited_as_a_name_is(session):
    with refused("LIMIT_EXCEEDED", naming="512"):
        session.upload("x", X, upload_id="u" * 513)


def test_a_loaded_name_is_limited_with_its_prefix(start, tmp_path):
    np.save(tmp_path / "ab.npy", X)
    with start(f"--volume=v={tmp_path}").session() as session:
        session.call("Load", volume="v", path="ab.npy", prefix="x" * 510)
        with refused("LIMIT_EXCEEDED", naming="512"):
            session.call("Load", volume="v", path="ab.npy", prefix="x" * 511)


def test_names_alone_cannot_take_more_than_the_memory_limit(start):
    caller = start("--memory-limit=32MiB")
    arguments = {f"x{at}": "x" for at in range(5000)}
    with caller.session() as session, refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        session.upload("x", X)
        for batch in range(200):
            keep = {value: f"{batch} {value}".ljust(512) for value in arguments}
            session.run(arguments=arguments, keep=keep)
    assert caller.server.memory("VmHWM") <= 32 * MIB + MARGIN


@pytest.mark.ci
def test_the_default_number_of_sessions_is_taken_in_bounded_memory_and_no_more(alone):
    before = alone.server.memory("VmHWM")
    for _ in range(10_000):
        alone.call("CreateSession")
    with refused("TOO_MANY_SESSIONS", "RESOURCE_EXHAUSTED", naming="10000"):
        alone.call("CreateSession")
    assert alone.server.memory("VmHWM") - before < 64 * MIB


@pytest.mark.ci
def test_the_default_number_of_names_is_taken_and_no_more(alone):
    arguments = {f"x{at}": "x" for at in range(9009)}
    with alone.session() as session:
        session.upload("x", X)
        for _ in range(111):
            session.run(arguments=arguments, keep=dict.fromkeys(arguments, ""))
        held = session.call("GetSession").session
        with refused("TOO_MANY_NAMES", "RESOURCE_EXHAUSTED", naming="1000000"):
            session.upload("y", X)
    assert held.name_count == 1_000_000
    assert alone.server.memory("VmHWM") < held.memory_used_bytes + MARGIN


def test_the_refusals_for_lease_and_run_time_say_what_was_passed(start):
    caller = start("--max-ttl=1000s", "--max-run-time=250ms")
    with refused("LIMIT_EXCEEDED", naming="1000"):
        caller.call("CreateSession", ttl={"seconds": 2000})
    with (
        caller.session() as session,
        refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED", naming="out of time"),
    ):
        after_long_work()(session)
