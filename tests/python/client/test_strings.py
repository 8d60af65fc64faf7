"""Python's strings go to the server and come back unchanged, at any size."""

import json
import tracemalloc

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, eventually, refused
from serving import serve

ITEMS = ["", "één", "trailing\0\0", b"\xff\0", "%1"]
MANY = [f"text {index}" * (index % 7) for index in range(6000)]


def objects(items):
    return np.array(items, object)


@pytest.fixture(scope="module")
def narrow_client():
    with serve("--max-message-size=16KiB") as server, ts.connect(server.address) as connected:
        yield connected


@pytest.fixture
def narrow(narrow_client):
    """A session on a server whose messages hold only a few hundred strings."""
    with narrow_client.session() as session:
        yield session


FORMS = {
    "str": ("één\0", "één\0"),
    "bytes": (b"\xff\0", b"\xff\0"),
    "bytes that are UTF-8": ("één".encode(), "één"),
    "list": (ITEMS, ITEMS),
    "list of one": (["a"], ["a"]),
    "nested": ([("a", "b"), np.array(["c", "d"])], [["a", "b"], ["c", "d"]]),
    "buffers among strings": ([b"a", bytearray(b"b"), memoryview(b"c")], ["a", "b", "c"]),
    "objects": (objects([ITEMS, ITEMS]).T, [[item, item] for item in ITEMS]),
    "U": (np.array([["a", "één"]], ">U3"), [["a", "één"]]),
    "S": (np.array([b"a", b"\xff"]), ["a", b"\xff"]),
    "NumPy's scalars": ([np.str_("a"), np.bytes_(b"b"), np.array("c")], ["a", "b", "c"]),
    "empty": (np.empty((2, 0), "U1"), [[], []]),
}
if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
    FORMS["StringDType"] = (np.array(["a\0", "één"], np.dtypes.StringDType()), ["a\0", "één"])


@pytest.mark.parametrize("form", FORMS)
def test_strings_are_taken_wherever_an_array_is(s, form):
    given, want = FORMS[form]
    echo = s.program(lambda x: x)
    s["named"] = given
    got = [
        s.upload(given),
        s["named"],
        s.bind({"bound": given})["bound"],
        ts.asarray(given),
        ts.copy(given),
        echo(given),
        echo(x=given),
        s.program(lambda: ts.copy(given))(),
        s.program(lambda: echo(given))(),
    ]
    assert_same(got, [objects(want)] * len(got))


def test_the_dtype_is_named_by_numpys_types_too(s):
    dtype = s.upload("a").dtype
    assert dtype is ts.string and all(dtype == x for x in ("string", str, bytes, object))
    assert dtype != dict and dtype != "u8"  # noqa: E721
    assert s.upload([], dtype="string").shape == (0,)
    assert s.upload(bytearray(b"ab"), dtype=str).item() == "ab"
    with refused(ts.InvalidArgument, "INVALID_DTYPE", "is string, not u8"):
        s.upload(["1"], dtype="u8")


def test_elements_are_read_like_those_of_any_tensor(s):
    for x in (s.upload(ITEMS), s.upload(ITEMS, "named")):
        assert (len(x), x[1].item(), [each.item() for each in x]) == (5, "één", ITEMS)
        assert x[::-2].numpy().tolist() == ITEMS[::-2] and "één" in x and "een" not in x
        as_bytes = [item if isinstance(item, bytes) else item.encode() for item in ITEMS]
        assert x.numpy(as_bytes=True).tolist() == as_bytes
        assert x.tobytes() == b"".join(as_bytes)
        out = np.empty(5, object)
        assert x.numpy(out=out) is out and out.tolist() == ITEMS
        with refused(ts.InvalidArgument, "INVALID_SHAPE"):
            x.item()
        with refused(ts.Unimplemented, "UNSUPPORTED", "checksum"):
            x.numpy(checksum=True)
        with pytest.raises(BufferError, match="no type for strings"):
            np.from_dlpack(x)
    with refused(ts.Unimplemented, "UNSUPPORTED", "checksum"):
        s.upload(ITEMS, checksum=True)


def test_repr_shows_the_ends_and_cuts_a_long_string(s):
    assert repr(s.upload(["a", b"\xff"])) == "Tensor(['a', b'\\xff'], dtype='string', device='cpu')"
    assert repr(s.upload("x" * 9999)).startswith(f"Tensor('{'x' * 60}'...,")
    numerals = s.upload(list(map(str, range(2000))))
    assert repr(numerals).startswith("Tensor(['0', '1', '2', ..., '1997', '1998', '1999'],")


@pytest.mark.parametrize(
    ("items", "reason", "index"),
    [
        (["a", "b\ud800"], "INVALID_DATA", 1),
        ([["a", "b"], [None, "d"]], "INVALID_DTYPE", 2),
        ([float("nan"), "a"], "INVALID_DTYPE", 0),
        (["a", ["b"]], "INVALID_DTYPE", 1),
    ],
)
def test_an_item_that_is_no_string_is_named(s, items, reason, index):
    with refused(ts.InvalidArgument, reason, f"^item {index} "):
        s.upload(items)
    with refused(ts.InvalidArgument, reason, f"'texts': item {index} ") as caught:
        s.program(lambda texts: texts)(items)
    assert caught.value.metadata == {"item": str(index)}


def test_ragged_lists_are_refused(s):
    with refused(ts.InvalidArgument, "INVALID_SHAPE"):
        s.upload([["a"], ["b", "c"]])


def test_one_long_string_does_not_widen_the_others(s):
    items = ["a"] * 1000 + ["b" * 100_000]
    tracemalloc.start()
    try:
        assert s.upload(items).numpy().tolist() == items
        with refused(ts.InvalidArgument, "INVALID_DTYPE"):
            s.upload([1, *items])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_declared_parameter_takes_an_empty_list_and_a_single_string(s):
    def count(texts: "string[n]"):  # noqa: F821
        return texts.shape[0], ts.concat([texts, ["end"]])

    program = s.program(count)
    assert program.types == {"texts": "string[n]"}
    for given, want in [([], []), ("a", ["a"]), (("a", "b"), ["a", "b"])]:
        for called in (program, s.program(lambda given=given: program(given))):
            length, joined = called(given) if called is program else called()
            assert (length, joined.tolist()) == (len(want), [*want, "end"])
    with refused(ts.InvalidArgument, "INVALID_DTYPE", "'texts': item 0 is int"):
        program([1])


def test_an_exported_program_has_its_texts_as_text(s):
    exported = json.loads(s.program(lambda x: ts.isin(x, ["%1", "één"])).to_json())
    assert exported["steps"][0]["create"]["string_values"] == ["%1", "één"]


def test_only_equality_takes_a_string_as_an_operators_operand(s):
    x = s.upload(["a"])
    with pytest.raises(TypeError):
        x + "b"
    with refused(ts.InvalidArgument, "INVALID_DTYPE", r"\(add\).*strings"):
        x + x


def test_a_list_too_large_for_a_message_goes_up_and_down_in_pieces(narrow):
    table = objects(MANY).reshape(2, 3, 1000)
    sent, received = [], []
    x = narrow.upload(table, "x", progress=lambda *counts: sent.append(counts))
    assert_same(x.numpy(progress=lambda *counts: received.append(counts)), table)
    for counts in (sent, received):
        assert len(counts) > 10 and counts == sorted(counts) and counts[-1] == (6000, 6000)
    assert_same(ts.permute_dims(x, (2, 0, 1))[::-1], table.transpose(2, 0, 1)[::-1])
    assert_same(narrow.program(lambda x: ts.concat([x, x]))(MANY), objects(MANY * 2))
    eventually(lambda: [handle.name for handle in narrow.list()] == ["x"])


def test_more_pieces_than_one_step_can_name_are_joined(narrow):
    items = [bytes([index % 128]).decode() * 15_000 for index in range(150)]
    assert narrow.upload(items).numpy().tolist() == items
    with refused(ts.InvalidArgument, "LIMIT_EXCEEDED", "item 1 has 20000 bytes"):
        narrow.upload(["a", "b" * 20_000])


def test_pieces_are_bound_all_at_once_or_not_at_all(narrow):
    x = narrow.upload(["old"], "x")

    def watch(done, total):
        assert x.numpy().tolist() == ["old"]
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        narrow.upload(MANY, "x", progress=watch)
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        narrow.upload(MANY, "x", if_version={"x": 0})
    assert x.numpy().tolist() == ["old"]
    eventually(lambda: [handle.name for handle in narrow.list()] == ["x"])


def test_slices_come_from_one_version_while_the_name_is_rebound(narrow):
    x = narrow.upload(MANY, "x")
    assert x.numpy(progress=lambda *_: narrow.upload(["new"], "x")).tolist() == MANY
    assert x.numpy().tolist() == ["new"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: ts.asarray(f"query: {x}"),
        lambda x: ts.concat([x, ["plain", "query: " + str(x)]]),
        lambda x: x == f"Query: {x!r}".lower(),
        lambda x: ts.asarray(f"{x.shape[0]} texts"),
    ],
)
def test_a_traced_value_in_a_formatted_string_is_refused(s, use):
    with refused(ts.TraceError, "INVALID_PROGRAM", "build the string before the call"):
        s.program(use)


def test_a_traced_value_can_be_printed(s, capsys):
    def is_tea(x):
        print(f"got {x}")
        return x == "tea"

    assert s.program(is_tea)(["tea", "milk"]).tolist() == [True, False]
    assert capsys.readouterr().out == "got <tenside.Tensor, traced>\n"
