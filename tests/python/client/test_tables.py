"""Tables are made, written, read and searched, at once or in traced functions."""

import concurrent.futures
import json
import threading

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, eventually, normal, refused
from client.proxy import Lost, proxy_to
from serving import serve

COLUMNS = {"vector": ("f32", [8]), "team": "i32", "year": "i64", "text": "string"}
KEYS = np.arange(100, 130)
ROWS = {
    "key": KEYS,
    "vector": normal(30, 8),
    "team": np.int32(KEYS % 3),
    "year": KEYS + 1910,
    "text": np.array([f"row {key}" for key in KEYS], object),
}
QUERIES = normal(2, 8)


@pytest.fixture
def docs(s):
    table = s.create_table("docs", columns=COLUMNS)
    table.upsert(ROWS)
    return table


@pytest.fixture(scope="module")
def tight():
    """A session on a server whose messages are small."""
    with serve("--max-message-size=1MiB") as server, ts.connect(server.address) as client:
        yield client.session()


def rows(indices, **changed):
    return {name: values[indices] for name, values in ROWS.items()} | changed


def best(passes, k=10):
    """NumPy's keys and scores for QUERIES, among the rows that pass."""
    scores = QUERIES @ ROWS["vector"][passes].T
    order = np.argsort(-scores)[:, :k]
    return KEYS[passes][order], np.take_along_axis(scores, order, 1)


def test_rows_are_replaced_and_deleted_by_key(docs):
    before = docs.version
    written = docs.upsert(rows([0, 1, 2], key=[101, 7, 7]))
    assert before < written == docs.version < docs.delete([100, 129, 999])
    assert (len(docs), docs.count()) == (29, 29)
    assert docs["key"].numpy().tolist() == [*range(102, 129), 101, 7]
    got = docs.get([7, 101])
    assert list(got) == list(ROWS)
    assert_same(list(got.values()), list(rows([2, 0], key=np.array([7, 101])).values()))


def test_get_keeps_the_shape_of_its_keys_or_skips_missing_ones(docs, runs):
    assert_same(docs.get([[101], [100]], "vector")["vector"], ROWS["vector"][[[1], [0]]])
    assert docs.get(105)["text"].item() == "row 105"
    assert docs.get([])["vector"].shape == (0, 8)
    found = docs.get([[5, 102]], ["text", "key"], skip_missing=True)
    assert {name: x.tolist() for name, x in found.items()} == {"text": ["row 102"], "key": [102]}
    assert len(runs) == 4
    with refused(ts.NotFound, "KEY_NOT_FOUND", "key 5"):
        docs.get([100, 5])


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_search_gives_numpys_answer(s, docs, metric):
    vectors = ROWS["vector"]
    lengths = np.outer(*(np.linalg.norm(x, axis=1) for x in (QUERIES, vectors)))
    scores = {
        "dot": QUERIES @ vectors.T,
        "cosine": QUERIES @ vectors.T / lengths,
        "l2": np.linalg.norm(QUERIES[:, None] - vectors, axis=2),
    }[metric]
    order = np.argsort(scores if metric == "l2" else -scores)[:, :4]
    want = KEYS[order], np.take_along_axis(scores, order, 1)
    traced = s.program(lambda q, k: docs.search("vector", q, k, metric=metric))(QUERIES, 4)
    assert_same([traced.keys, traced.scores], want)
    for queries in (QUERIES, QUERIES.tolist(), np.float64(QUERIES), s.upload(QUERIES)):
        hits = docs.search("vector", queries, k=4, metric=metric)
        assert isinstance(hits.keys, np.ndarray)
        assert_same(hits, want)
    assert_same(docs.search("vector", QUERIES[0], 4, metric=metric), [x[0] for x in want])


def test_only_a_table_with_an_index_is_searched_approximately(s, docs):
    indexed = s.create_table(columns=COLUMNS, index={"vector": "bits"})
    indexed.upsert(ROWS)
    assert (indexed.index, docs.index) == ({"vector": "bits"}, {})
    assert_same(indexed.search("vector", QUERIES, 30, exact=False), best(KEYS > 0, 30))
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", "needs an index"):
        docs.search("vector", QUERIES, exact=False)


# Each takes `ts` and a table, or NumPy and a dict of arrays.
FILTERS = {
    "two columns": lambda xp, t: (t["team"] == 2) & (t["year"] > 2020),
    "one column twice": lambda xp, t: ~((year := t["year"]) < 2015) & (year % 2 == 0),
    "strings": lambda xp, t: (t["text"] == "row 103") | (t["text"] == "row 110"),
    "members": lambda xp, t: xp.isin(t["key"], [101, 105, 9]),
    "no members": lambda xp, t: xp.isin(t["text"], []),
    "an element": lambda xp, t: t["vector"][:, 2] > 0,
    "a reduction": lambda xp, t: xp.any(abs(t["vector"]) > 1.5, axis=-1),
    "a product": lambda xp, t: t["vector"] @ QUERIES[0] < 0.5,
    "a conversion": lambda xp, t: xp.where(t["team"] == 0, t["year"].astype(np.float32), 0) > 2020,
    "nothing": lambda xp, t: t["team"] == 9,
}


@pytest.mark.parametrize("label", FILTERS)
def test_a_filter_and_its_search_are_one_run(s, docs, runs, label):
    make, passes = FILTERS[label], FILTERS[label](np, ROWS)
    kept = make(ts, docs)
    assert_same(docs.search("vector", QUERIES, where=kept), best(passes))
    assert len(runs) == 1
    assert docs.count(kept) == passes.sum()
    assert_same(kept, passes)
    for where in (lambda: kept, lambda: make(ts, docs)):
        both = s.program(lambda q, w=where: (*docs.search("vector", q, where=w()), docs.count(w())))
        assert_same(both(QUERIES), [*best(passes), passes.sum()])


def test_a_kept_filter_is_computed_again_from_the_rows_of_each_use(s, docs):
    members, limit = np.int32([2]), s.upload(2020, "limit")
    kept = ts.isin(docs["team"], members) & (docs["year"] > limit)
    members[0] = 0
    # As many rows as before, each in another place.
    docs.upsert(rows([0]))
    passes = FILTERS["two columns"](np, ROWS)
    assert_same(docs.search("vector", QUERIES, where=kept), best(passes))
    docs.delete(KEYS[passes][:2])
    assert docs.count(kept) == passes.sum() - 2


def test_a_filter_of_many_terms(docs):
    key, where = docs["key"], docs["team"] == 9
    for each in range(-1000, 110, 2):
        where = where | (key == each)
    assert docs.count(where) == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda s, docs: ROWS["team"] == 2,
        lambda s, docs: s.upload(ROWS["team"]) == 2,
        lambda s, docs: ts.copy(docs["team"] == 2),
        lambda s, docs: (docs["year"] > 0) & (ROWS["team"] == 2),
        lambda s, docs: (docs["year"] > 0) & s.upload(ROWS["team"] == 2, "mask"),
        lambda s, docs: docs.copy()["team"] == 2,
        lambda s, docs: (docs["year"] > 0) & (docs.copy()["team"] == 2),
    ],
)
def test_a_filter_from_elsewhere_needs_the_version_that_it_fits(s, docs, make):
    version, where = docs.version, make(s, docs)
    uses = [docs.count, lambda **options: docs.search("vector", QUERIES, **options)]
    for use, want in zip(uses, [np.int64(10), best(ROWS["team"] == 2)], strict=True):
        with refused(ts.InvalidArgument, "INVALID_PROGRAM", "if_version"):
            use(where=where)
        got = use(where=where, if_version=version)
        assert_same(got if isinstance(got, tuple) else np.int64(got), want)
    docs.upsert(rows([0]))
    for use in uses:
        with refused(ts.Aborted, "VERSION_MISMATCH"):
            use(where=where, if_version=version)


def test_a_filter_that_is_a_programs_argument_needs_a_version(s, docs):
    search = s.program(lambda where: docs.search("vector", QUERIES, where=where))
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", "if_version"):
        search(docs["team"] == 2)
    got = search(docs["team"] == 2, if_version={"docs": docs.version})
    assert_same(got, best(ROWS["team"] == 2))


def test_searches_beside_a_writer_never_fail_or_find_a_wrong_row(docs):
    stop, written = threading.Event(), []

    def write():
        rng = np.random.default_rng(0)
        while not stop.is_set():
            docs.delete(rng.choice(KEYS[:20], 5))
            written.append(docs.upsert(rows(rng.choice(30, 6))))

    passing = set(KEYS[FILTERS["two columns"](np, ROWS)].tolist())
    with concurrent.futures.ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            while len(written) < 60 and not writer.done():
                hits = docs.search("vector", QUERIES[0], 30, where=FILTERS["two columns"](ts, docs))
                assert passing - set(range(120)) <= set(hits.keys.tolist()) <= passing
        finally:
            stop.set()
        writer.result()


def test_a_column_works_as_a_tensor(s, docs, runs):
    vector, team = docs["vector"], docs["team"]
    assert (vector.shape, vector.dtype, vector.ndim, len(team)) == ((30, 8), "f32", 2, 30)
    assert runs == []
    assert ((team + 1).shape, team.device, team.strides) == ((30,), "cpu", (1,))
    assert_same(ts.top_k(QUERIES @ vector.T, 10).values, best(KEYS > 0)[1])
    assert_same(ts.concat([team, team * 2]), np.concatenate([ROWS["team"], ROWS["team"] * 2]))
    assert_same([np.from_dlpack(team), s.program(lambda x: x)(team)], [ROWS["team"]] * 2)
    assert [text.item() for text in docs["text"][-2:]] == ["row 128", "row 129"]
    assert repr(team).startswith("Tensor([1, 2, 0, 1,")
    with refused(ts.InvalidArgument, "INVALID_NAME", "ts.copy"):
        _ = team.name

    s["bound"], copied, total, each = team, ts.copy(team), ts.sum(team), iter(team)
    docs.delete(KEYS[1:])
    assert (team.numpy().tolist(), total.item(), len(list(each))) == ([1], 30, 30)
    assert_same([s["bound"], copied], [ROWS["team"]] * 2)
    s.release(docs)
    assert '"docs"' in repr(team) and repr(docs) == "<tenside.Table 'docs', out of reach>"


def test_a_column_is_saved(tmp_path):
    with serve(f"--volume=v={tmp_path},rw") as server, ts.connect(server.address) as client:
        s = client.session()
        table = s.create_table()
        table.upsert(key=KEYS)
        s.save("v", "keys.npy", {"keys": table["key"]})
    assert_same(np.load(tmp_path / "keys.npy"), KEYS)


def test_a_traced_function_keeps_its_writes_in_order_and_may_return_nothing(s, docs):
    def move(old, new):
        row = docs.get(old)
        docs.delete(new)
        docs.upsert(row | {"key": new})
        docs.delete(old)

    program = s.program(move, "move")
    assert program([100], [1]) is None and s.get_program("move")([1], [2]) is None

    def outer(key):
        assert program(key, key + 1) is None
        return docs.count()

    assert s.program(outer)([2]) == 30
    assert s.program(lambda key: program(key, key + 1))([3]) is None
    assert docs.get(range(101), "text", skip_missing=True)["text"].tolist() == ["row 100"]
    assert docs.get(4)["text"] == "row 100"


def test_a_call_whose_results_are_unused_still_writes(s, docs):
    remove = s.program(lambda key: (docs.delete(key), key)[1])
    s.program(lambda key: (remove(key), -key)[1])(100)
    assert len(docs) == 29


def test_a_run_that_fails_writes_nothing(s, docs):
    def remove(key):
        docs.delete(key)
        return docs.get(key + 1)["text"]

    with refused(ts.NotFound, "KEY_NOT_FOUND"):
        s.program(remove)(129)
    assert len(docs) == 30


def test_a_program_reads_only_the_columns_that_it_uses(s, docs):
    steps = json.loads(s.program(lambda key: docs.get(key)["text"]).to_json())["steps"]
    assert [step["table_get"]["columns"] for step in steps] == [["text"]]


@pytest.mark.parametrize(
    "misuse", [len, lambda t: t.version, lambda t: t.delete(1, if_version=1), lambda t: None]
)
def test_what_a_trace_cannot_do_is_refused(s, docs, misuse):
    with refused(ts.TraceError, "INVALID_PROGRAM"):
        s.program(lambda: misuse(docs))


def test_writes_take_a_version(s, docs):
    seen = docs.version
    now = docs.delete(100, if_version=seen)
    for stale in (seen, {"docs": now, "other": 1}):
        with refused(ts.Aborted, "VERSION_MISMATCH"):
            docs.upsert(ROWS, if_version=stale)
        with refused(ts.Aborted, "VERSION_MISMATCH"):
            docs.delete(KEYS, if_version=stale)
    assert (len(docs), docs.version) == (29, now)
    assert docs.upsert(ROWS, if_version=now) > now


def test_string_keys_and_column_names_of_any_kind(s):
    columns = {"my vector": ("f16", 2), "if_version": "bool", "%": np.float64, "columns": "u8"}
    table = s.create_table("odd", key="string", columns=columns)
    values = {"my vector": [[1, 0], [0, 1]], "if_version": [True, False], "%": [0.1, 2]}
    table.upsert(values, key=["é", b"\xff"], columns=[1, 255])
    assert table.get("é")["%"] == 0.1 and table.key_dtype == "string"
    assert table.search("my vector", [1, 2]).keys.tolist() == [b"\xff", "é"]
    assert table.count(table["if_version"]) == 1
    assert '"%"' in s.program(lambda key: table.get(key)["%"] + table["%"]).to_json()
    table.delete("é")
    table.delete([])
    table.upsert({name: [] for name in ["key", *columns]})
    assert table["key"].numpy().tolist() == [b"\xff"]


def test_values_may_be_tensors_or_a_single_row(s, docs):
    docs.upsert(rows([3, 4], key=s.upload([1, 2]), vector=s.upload(ROWS["vector"], "v")[3:5]))
    docs.upsert(key=3, vector=list(ROWS["vector"][5]), team=0, year=1, text="one")
    assert_same(docs.get(s.upload([1, 2, 3]))["vector"], ROWS["vector"][3:6])
    docs.upsert({name: docs[name] for name in ROWS} | {"team": docs["team"] + 10})
    assert docs.count(docs["team"] >= 10) == 33


@pytest.mark.ci
def test_values_may_be_torch_tensors(docs):
    import torch

    vectors = torch.from_numpy(ROWS["vector"][:2]).bfloat16()
    docs.upsert(rows([0, 1], key=torch.tensor([1, 2]), vector=vectors))
    assert_same(docs.get(torch.tensor([1, 2]))["vector"], vectors.float().numpy())


def test_a_column_of_blocks_takes_and_gives_floats(s):
    table, vectors = s.create_table(columns={"vector": ("q8_0", [32])}), normal(3, 32)
    table.upsert(key=range(3), vector=vectors.tolist())
    assert table["vector"].dtype == "q8_0"
    assert_same(
        table.get([0, 1, 2])["vector"], s.upload(vectors).astype("q8_0").astype("f32").numpy()
    )


@pytest.mark.parametrize(
    ("changed", "reason", "words"),
    [
        ({"team": [1]}, "INVALID_SHAPE", "team"),
        ({"team": [1.5, 2]}, "INVALID_DTYPE", "team"),
        ({"team": [1, 2**40]}, "INVALID_DATA", "team"),
        ({"text": ["a", None]}, "INVALID_DTYPE", "text"),
        ({"vector": normal(2, 7)}, "INVALID_SHAPE", "vector"),
        ({"vector": [[1] * 8, [1]]}, "INVALID_DATA", "vector"),
        ({"vector": [[1] * 8, [np.nan] * 8]}, "INVALID_DATA", "key 101"),
        ({"colour": [1, 2]}, "INVALID_ATTRIBUTE", "colour"),
    ],
)
def test_bad_rows_are_refused_by_name_and_change_nothing(docs, changed, reason, words):
    version = docs.version
    with refused(ts.InvalidArgument, reason, words):
        docs.upsert(rows([0, 1], **changed))
    assert docs.version == version


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda s, docs: docs["colour"], "no column 'colour'"),
        (lambda s, docs: docs.count(docs["vector"][:, 8] > 0), "index 8 is out of range"),
        (lambda s, docs: docs.upsert(key=[1]), "whole rows"),
        (lambda s, docs: docs.upsert(ROWS, key=KEYS), "'key' is given twice"),
        (lambda s, docs: docs.count(docs["team"]), "bool"),
        (lambda s, docs: docs.search("vector", QUERIES, metric="l1"), "dot, cosine, l2"),
        (lambda s, docs: s.create_table(key="f32"), "i64 or string"),
        (lambda s, docs: s.create_table(columns={"v": "f32[width]"}), "'v' needs a dtype"),
        (lambda s, docs: s.create_table(columns={"v": ("f32", 2, 3)}), "'v' needs a dtype"),
        (lambda s, docs: s.create_table(columns=COLUMNS, index={"v": "bits"}), "'v'"),
        (lambda s, docs: s.create_table(columns=COLUMNS, index={"vector": "hnsw"}), "'bits'"),
        (lambda s, docs: s["docs"], "table"),
    ],
)
def test_a_mistake_is_explained(s, docs, misuse, words):
    with pytest.raises(ts.InvalidArgument, match=words):
        misuse(s, docs)


def test_a_bound_name_is_kept_unless_it_is_to_be_replaced(s, docs):
    for options in ({"columns": COLUMNS}, {"exist_ok": True}):
        with refused(ts.AlreadyExists, "NAME_EXISTS"):
            s.create_table("docs", **options)
    assert len(s.create_table("docs", columns=docs.columns, exist_ok=True)) == 30
    s.create_table("docs", columns={"price": "f32"}, replace=True)
    docs.upsert(key=[1], price=[2])
    assert list(docs.get([1])) == ["key", "price"]
    with refused(ts.NotFound, "NAME_NOT_FOUND"):
        s.get_table("absent")


def test_get_looks_the_columns_up_again_if_one_has_gone(s, docs):
    s.create_table("docs", columns={"price": "f32"}, replace=True).upsert(key=[1], price=[2])
    assert list(docs.get([1])) == ["key", "price"]


def test_tables_are_copied_listed_shown_and_released(s, docs):
    copy = docs.copy("docs copy")
    docs.delete(KEYS[1:])
    with refused(ts.AlreadyExists, "NAME_EXISTS"):
        docs.copy("docs copy")
    assert [(x.name, x.row_count) for x in s.list("docs")] == [("docs", 1), ("docs copy", 30)]
    assert repr(s.get_table("docs copy")) == (
        "<tenside.Table 'docs copy': 30 rows of "
        "(key: i64, vector: f32[8], team: i32, year: i64, text: string)>"
    )
    assert "docs" in s and s.release(docs, copy) == 2 and "docs" not in s


def test_a_table_with_a_generated_name_lives_as_long_as_what_uses_it(s, docs):
    first, second = docs.copy(), docs.copy()
    names, column, count = [first.name, second.name], first["key"], s.program(second.count)
    del first, second
    s.info()
    assert (len(column), count()) == (30, 30)
    del column, count
    eventually(lambda: not any(name in s for name in names))


def test_only_a_shared_table_is_used_from_another_session(client, s, docs):
    shared = docs.copy("shared/client/docs")
    with client.session() as other:
        try:
            assert ts.sum(shared["team"] * other.upload(ROWS["team"])).item() == 50
            assert other.program(shared.count)() == 30
        finally:
            other.release(shared)
        for misuse in (lambda: other.program(docs.count), lambda: other.release(docs)):
            with refused(ts.InvalidArgument, "INVALID_NAME", "another session"):
                misuse()


def test_rows_that_fit_no_message_are_one_write_and_come_back(tight):
    table = tight.create_table(key="string", columns={"vector": ("f32", [16])})
    keys, vectors = [f"the key {nth}" for nth in range(40_000)], normal(40_000, 16)
    broken = np.concatenate([vectors[:-1], np.full((1, 16), np.inf, np.float32)])
    with refused(ts.InvalidArgument, "INVALID_DATA", "the key 39999"):
        table.upsert(key=keys, vector=broken)
    assert len(table) == 0
    table.upsert(key=keys, vector=vectors)
    got = table.get(keys)
    assert got["key"].tolist() == keys and np.array_equal(got["vector"], vectors)
    table.delete(keys[1:])
    assert len(table) == 1 and [each.name for each in tight.list()] == [table.name]


def test_a_write_happens_once_though_its_results_fit_no_reply(tight):
    table = tight.create_table()

    def append():
        table.upsert(key=table.count())
        return ts.zeros(1 << 19)

    assert tight.program(append)().size == 1 << 19
    assert table["key"].numpy().tolist() == [0]


def test_a_write_whose_answer_is_lost_is_not_sent_again(server):
    with proxy_to(server.address) as proxy, ts.connect(proxy.address) as client:
        table, answered = client.session().create_table(), []

        def lose(method, message):
            if method == "Run":
                answered.append(message)
                raise Lost
            return message

        proxy.on_answer = lose
        with pytest.raises(ts.Unavailable):
            table.upsert(key=[1])
        assert (len(answered), len(table)) == (1, 1)


def test_a_column_can_be_spelled_as_on_the_command_line(s):
    table = s.create_table(columns={"vector": "f32[8]", "box": "i32[2, 3]"})
    assert table.columns == {"vector": ("f32", (8,)), "box": ("i32", (2, 3))}


def test_a_models_whole_result_is_told_to_pick_a_value(s, docs):
    embed = s.program(lambda x: {"embeddings": x})
    for misuse in (
        lambda: docs.search("vector", embed(QUERIES)),
        lambda: docs.upsert(rows([0, 1], vector=embed(QUERIES))),
        lambda: s.program(lambda q: docs.search("vector", embed(q))),
    ):
        with refused(ts.InvalidArgument, "INVALID_DTYPE", r"as in \['embeddings'\]"):
            misuse()


@pytest.mark.parametrize("where", ["team = 2", {"team": 2}])
def test_another_databases_filter_is_shown_how_to_write_one(docs, where):
    with refused(ts.InvalidArgument, "INVALID_DTYPE", r'table\["team"\] == 2'):
        docs.search("vector", QUERIES, where=where)


def test_filters_joined_by_and_are_told_the_operator(s, docs):
    def count():
        return docs.count(docs["team"] == 2 and docs["year"] > 2020)

    with refused(ts.InvalidArgument, "INVALID_SHAPE", "write &"):
        count()
    with refused(ts.TraceError, "INVALID_PROGRAM", "write &"):
        s.program(count)


def test_a_list_of_rows_is_told_to_give_columns(docs):
    with pytest.raises(TypeError, match="columns, not a list of rows"):
        docs.upsert([rows(0), rows(1)])
