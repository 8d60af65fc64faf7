"""A tokenizer is a stored program, and its work is charged and can be stopped."""

import grpc
import numpy as np
import pytest
from service.observing import (
    KIB,
    MIB,
    detail,
    eventually,
    is_idle,
    names,
    server_bytes,
    session_bytes,
)
from tenside.v1 import service_pb2
from tiny_files import CLS, PAD, SEP, WORDS, encoded, ids_of, tokenizer_json, write_tokenizer
from wire import decode, encode, refused, step, strings

TEXTS = ["the ferry leaves", "a"]
DETAILS = "grpc-status-details-bin"
RESULTS = ["input_ids", "attention_mask", "token_type_ids"]


@pytest.fixture
def served(start, tmp_path):
    return start("--threads=2", f"--volume=v={tmp_path}")


@pytest.fixture
def session(served):
    with served.session() as opened:
        yield opened


@pytest.fixture
def store(session, tmp_path):
    """Imports a tokenizer, given the options of `tokenizer_json`, and gives its handle."""

    def store(name="tok", **options):
        path = write_tokenizer(tmp_path, **options).name
        return session.call("Import", volume="v", path=path, name=name).program

    return store


def tokenize(outputs="ids", tokenizer="tok", **fields):
    return step("tokenize", outputs, tokenizer=tokenizer, texts="texts", **fields)


def register(session, name, *steps):
    fields = dict(parameters=["texts"], steps=steps, results=steps[-1].outputs)
    session.call("RegisterProgram", name=name, **fields)


def test_a_tokenizer_is_itself_a_program_that_takes_texts(session, store):
    handle = store()
    assert handle.model.tokenizer_bytes > 0 and handle.model.weight_bytes == 0
    assert (handle.parameters, handle.results) == (["texts"], RESULTS)
    outputs = session.run(program="tok", inputs={"texts": strings(TEXTS)}).outputs
    np.testing.assert_array_equal([decode(outputs[name]) for name in RESULTS], encoded(TEXTS))


def test_the_file_says_which_side_is_padded(session, store):
    store(pad_side="Left")
    ids, mask = session.fetch([tokenize(["ids", "mask"])], {"texts": strings(TEXTS)})
    assert ids[1].tolist() == [PAD, PAD, CLS, *ids_of("a"), SEP]
    assert mask.tolist() == [[1] * 5, [0, 0, 1, 1, 1]]


@pytest.mark.parametrize("side", ["texts", "pairs"])
def test_invalid_utf8_names_the_first_bad_item(session, store, side):
    store()
    items = [b"a"] * 5000
    # A second thread comes to the later ones first.
    items[1234] = b"a \xc3"
    items[1235:] = [b"\xff"] * (5000 - 1235)
    inputs = {"texts": strings("a"), "pairs": strings("a"), side: strings(items)}
    with refused("INVALID_DATA", naming="item 1234") as caught:
        session.fetch([tokenize(pairs="pairs")], inputs)
    assert detail(caught.value).metadata["item"] == "1234" and "UTF-8" in caught.value.details()
    assert ("second text" in caught.value.details()) == (side == "pairs")


def test_an_unknown_id_names_its_line(session, store):
    store()
    detokenize = step("detokenize", "texts", tokenizer="tok", ids="ids")
    with refused("INDEX_OUT_OF_RANGE", naming="999") as caught:
        session.fetch([detokenize], {"ids": np.int64([[4, 5], [4, 999]])})
    assert detail(caught.value).metadata["item"] == "1"


def test_a_max_length_with_no_room_for_the_special_tokens_is_refused(session, store):
    store()
    with refused("INVALID_ATTRIBUTE", naming="special"):
        session.fetch([tokenize(max_length=1)], {"texts": strings(TEXTS)})


def test_a_stored_program_follows_its_tokenizers_name(session, store):
    def run():
        reply = session.run(program="p", inputs={"texts": strings(["the ferry"])})
        return decode(reply.outputs["ids"]).tolist()

    store()
    register(session, "p", tokenize(omit_special_tokens=True))
    assert run() == [[4, 5]]
    store(words=["ferry", "the"])
    assert run() == [[5, 4]]
    session.call("Release", names=["tok"])
    with refused("NAME_NOT_FOUND", "NOT_FOUND", naming='"tok"'):
        run()
    session.call("Create", name="tok", string_values=["a"])
    with refused("WRONG_KIND"):
        run()
    register(session, "tok", step("copy", "y", input="texts"))
    with refused("WRONG_KIND", naming="tokenizer"):
        run()
    store()
    assert run() == [[4, 5]]


def test_a_shared_program_may_name_only_a_shared_tokenizer(served, session, store):
    store()
    store("shared/tok")
    with refused("INVALID_PROGRAM", naming='"tok"'):
        register(session, "shared/p", tokenize())
    register(session, "shared/p", tokenize(tokenizer="shared/tok"))
    reply = served.run(program="shared/p", inputs={"texts": strings(TEXTS)})
    np.testing.assert_array_equal(decode(reply.outputs["ids"]), encoded(TEXTS)[0])


def test_a_tokenizer_is_charged_and_freed_even_if_a_stored_program_has_used_it(session, store):
    handle = store(words=[*WORDS, *map(str, range(50_000))])
    assert session_bytes(session) >= handle.model.tokenizer_bytes > MIB / 2
    register(session, "p", tokenize())
    session.run(program="p", inputs={"texts": strings(TEXTS)})
    session.call("Release", names=["tok"])
    eventually(lambda: session_bytes(session) < 128 * KIB)
    session.call("Release", names=["p"])
    eventually(lambda: session_bytes(session) == 0)


def test_a_tokenizer_or_a_batch_past_the_memory_limit_is_refused(served, store, tmp_path):
    store("shared/tok", words=[*WORDS, *map(str, range(50_000))])
    with served.session(memory_limit_bytes=256 * KIB) as small:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            small.call("Import", volume="v", path="tokenizer.json", name="tok")
        # The first is too large as tokens, and the second only once it is padded.
        # The third fills the memory bit by bit.
        for texts in [["a " * 50_000], ["a " * 1000, *[""] * 100], ["a " * 40] * 1000]:
            with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED") as caught:
                small.fetch([tokenize(tokenizer="shared/tok")], {"texts": strings(texts)})
            # No other call holds memory, so waiting would not help.
            assert b"RetryInfo" not in dict(caught.value.trailing_metadata())[DETAILS]
        assert session_bytes(small) == 0


@pytest.mark.parametrize("content", ["", "[]", '{"model_type": "bert"}', tokenizer_json()[:-9]])
def test_a_damaged_file_is_refused_and_the_old_tokenizer_stays(session, store, tmp_path, content):
    store()
    before = names(session), session_bytes(session)
    (tmp_path / "other.json").write_text(content)
    with refused("INVALID_FILE", naming="other.json"):
        session.call("Import", volume="v", path="other.json", name="tok")
    assert (names(session), session_bytes(session)) == before


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_a_huge_batch_stops_when_nobody_waits_for_it(served, session, store, how):
    store()
    # 100 GB of text that has no tokens, so only time can run out.
    repeat = step("broadcast_to", "texts", input="texts", shape=[1 << 20])
    inputs = {"texts": encode(strings(" " * 100_000))}
    request = service_pb2.RunRequest(steps=[repeat, tokenize()], inputs=inputs, keep={"ids": "ids"})
    timeout = 0.5 if how == "deadline" else None
    running = session.stub.Run.future(request, metadata=session.metadata, timeout=timeout)
    if how == "deadline":
        assert running.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
    else:
        eventually(lambda: session_bytes(session) > MIB)
        assert running.cancel()
    eventually(lambda: server_bytes(served) < MIB and is_idle(served.server))
    assert list(names(session)) == ["tok"]


def test_a_dry_run_knows_the_shape_only_if_it_is_padded_to_max_length(session, store):
    store()
    fields = dict(inputs={"texts": strings(TEXTS)}, fetch=["ids"])
    assert session.run([tokenize()], **fields, dry_run=True).unknown_values == ["ids"]
    padded = tokenize(max_length=8, pad_to_max_length=True)
    planned = session.run([padded], **fields, dry_run=True)
    assert (planned.is_partial, planned.outputs["ids"].shape) == (False, [2, 8])
    [time] = session.run([tokenize()], **fields, time_steps=True).step_times
    assert time.ToNanoseconds() > 0
