"""Making tables, and writing, reading and counting their rows."""

import numpy as np
import pytest
from rows import Rows, column, vectors
from wire import NUMPY_DTYPES, decode, encode, raw, refused, step, strings


def three_rows(**changes):
    rows = dict(key=[7, -1, 3], vector=vectors(3, 4), team=np.int32([1, 2, 1]))
    return rows | dict(text=strings(["één", "", "three"])) | changes


def test_the_last_row_with_a_key_wins_and_columns_have_only_live_rows_oldest_first(docs):
    first = docs.upsert(**three_rows())
    second = docs.upsert(**three_rows(key=[3, 7, 3], text=strings(["a", "b", "c"])))
    assert (first.row_count, second.row_count) == (3, 3)
    assert second.version > first.version
    keys, texts = docs.columns("key", "text")
    assert (keys.tolist(), texts.tolist()) == ([-1, 7, 3], [b"", b"b", b"c"])
    assert docs.delete([7, 7, 99]).row_count == 2
    got = docs.get([[3], [-1]])
    assert np.array_equal(got["vector"], vectors(3, 4)[[[2], [1]]])
    assert got["text"].tolist() == [[b"c"], [b""]]
    with refused("KEY_NOT_FOUND", "NOT_FOUND", naming="key 7"):
        docs.get([3, 7])
    assert docs.get([7, 3, 8], skip_missing=True)["key"].tolist() == [3]


def test_an_empty_table_and_empty_lists_give_empty_tensors(docs):
    docs.upsert(key=[], vector=[], team=[], text=[])
    docs.delete([])
    shapes = [each.shape for each in docs.columns("key", "vector", "text")]
    assert shapes == [(0,), (0, 4), (0,)]
    assert docs.get([])["vector"].shape == (0, 4)
    assert docs.search(vectors(2, 4))[0].shape == (2, 0)


WRONG = [
    (dict(colour=[1, 2, 3]), "INVALID_ATTRIBUTE", '"colour"'),
    (dict(team=None), "INVALID_ATTRIBUTE", '"team"'),
    (dict(team=np.int32([1, 2])), "INVALID_SHAPE", '"team"'),
    (dict(team=[1.0, 2.0, 3.0]), "INVALID_DTYPE", '"team"'),
    (dict(team=[1, 2, 1 << 31]), "INVALID_DATA", '"team": 2147483648'),
    (dict(key=np.uint64([1, 2, 1 << 63])), "INVALID_DATA", '"key"'),
    (dict(key=strings(["a", "b", "c"])), "INVALID_DTYPE", '"key"'),
    (dict(text=[1, 2, 3]), "INVALID_DTYPE", '"text"'),
    (dict(vector=vectors(3, 5)), "INVALID_SHAPE", '"vector"'),
    (dict(vector=vectors(4, 3)), "INVALID_SHAPE", '"vector"'),
    (dict(vector=np.float32([[0], [np.nan], [0]]) + vectors(3, 4)), "INVALID_DATA", "key -1"),
    (dict(vector=np.float64([[0], [0], [1e300]]) + vectors(3, 4)), "INVALID_DATA", "key 3"),
]


@pytest.mark.parametrize(("changes", "reason", "naming"), WRONG)
def test_wrong_values_are_refused_by_column_and_change_nothing(docs, changes, reason, naming):
    before = docs.upsert(**three_rows())
    columns = {name: values for name, values in three_rows(**changes).items() if values is not None}
    with refused(reason, naming=naming):
        docs.upsert(**columns)
    after = docs.handle()
    assert (after.version, after.storage_bytes) == (before.version, before.storage_bytes)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f64", "f8e4m3fn", "q8_0", "q4_k"])
def test_floats_are_stored_as_to_dtype_makes_them_and_searched_as_stored(session, dtype):
    table = Rows.create(session, "", column("flag", "bool"), column("vector", dtype, 256))
    given = vectors(70, 256)
    table.upsert(key=np.arange(70), flag=np.ones(70, bool), vector=given)
    narrow = step("to_dtype", "narrow", input="x", dtype=dtype)
    wide = step("to_dtype", "wide", input="narrow", dtype="f32")
    stored, values = session.fetch([narrow, wide], {"x": given}, ["narrow", "wide"])
    assert table.columns("vector")[0].tobytes() == stored.tobytes()
    scores = given[:2].astype(float) @ values.T
    keys, found = table.search(given[:2], k=3)
    assert np.array_equal(keys, np.argsort(-scores)[:, :3])
    assert np.allclose(found, -np.sort(-scores)[:, :3], rtol=1e-5)
    if dtype not in NUMPY_DTYPES:
        table.upsert(
            key=np.arange(70), flag=np.ones(70, bool), vector=raw(dtype, [70, 256], stored)
        )
        assert table.columns("vector")[0].tobytes() == stored.tobytes()


@pytest.mark.parametrize(("dtype", "value"), [("f16", 1e5), ("q8_0", 1e30), ("q8_0", np.nan)])
def test_a_vector_that_narrowing_would_spoil_is_refused(session, dtype, value):
    table = Rows.create(session, "", column("vector", dtype, 32), key="string")
    given = vectors(2, 32)
    given[1, 5] = value
    with refused("INVALID_DATA", naming='key "b\\n"'):
        table.upsert(key=strings(["a", "b\n"]), vector=given)


def test_string_keys_are_equal_only_byte_for_byte(session):
    table = Rows.create(session, "", column("n", "u8", 2, 1), key="string")
    keys = strings(["", "a", b"a\0", b"\xff", "k" * 4096])
    table.upsert(key=keys, n=np.arange(10).reshape(5, 2, 1))
    assert table.get(keys[::-1])["n"][:, 0, 0].tolist() == [8, 6, 4, 2, 0]
    assert table.delete("a").row_count == 4
    with refused("LIMIT_EXCEEDED", naming="4096"):
        table.upsert(key="k" * 4097, n=np.zeros((2, 1), int))


def test_values_need_no_dtype_and_no_shape(docs):
    def call(method, **fields):
        return docs.caller.call(method, table=docs.name, **fields)

    columns = dict(key=dict(int_values=[1, 2]), team=dict(values=[5, 6]))
    columns |= dict(vector=dict(values=[1, 0, 0, 0, 0, 1, 0, 0]))
    call("UpsertRows", columns=columns | dict(text=dict(string_values=["one", "two"])))
    query = dict(column="vector", queries=dict(values=[1, 2, 0, 0]), as_values=True)
    hits = call("SearchRows", columns=["text"], **query)
    assert (hits.keys.shape, hits.keys.int_values, hits.scores.values) == ([1, 2], [2, 1], [2, 1])
    assert hits.columns["text"].string_values == ["two", "one"]
    assert decode(call("GetRows", keys=dict(int_values=[2])).columns["team"]).tolist() == [6]


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ([], 3),
        ([dict(column="team", equal=dict(int_values=[1]))], 2),
        ([dict(column="team", not_equal=encode(1))], 1),
        ([dict(column="team", equal=encode((1 << 32) + 1))], 0),
        ([dict(column="key", less=dict(values=[3]))], 1),
        ([dict(column="key", less_equal=dict(values=[3]))], 2),
        ([dict(column="key", greater=encode(-1)), dict(column="key", greater_equal=encode(7))], 1),
        ([dict(column="text", equal=dict(string_values=[""]))], 1),
        ([dict(column="text", any_of=dict(string_values=["three", "één", "x"]))], 2),
        ([dict(column="team", any_of=encode([2, (1 << 32) + 1]))], 1),
        ([dict(column="team", any_of={})], 0),
    ],
)
def test_a_filter_counts_and_finds_the_same_rows(docs, where, count):
    docs.upsert(**three_rows())
    assert docs.caller.call("CountRows", table=docs.name, where=where).count == count
    assert docs.search(vectors(1, 4), where=where)[0].shape == (1, count)


def test_making_a_table_again_loses_no_row_unless_it_is_told_to(docs):
    docs.upsert(**three_rows())
    columns = docs.handle().columns
    with refused("NAME_EXISTS", "ALREADY_EXISTS", naming="exist_ok"):
        Rows.create(docs.caller, docs.name, *columns)
    with refused("NAME_EXISTS", "ALREADY_EXISTS", naming="other keys or columns"):
        Rows.create(docs.caller, docs.name, *columns[:2], exist_ok=True)
    assert Rows.create(docs.caller, docs.name, *columns, exist_ok=True).handle().row_count == 3
    assert Rows.create(docs.caller, docs.name, *columns, replace=True).handle().row_count == 0


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ([column("key", "i64")], "INVALID_NAME"),
        ([column("", "i64")], "INVALID_NAME"),
        ([column("a", "i64"), column("a", "f32")], "INVALID_NAME"),
        ([dict(name="a")], "INVALID_DTYPE"),
        ([column("a", "f32", 0)], "INVALID_SHAPE"),
        ([column("a", "q8_0", 33)], "INVALID_SHAPE"),
        ([column("a", "string", 2)], "INVALID_SHAPE"),
        ([column("a", "i8", 8, bits=True)], "INVALID_ATTRIBUTE"),
        ([column("a", "f32", 1 << 30)], "LIMIT_EXCEEDED"),
        ([column(str(nth), "u8") for nth in range(257)], "LIMIT_EXCEEDED"),
    ],
)
def test_columns_that_make_no_sense_are_refused(session, columns, reason):
    with refused(reason):
        Rows.create(session, "t", *columns)


def test_a_copy_pays_only_for_its_keys_and_shares_no_later_write(docs):
    count = 5000
    texts = strings(["x"] * count)
    docs.upsert(key=np.arange(count), vector=vectors(count, 4), team=[0] * count, text=texts)

    def used():
        return docs.caller.call("GetSession").session.memory_used_bytes

    before = used()
    copy = Rows(docs.caller, docs.caller.call("CreateTable", copy_of=docs.name).table.name)
    assert 32 * count < used() - before < 34 * count
    docs.delete([1, 2])
    copy.upsert(**three_rows())
    assert (docs.handle().row_count, copy.handle().row_count) == (count - 2, count + 1)


def test_a_table_is_listed_and_is_neither_a_tensor_nor_a_program(docs):
    assert docs.caller.call("List", prefix=docs.name).tables == [docs.handle()]
    with refused("WRONG_KIND", naming="is a table"):
        docs.caller.call("GetTensor", name=docs.name)
    with refused("WRONG_KIND", naming="is a table"):
        docs.caller.run(program=docs.name)
    docs.caller.upload("x", [1])
    with refused("WRONG_KIND", naming="not a table"):
        Rows(docs.caller, "x").delete([1])


def test_keys_that_a_view_repeats_are_paid_for_before_they_reach_a_commit(alone):
    table = Rows.create(alone, "shared/t", key="string")
    table.upsert(key="a")
    many = step("broadcast_to", "keys", input="one", shape=[10**11])
    with refused("LIMIT_EXCEEDED"):
        alone.run([many, step("table_delete", [], table="shared/t", keys="keys")], dict(one="a"))
    assert table.delete(strings(["k" * 5000, "a"])).row_count == 0


def test_blocks_that_lie_across_rows_are_taken_whole(caller):
    with caller.session(memory_limit_bytes=4 << 20) as session:
        table = Rows.create(session, "t", column("price", "f32"))
        steps = [
            step("to_dtype", "price", input="x", dtype="q8_0"),
            step("table_upsert", [], table="t", columns={"key": "key", "price": "price"}),
            step("to_dtype", "y", input="price", dtype="f32"),
        ]
        [prices] = session.fetch(steps, dict(key=np.arange(2048), x=vectors(1, 2048)[0]))
        assert np.array_equal(table.columns("price")[0], prices)
