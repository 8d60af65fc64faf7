"""LoadStream, called by hand: its order of messages, and callers that stall, break or misbehave."""

import queue
import random

import grpc
import numpy as np
import pytest
from client.checks import eventually
from safetensors.numpy import save
from tenside.v1 import service_pb2 as pb
from wire import reason_of, refused

MIB = 1 << 20
SMALL = save({"w": np.arange(6, dtype=np.float32)})
LARGE = save({"w": np.ones(10 * MIB, np.float32)})


class OpenLoad:
    """A stream that offers one file, and answers only when told to."""

    def __init__(self, caller, file, load_id="", checksum=False, timeout=None, **load):
        self.file = file
        self.sent_bytes = 0
        self._requests = queue.SimpleQueue()
        self.call = caller.stub.LoadStream(
            iter(self._requests.get, None), metadata=caller.metadata, timeout=timeout
        )
        self.call.add_done_callback(lambda _: self._requests.put(None))
        self.send(header={"load": {"path": "m", **load}, "load_id": load_id, "checksum": checksum})

    def send(self, **fields):
        self._requests.put(pb.LoadStreamRequest(**fields))

    def end(self):
        self._requests.put(None)

    def next_question(self):
        return next(message for message in self.call if not message.HasField("progress"))

    def answer_to(self, question):
        if question.HasField("look_up"):
            return {"path_info": {"kind": "KIND_FILE", "size_bytes": len(self.file)}}
        if question.HasField("confirm"):
            return {"confirmed": True}
        parts = [
            self.file[each.offset : each.offset + each.length] for each in question.read.ranges
        ]
        self.sent_bytes += sum(map(len, parts))
        return {"chunk": b"".join(parts)}

    def answer_until(self, part, sent_bytes=0):
        """Gives the first message with this part once so many bytes have gone, unanswered."""
        while not (
            (message := self.next_question()).HasField(part) and self.sent_bytes >= sent_bytes
        ):
            self.send(**self.answer_to(message))
        return message


def memory_used(caller):
    return caller.call("GetServerInfo", skip_devices=True).memory_used_bytes


def names(caller):
    return [tensor.name for tensor in caller.call("List").tensors]


def test_nothing_is_bound_until_the_caller_confirms(session):
    load = OpenLoad(session, SMALL)
    load.answer_until("confirm")
    assert names(session) == []
    load.send(confirmed=True)
    load.end()
    loaded = load.next_question().loaded
    assert loaded.tensors["w"] == session.call("GetTensor", name="w").tensor
    assert session.download("w").tolist() == [0, 1, 2, 3, 4, 5]


def test_if_version_is_checked_again_at_the_commit(session):
    load = OpenLoad(session, SMALL, if_version={"w": 0})
    load.answer_until("confirm")
    session.upload("w", np.zeros(1))
    load.send(confirmed=True)
    with refused("VERSION_MISMATCH", "ABORTED"):
        load.next_question()


@pytest.mark.parametrize(
    ("question", "answer", "reason", "code"),
    [
        ("look_up", {"chunk": b"x"}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
        ("look_up", {"path_info": {}}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
        ("look_up", {"header": {}}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
        ("read", {"confirmed": True}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
        ("read", {"chunk": b"x"}, "INVALID_FILE", "INVALID_ARGUMENT"),
        ("read", {"chunk": SMALL + b"x"}, "INVALID_DATA", "INVALID_ARGUMENT"),
        ("read", {"chunk": SMALL, "sha256": "0" * 64}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
        ("read", {"failure": "a bad disk"}, "FILE_ACCESS_FAILED", "FAILED_PRECONDITION"),
        ("read", {"cancel": True}, "CANCELLED", "CANCELLED"),
        ("confirm", {"confirmed": False}, "CANCELLED", "CANCELLED"),
        ("confirm", {}, "INVALID_REQUEST", "INVALID_ARGUMENT"),
    ],
)
def test_a_wrong_answer_or_a_refusal_ends_the_load(session, question, answer, reason, code):
    load = OpenLoad(session, SMALL, load_id="id")
    load.answer_until(question)
    load.send(**answer)
    with refused(reason, code):
        load.answer_until("loaded")
    assert names(session) == [] and session.call("GetSession").session.memory_used_bytes == 0


def test_a_stream_starts_with_a_header_that_names_no_volume(session):
    with refused("INVALID_REQUEST", naming="header"):
        next(session.stub.LoadStream(iter([pb.LoadStreamRequest(chunk=b"x")])))
    with refused("INVALID_REQUEST", naming="volume"):
        OpenLoad(session, SMALL, volume="models").next_question()


def test_a_stream_that_ends_unconfirmed_binds_nothing(session):
    load = OpenLoad(session, SMALL)
    load.answer_until("confirm")
    load.end()
    with refused("UPLOAD_INCOMPLETE"):
        load.next_question()
    assert names(session) == [] and session.call("GetSession").session.memory_used_bytes == 0


def test_random_answers_meet_no_bug_and_leave_nothing(alone):
    rng = random.Random(0)
    sizes = [0, 8, len(SMALL) - 1, len(SMALL) + 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1]
    listed = [b"", b"..", b"/", b"\xff", b"a.safetensors", b"a.gguf", b"x" * 5000 + b".gguf"]

    def spoil(answer):
        if "chunk" in answer:
            return {"chunk": bytes(b if rng.random() < 0.98 else 255 for b in answer["chunk"])}
        info = {"kind": rng.randrange(7), "size_bytes": rng.choice(sizes)}
        return {"path_info": info | {"names": rng.sample(listed, 2)}}

    reasons = set()
    for _ in range(150):
        with alone.session() as session:
            load = OpenLoad(session, SMALL)
            try:
                while not (question := load.next_question()).HasField("loaded"):
                    answer = load.answer_to(question)
                    load.send(**(spoil(answer) if rng.random() < 0.4 else answer))
            except grpc.RpcError as error:
                reasons.add(reason_of(error))
    assert len(reasons) > 3 and not reasons & {"INTERNAL", None}
    eventually(lambda: memory_used(alone) == 0)


def test_a_caller_that_stalls_is_dropped(start):
    caller = start("--stall-timeout=1s")
    load = OpenLoad(caller, LARGE, load_id="id", prefix="shared/")
    load.answer_until("read", 4 * MIB)
    with refused("STALLED", "DEADLINE_EXCEEDED"):
        list(load.call)
    assert memory_used(caller) == 0


def test_waiting_for_the_caller_renews_no_lease(caller):
    with caller.session(ttl={"seconds": 1}) as session:
        load = OpenLoad(session, LARGE)
        load.answer_until("read", 4 * MIB)
        with refused("SESSION_EXPIRED", "NOT_FOUND"):
            list(load.call)


def test_more_stalled_callers_than_tokio_has_blocking_threads_hold_up_nobody(start, tmp_path):
    (tmp_path / "m").write_bytes(SMALL)
    caller = start("--max-streams=1000", "--memory-limit=1GiB", f"--volume=models={tmp_path}")
    stalled = [OpenLoad(caller, SMALL, prefix="shared/") for _ in range(520)]
    for load in stalled:
        load.next_question()
    request = pb.LoadRequest(volume="models", path="m", prefix="shared/")
    assert list(caller.stub.Load(request, timeout=20).tensors) == ["w"]
    assert OpenLoad(caller, SMALL, prefix="shared/").answer_until("loaded").loaded.tensor_count == 1
    for load in stalled:
        load.call.cancel()
    caller.call("Release", prefix="shared/")
    eventually(lambda: memory_used(caller) == 0)


@pytest.mark.parametrize("has_broken", [True, False])
def test_a_new_stream_takes_over_where_the_old_one_was(session, has_broken):
    old = OpenLoad(session, LARGE, load_id="id")
    old.answer_until("read", 30 * MIB)
    if has_broken:
        old.call.cancel()
    new = OpenLoad(session, LARGE, load_id="id")
    new.answer_until("loaded")
    assert new.sent_bytes < 16 * MIB and session.download("w").all()
    if not has_broken:
        with refused("UPLOAD_SUPERSEDED", "ABORTED"):
            list(old.call)


def test_a_load_that_is_resumed_outlives_its_first_streams_deadline(session):
    old = OpenLoad(session, SMALL, load_id="id", dtype="DTYPE_F16", timeout=2)
    old.answer_until("read")
    assert old.call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    new = OpenLoad(session, SMALL, load_id="id", dtype="DTYPE_F16")
    new.answer_until("loaded")
    assert session.download("w").tolist() == [0, 1, 2, 3, 4, 5]


def test_another_session_or_another_header_starts_afresh(caller, session):
    old = OpenLoad(session, LARGE, load_id="id")
    old.answer_until("read", 4 * MIB)
    with caller.session() as other:
        assert OpenLoad(other, LARGE, load_id="id").next_question().HasField("look_up")
    assert OpenLoad(session, LARGE, load_id="id", prefix="p/").next_question().HasField("look_up")


def break_off(caller):
    load = OpenLoad(caller, LARGE, load_id="broken", prefix="shared/")
    load.answer_until("read", 4 * MIB)
    load.end()
    with refused("UPLOAD_INCOMPLETE"):
        list(load.call)
    assert memory_used(caller) > 40 * MIB


def test_a_broken_load_is_kept_only_for_the_stall_timeout(start):
    caller = start("--stall-timeout=2s")
    break_off(caller)
    eventually(lambda: memory_used(caller) == 0)


@pytest.mark.parametrize(
    "live_work",
    [
        lambda caller: OpenLoad(caller, LARGE, "retry", prefix="shared/").answer_until("loaded"),
        lambda caller: caller.upload("shared/w", np.ones(10 * MIB, np.float32)),
    ],
    ids=["its own retry", "an upload"],
)
def test_a_broken_load_gives_way_to_live_work(start, live_work):
    caller = start("--memory-limit=64MiB")
    break_off(caller)
    live_work(caller)
    assert names(caller) == ["shared/w"]


def test_a_model_that_cannot_fit_is_refused_before_it_is_sent(caller):
    with caller.session(memory_limit_bytes=8 * MIB) as session:
        load = OpenLoad(session, LARGE)
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            load.answer_until("loaded")
        assert load.sent_bytes < MIB


def test_it_needs_the_token_and_the_role_that_load_does(start, tmp_path):
    (tmp_path / "tokens").write_text("someone read the-token-of-a-reader\n")
    caller = start(f"--token-file={tmp_path}/tokens")
    with refused("BAD_TOKEN", "UNAUTHENTICATED"):
        OpenLoad(caller, SMALL, prefix="shared/").next_question()
    caller.metadata = [("authorization", "Bearer the-token-of-a-reader")]
    with refused("ROLE_MISSING", "PERMISSION_DENIED"):
        OpenLoad(caller, SMALL, prefix="shared/").answer_until("confirm")
