"""`tenside table`, and tables in the other commands."""

import json
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from client.proxy import proxy_to
from commands import Commands
from files.samples import sample
from safetensors.numpy import load_file, save_file
from service.observing import session_count
from tenside.v1 import table_pb2
from wire import NUMPY_DTYPES, encode, step, strings

DOCS = "shared/docs"
ROWS = [
    {"key": 2**63 - 1, "vector": [1, 0], "text": "één"},
    {"key": -(2**53) - 1, "vector": [0, 1], "text": 'a "b"\n\x1b[2J'},
    {"key": 3, "vector": [2, 2.5], "text": ""},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def create(tenside, name, *flags, **columns):
    columns = [f"--column={column}={kind}" for column, kind in columns.items()]
    return tenside.text("table create", name, *columns, *flags)


def upsert(caller, table, **columns):
    columns = {name: encode(values) for name, values in columns.items()}
    request = table_pb2.UpsertRowsRequest(table=table, columns=columns)
    caller.stub.UpsertRows(request, metadata=caller.metadata)


def stored(caller, table, *columns):
    """The columns' TensorData, as the server has them."""
    steps = [step("table_column", name, table=table, column=name) for name in columns]
    outputs = caller.run(steps, fetch=columns, max_fetch_bytes=64 << 20).outputs
    return [outputs[name] for name in columns]


def saved(tenside, path, table=DOCS):
    tenside.text("table save", table, path)
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def empty(tenside):
    create(tenside, DOCS, vector="f32[2]", text="string")


@pytest.fixture
def docs(tenside, empty, tmp_path):
    (tmp_path / "docs.jsonl").write_text(lines(ROWS))
    assert tenside.text("table upsert", DOCS, tmp_path / "docs.jsonl") == f"{DOCS} has 3 rows\n"


def test_a_table_is_listed_shown_and_removed(tenside, docs):
    assert tenside.text("ls").startswith(f"{DOCS}  table(key: i64, vector: f32[2], text: string)  ")
    assert tenside.json("ls")["tables"][0]["rowCount"] == "3"
    facts, preview = tenside.text("show", DOCS).split("\n\n")
    assert "column   vector: f32[2]\ncolumn   text: string\nrows     3\nsize " in facts
    assert preview.splitlines() == [
        "key                  vector      text",
        '9223372036854775807  [1.0, 0.0]  "één"',
        r'-9007199254740993    [0.0, 1.0]  "a \"b\"\n\u{1b}[2J"',
        '3                    [2.0, 2.5]  ""',
    ]
    assert tenside.json("show", DOCS)["table"]["columns"][1]["name"] == "text"
    assert tenside.text("rm", DOCS) == "released 1 name\n"
    assert tenside.text("ls") == ""


def test_a_preview_is_cut_and_decodes_blocks(tenside, alone):
    create(tenside, DOCS, "--index=q", q="q8_0[32]", m="u8[2,2]")
    assert "q: q8_0[32], indexed" in tenside.text("show", DOCS)
    upsert(alone, DOCS, key=range(7), q=np.full((7, 32), 127.0), m=np.ones((7, 2, 2), "u1"))
    *_, last, dots = tenside.text("show", DOCS).splitlines()
    assert (last, dots) == ("5    [127.0, 127.0, 127.0, 127.0, ...]  [[1, 1, ...]]", "...")


def test_create_drops_rows_only_when_told(tenside, docs):
    assert "--replace" in tenside.error("table create", DOCS)
    assert "other keys or columns" in tenside.error("table create", DOCS, "--exist-ok")
    assert "names no --column" in tenside.error("table create", DOCS, "--replace", "--index=v")
    assert "3 rows" in create(tenside, DOCS, "--exist-ok", vector="f32[2]", text="string")
    assert "0 rows" in create(tenside, DOCS, "--replace")


def test_delete_takes_exact_and_negative_keys(tenside, docs, tmp_path):
    assert '"x" is not a whole number' in tenside.error("table delete", DOCS, 3, "x")
    assert tenside.text("table delete", DOCS, -(2**53) - 1, 2**63 - 2) == f"{DOCS} has 2 rows\n"
    assert saved(tenside, tmp_path / "out.jsonl") == [ROWS[0], ROWS[2]]


def test_delete_takes_string_keys_as_they_are(tenside, alone):
    create(tenside, DOCS, "--key=string")
    upsert(alone, DOCS, key=strings(["007", "7", b"\xff"]))
    tenside.text("table delete", DOCS, "007", os.fsdecode(b"\xff"))
    assert stored(alone, DOCS, "key")[0].bytes_values == [b"7"]


def test_search_prints_each_querys_hits(tenside, docs, tmp_path):
    search = ["table search", DOCS, "vector"]
    np.save(tmp_path / "q.npy", np.array([[1.0, 0], [-1, 0]]))
    text = tenside.text(*search, "--queries", tmp_path / "q.npy", "-k1", "--show=vector")
    assert [line.split(None, 3) for line in text.splitlines()] == [
        ["query", "key", "score", "vector"],
        ["0", "3", "2.0", "[2.0, 2.5]"],
        ["1", "-9007199254740993", "0.0", "[0.0, 1.0]"],
    ]
    hits = tenside.json(*search, "--vector", "-2,4", "--metric=l2", "--where=text=één")
    assert (hits["keys"]["intValues"], hits["scores"]["values"]) == ([str(2**63 - 1)], [5])
    assert tenside.text(*search, "--vector=1,1", "--where=key=4") == "query  key  score\n"


@pytest.mark.parametrize(
    "content",
    [
        lines(ROWS).replace("}\n", "}\r\n").encode("utf-8-sig"),
        ("\n" + lines(ROWS).replace("}\n", "} \n\t\n")).encode(),
        lines(ROWS).rstrip().encode(),
        lines(dict(reversed(row.items())) for row in ROWS).encode(),
        lines(ROWS).replace('"key": 3', '"key": 3.0').replace("2.5", "25E-1").encode(),
        lines([ROWS[0] | {"text": "replaced"}, *ROWS]).encode(),
    ],
    ids=["windows", "blank lines", "no last break", "other order", "spellings", "key twice"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(tenside, empty, tmp_path, content):
    (tmp_path / "Mes données.JSONL").write_bytes(content)
    tenside.text("table upsert", DOCS, tmp_path / "Mes données.JSONL")
    assert saved(tenside, tmp_path / "out.jsonl") == ROWS


def test_a_bad_line_is_named_and_changes_nothing(tenside, alone, docs, tmp_path):
    before = tenside.json("show", DOCS)
    good = '{"key": 9, "vector": [1, 2], "text": "é"}'
    for bad, message in [
        (good.replace("9", "9.5"), 'column "key": "9.5" is not a whole number'),
        (good.replace("9", str(2**63)), "that fits i64"),
        (good.replace("9", '"9"'), 'column "key": it needs one i64, and has a string'),
        (good.replace("2]", "2, 3]"), 'column "vector": it needs a list of 2, and has one of 3'),
        (good.replace("2]", "1e39]"), '"1e39" is not a number that fits f32'),
        (good.replace("2]", '"NaN"]'), "a vector must be finite"),
        (good.replace("2]", "NaN]"), "put NaN and Infinity in quotes"),
        (good.replace("2]", "-Infinity]"), "put NaN and Infinity in quotes"),
        (good.replace('"é"', "null"), 'column "text": it needs a string, and has null'),
        (good.replace('"é"', '{"hex": "f"}'), 'column "text": in "hex"'),
        (good.replace("[1, 2]", '{"hex": "ff"}'), "are not the size of f32[2]"),
        (good.replace("é", r"\ud800"), 'column "text"'),
        (good.replace(', "text": "é"', ""), 'column "text": it is missing'),
        (good.replace("text", r"\u001b"), r'no column "\u{1b}"'),
        (good.replace("text", "key"), 'column "key" is given twice'),
        (good[:-1], "one whole object"),
        (good + good, "one whole object"),
        (f"{good}\r{good}", "not in CR alone"),
        (f"[{good}]", "it is not an object"),
        (good.encode("cp1252"), "UTF-8"),
        (good.encode("utf-16"), "UTF-16"),
    ]:
        bad = bad.encode() if isinstance(bad, str) else bad
        (tmp_path / "bad.jsonl").write_bytes(f"{good}\n\n".encode() + bad)
        error = tenside.error("table upsert", DOCS, tmp_path / "bad.jsonl")
        assert 'bad.jsonl": line 3: ' in error and message in error, error
    assert tenside.json("show", DOCS) == before
    assert session_count(alone) == 0


def test_a_reader_can_save_and_is_refused_an_upsert_before_the_file_is_read(start, tmp_path):
    tokens = {role: f"--token=the-token-that-may-{role}" for role in ("read", "write")}
    (tmp_path / "tokens").write_text("".join(f"{x} {x} the-token-that-may-{x}\n" for x in tokens))
    caller = start(f"--token-file={tmp_path}/tokens")
    tenside, path = Commands(caller, caller.server.address), tmp_path / "rows.jsonl"
    create(tenside, DOCS, tokens["write"])
    path.write_text("{")
    assert "ROLE_MISSING" in tenside.error("table upsert", DOCS, path, tokens["read"])
    assert tenside.text("table save", DOCS, path, tokens["read"]).startswith("wrote 0 rows")


def test_a_file_of_many_batches_is_all_or_nothing_in_a_users_session(start, tmp_path):
    caller = start("--max-message-size=64KiB")
    rows = [{"key": key, "text": "x" * (20_000 if key > 2990 else key % 9)} for key in range(3000)]
    path = tmp_path / "rows.jsonl"
    with caller.session() as session:
        tenside = Commands(session, caller.server.address)
        create(tenside, "mine", text="string")
        path.write_text(lines(rows) + "{")
        assert "line 3001" in tenside.error("table upsert", "mine", path)
        assert "rowCount" not in tenside.json("show", "mine")["table"]
        path.write_text(lines(rows))
        tenside.text("table upsert", "mine", path)
        assert saved(tenside, tmp_path / "out.jsonl", "mine") == rows
        assert session.call("GetSession").session.name_count == 1


@pytest.mark.parametrize(("action", "method"), [("upsert", "UpsertRows"), ("save", "Run")])
def test_ctrl_c_leaves_the_table_the_file_and_no_session(alone, docs, tmp_path, action, method):
    path = tmp_path / "docs.jsonl"
    path.write_text(content := lines([ROWS[0] | {"key": 77}]))
    arrived, ended = threading.Event(), threading.Event()

    def hold(name, message):
        if name == method:
            arrived.set()
            ended.wait(60)
        return message

    with proxy_to(alone.server.address) as proxy:
        proxy.on_answer = hold
        words = Commands(alone, proxy.address).words(f"table {action}", DOCS, path)
        with subprocess.Popen(words) as process:
            assert arrived.wait(60)
            process.send_signal(signal.SIGINT)
        ended.set()
    assert (process.returncode, session_count(alone)) == (1, 0)
    assert stored(alone, DOCS, "key")[0].shape == [3]
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], content)


def test_every_kind_of_value_comes_back_from_json_lines(tenside, alone, tmp_path):
    random = np.random.default_rng(0)
    texts = strings([b"\xff\0", "", "\0\u2028\r", '{"hex":"00"}', "\ufeff", "NaN"])
    kinds, columns = {"text": "string", "bool": "bool"}, {"text": texts, "bool": np.arange(6) > 2}
    for name, dtype in NUMPY_DTYPES.items():
        if dtype.kind in "iu":
            kinds[name] = f"{name}[2,3]"
            columns[name] = np.frombuffer(random.bytes(36 * dtype.itemsize), dtype).reshape(6, 2, 3)
    for name in ("f16", "bf16", "f32", "f64", "f8e5m2"):
        kinds[name] = name
        columns[name] = np.array([np.nan, np.inf, -np.inf, -0.0, 1 / 3, 6e-8], NUMPY_DTYPES[name])
    for name in ("f64", "f8e4m3fn", "f4e2m1fn", "q4_0", "q8_0"):
        kinds[f"{name} vector"] = f"{name}[32]"
        columns[f"{name} vector"] = random.normal(size=(6, 32))
    for table in (DOCS, "shared/copy"):
        create(tenside, table, "--key=string", **kinds)
    upsert(alone, DOCS, key=texts, **columns)

    assert saved(tenside, tmp_path / "all.jsonl")[2]["f32"] == "-Infinity"
    tenside.text("table upsert", "shared/copy", tmp_path / "all.jsonl")
    assert stored(alone, "shared/copy", "key", *kinds) == stored(alone, DOCS, "key", *kinds)
    assert len(tenside.text("show", DOCS).split("\n\n")[1].splitlines()) == 7


def test_a_column_of_blocks_takes_numbers_and_bytes_in_one_file(tenside, tmp_path):
    create(tenside, DOCS, v="q8_0[32]")
    # A scale of 1 as an f16, and 32 times 127.
    block = {"hex": "003c" + "7f" * 32}
    rows = [{"key": key, "v": v} for key, v in enumerate([[127] * 32, block, [127] * 32])]
    (tmp_path / "in.jsonl").write_text(lines(rows))
    tenside.text("table upsert", DOCS, tmp_path / "in.jsonl")
    assert [row["v"] for row in saved(tenside, tmp_path / "out.jsonl")] == [block] * 3


@pytest.mark.parametrize("count", [0, 5000])
def test_tensors_fill_a_table_and_come_back(tenside, alone, tmp_path, count):
    columns = {"key": np.arange(count) - 9, "v": sample(count, 256), "n": np.full(count, np.nan)}
    np.savez(tmp_path / "in.npz", **columns | {"v": np.asfortranarray(columns["v"])})
    create(tenside, DOCS, v="f32[256]", n="f64")
    tenside.text("table upsert", DOCS, tmp_path / "in.npz")
    for name in ("out.safetensors", "out.jsonl"):
        tenside.text("table save", DOCS, tmp_path / name)
        create(tenside, "shared/copy", "--replace", v="f32[256]", n="f64")
        tenside.text("table upsert", "shared/copy", tmp_path / name)
        assert stored(alone, "shared/copy", *columns) == stored(alone, DOCS, *columns)
    np.testing.assert_equal(load_file(tmp_path / "out.safetensors"), columns)
    assert session_count(alone) == 0


def test_blocks_come_back_from_gguf(tenside, alone, tmp_path):
    for table in (DOCS, "shared/copy"):
        create(tenside, table, v="q4_0[64]")
    upsert(alone, DOCS, key=range(5), v=sample(5, 64))
    assert "q4_0" in tenside.error("table save", DOCS, tmp_path / "out.safetensors")
    tenside.text("table save", DOCS, tmp_path / "out.gguf")
    tenside.text("table upsert", "shared/copy", tmp_path / "out.gguf")
    assert stored(alone, "shared/copy", "key", "v") == stored(alone, DOCS, "key", "v")


def test_a_file_that_does_not_fit_is_refused(tenside, docs, tmp_path):
    path = tmp_path / "rows.safetensors"
    save_file({"key": np.arange(2), "vector": sample(2, 2)}, path)
    before = path.read_bytes()
    assert '"text"' in tenside.error("table upsert", DOCS, path)
    assert "only a .jsonl file" in tenside.error("table save", DOCS, path)
    message = tenside.error("table save", DOCS, tmp_path / "rows.csv")
    assert "ends in none of" in message and "pandas converts" in message
    assert "NAME_NOT_FOUND" in tenside.error("table save", "shared/absent", path)
    assert path.read_bytes() == before


def test_save_sees_no_write_that_comes_after_it_began(start, tmp_path):
    caller = start("--max-message-size=64KiB")
    create(Commands(caller, caller.server.address), DOCS, round="i64")
    rounds = []

    def rewrite(method="Run", message=None):
        if method == "Run":
            for keys in np.arange(6000).reshape(3, -1):
                upsert(caller, DOCS, key=keys, round=np.full(2000, len(rounds)))
            rounds.append(method)
        return message

    rewrite()
    with proxy_to(caller.server.address) as proxy:
        proxy.on_request = rewrite
        rows = saved(Commands(caller, proxy.address), tmp_path / "out.jsonl")
    assert len(rounds) > 3
    assert rows == [{"key": key, "round": 0} for key in range(6000)]


def test_a_table_is_saved_by_a_server_with_no_room_for_a_copy(start, tmp_path):
    caller = start("--memory-limit=160MiB", "--store=memory")
    tenside = Commands(caller, caller.server.address)
    create(tenside, DOCS, v="u8[65536]")
    for keys in np.arange(1536).reshape(-1, 32):
        upsert(caller, DOCS, key=keys, v=np.full((32, 65536), keys[0] // 32, "u1"))
    tenside.text("table save", DOCS, tmp_path / "out.safetensors")
    columns = load_file(tmp_path / "out.safetensors")
    assert columns["v"].shape == (1536, 65536)
    assert (columns["v"] == (np.arange(1536) // 32).astype("u1")[:, None]).all()


def test_a_program_without_results_is_run_stored_and_shown(tenside, docs, tmp_path):
    steps = [{"table_delete": {"table": DOCS, "keys": "keys"}}]
    program = json.dumps({"name": "shared/forget", "parameters": ["keys"], "steps": steps})
    np.save(tmp_path / "keys.npy", np.array([3]))
    reply = json.loads(tenside.text("run", "-", f"--input=keys={tmp_path}/keys.npy", input=program))
    assert [(table["name"], table["rowCount"]) for table in reply["tables"]] == [(DOCS, "2")]
    assert "program(keys)  1 step" in tenside.text("run", "-", "--store", input=program)
    assert tenside.text("show", "shared/forget").endswith(f"\n0  table_delete({DOCS}, keys)\n")
    assert DOCS in tenside.text("show", "shared/forget", "--graph")
