"""Tables inside programs: one snapshot, one commit, and filters that fit their version."""

import concurrent.futures

import numpy as np
import pytest
from rows import Rows, column, vectors
from wire import connect, encode, refused, step, strings

ROW = dict(key=1, vector=np.ones(4, np.float32), team=2, text="one")


def upsert(table):
    return step("table_upsert", [], table=table, columns={name: name for name in ROW})


def fill(docs, count=6):
    texts = strings([str(key) for key in range(count)])
    teams = np.arange(count) % 2
    return docs.upsert(key=np.arange(count), vector=vectors(count, 4), team=teams, text=texts)


def test_a_run_reads_the_table_as_it_was_and_its_writes_commit_in_order_with_its_names(docs):
    steps = [
        step("table_delete", [], table=docs.name, keys="key"),
        upsert(docs.name),
        step("table_count", "count", table=docs.name),
    ]
    reply = docs.caller.run(steps, ROW, keep={"count": "count"})
    assert docs.caller.download("count") == 0
    [written] = reply.tables
    assert (written.version, written.row_count) == (docs.handle().version, 1)
    docs.caller.run(steps[::-1], ROW)
    assert docs.handle().row_count == 0


def test_a_run_that_fails_later_or_is_dry_writes_nothing(docs):
    before = docs.handle()
    fails = step("take", "y", input="vector", indices="far")
    with refused("INDEX_OUT_OF_RANGE"):
        docs.caller.run([upsert(docs.name), fails], ROW | dict(far=[9]), fetch=["y"])
    assert docs.caller.run([upsert(docs.name)], ROW, dry_run=True).is_partial
    with refused("VERSION_MISMATCH", "ABORTED"):
        docs.upsert(if_version={docs.name: 1}, **ROW)
    with refused("INVALID_PROGRAM", naming="also binds or releases"):
        docs.caller.run([upsert(docs.name)], ROW, release=[docs.name])
    assert docs.handle() == before


def test_a_write_happens_though_no_result_depends_on_it_or_on_its_call(docs):
    def register(name, steps, results):
        fields = dict(name=name, parameters=list(ROW), steps=steps, results=results)
        docs.caller.call("RegisterProgram", **fields)

    register("add", [upsert(docs.name)], [])
    register("echo", [step("call", [], program="add", arguments={x: x for x in ROW})], ["team"])
    register("outer", [step("call", "x", program="echo", arguments={x: x for x in ROW})], ["key"])
    for key, program in enumerate(["add", "echo", "outer", "outer"]):
        docs.caller.run(inputs=ROW | dict(key=key), program=program, time_steps=key == 3)
        assert docs.handle().row_count == key + 1


def search(docs, **fields):
    fields = dict(table=docs.name, column="vector", queries="q", k=10) | fields
    return step("table_search", ["keys", "scores"], **fields)


def test_a_filter_from_outside_the_run_needs_the_version_that_it_fits(docs):
    version = fill(docs).version
    team = step("table_column", "team", table=docs.name, column="team")
    own = [team, step("equal", "own", a="team", b="wanted")]
    inputs = dict(q=vectors(1, 4), wanted=1, mask=np.arange(6) < 4)
    keys, _ = docs.caller.fetch([*own, search(docs, where="own")], inputs)
    assert sorted(keys[0]) == [1, 3, 5]

    literal = step("create", "mask", dtype="bool", shape=[6], int_values=[1, 1, 1, 1, 0, 0])
    mixed = [*own, step("logical_and", "both", a="own", b="mask"), search(docs, where="both")]
    for steps, wanted in [
        ([search(docs, where="mask")], [0, 1, 2, 3]),
        (mixed, [1, 3]),
        ([literal, *mixed], [1, 3]),
        ([step("reshape", "mask", input="mask", shape=[-1]), *mixed], [1, 3]),
    ]:
        with refused("INVALID_PROGRAM", naming="if_version"):
            docs.caller.fetch(steps, inputs)
        keys, _ = docs.caller.fetch(steps, inputs, if_version={docs.name: version})
        assert sorted(keys[0]) == wanted
    docs.upsert(**ROW)
    with refused("VERSION_MISMATCH", "ABORTED"):
        docs.caller.fetch(mixed, inputs, if_version={docs.name: version})


def test_k_may_be_computed_and_a_column_may_be_read_in_pages(docs):
    fill(docs)
    docs.delete([2])
    keys, _ = docs.caller.fetch([search(docs, k=None, dynamic_k="k")], dict(q=vectors(2, 4), k=3))
    assert keys.shape == (2, 3)
    for start, stop, wanted in [(1, 3, [1, 3]), (4, 99, [5]), (9, None, []), (3, 1, [])]:
        page = step("table_column", "y", table=docs.name, column="key", start=start, stop=stop)
        assert docs.caller.fetch([page])[0].tolist() == wanted


def test_runs_that_read_and_write_a_table_lose_no_update_beside_plain_writers(docs):
    docs.upsert(**ROW | dict(team=0))
    increment = [
        step("table_get", "old", table=docs.name, keys="key", columns=["team"]),
        step("add", "team", a="old", b_int_value=1),
        upsert(docs.name),
    ]

    def work(worker):
        for nth in range(25):
            if worker % 2:
                docs.caller.run(increment, ROW)
            else:
                docs.upsert(**ROW | dict(key=100 * (worker + 1) + nth))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (docs.get([1])["team"][0], docs.handle().row_count) == (100, 101)


def test_a_shared_program_may_not_name_a_sessions_table(session):
    Rows.create(session, "own")
    steps = [step("table_count", "n", table="own")]
    with refused("INVALID_PROGRAM", naming='"own"'):
        session.call("RegisterProgram", name="shared/count", steps=steps, results=["n"])


def test_every_write_to_a_shared_table_and_a_backup_need_the_write_role(start, tmp_path):
    (tmp_path / "tokens").write_text(f"a write {'w' * 32}\nb read {'r' * 32}\n")
    writer = start(f"--token-file={tmp_path / 'tokens'}")
    writer.metadata = [("authorization", f"Bearer {'w' * 32}")]
    Rows.create(writer, "shared/t", column("n", "i64")).upsert(key=1, n=1)
    delete = step("table_delete", [], table="shared/t", keys="keys")
    writer.call("RegisterProgram", name="shared/drop", parameters=["keys"], steps=[delete])
    with connect(writer.server.address) as reader:
        reader.metadata = [("authorization", f"Bearer {'r' * 32}")]
        table = Rows(reader, "shared/t")
        for attempt in [
            lambda: table.upsert(key=2, n=2),
            lambda: table.delete([1]),
            lambda: reader.run(inputs=dict(keys=[1]), program="shared/drop"),
            lambda: Rows.create(reader, "shared/u"),
            lambda: list(reader.call("Backup")),
        ]:
            with refused("ROLE_MISSING", "PERMISSION_DENIED"):
                attempt()
        assert table.get([1])["n"] == [1]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (dict(column="team"), "INVALID_DTYPE"),
        (dict(column="none"), "INVALID_ATTRIBUTE"),
        (dict(k=-1), "INVALID_ATTRIBUTE"),
        (dict(approximate=True), "INVALID_ATTRIBUTE"),
        (dict(queries="short"), "INVALID_SHAPE"),
        (dict(queries="whole"), "INVALID_DTYPE"),
        (dict(queries="nan"), "INVALID_DATA"),
    ],
)
def test_a_search_that_makes_no_sense_names_its_step(docs, fields, reason):
    fill(docs)
    q = vectors(1, 4)
    inputs = dict(q=q, short=q[:, :3], whole=encode(np.int64([[1] * 4])), nan=q * np.nan)
    with refused(reason, naming="step 0 (table_search)"):
        docs.caller.fetch([search(docs, **fields)], inputs)
