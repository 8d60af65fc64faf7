"""The steps on tables, on every dtype and layout. They have state, so they are tested together."""

import numpy as np
import pytest
import wire
from conformance import layouts
from conformance.draw import Draw
from conformance.dtypes import FLOATS, MOVABLE, is_float, wide
from conformance.expectations import Bits, Close
from conformance.test_ops import TABLE_MESSAGES
from tenside.v1 import table_pb2

LAYOUTS = [layouts.contiguous, *layouts.STRIDED]
KEYS = np.arange(67) * 3 - 20


class Table:
    """A table named "t", whose one column is "x". `sent` has the fields that its steps have set."""

    def __init__(self, session, dtype, shape, index=None):
        self.session, self.sent = session, set()
        column = dict(name="x", dtype=wire.dtype_code(dtype), shape=shape, index=index)
        request = table_pb2.CreateTableRequest(name="t", columns=[column], replace=True)
        session.stub.CreateTable(request, metadata=session.metadata)

    def run(self, op, count, layout=layouts.contiguous, **fields):
        """Runs a step with `count` outputs. Its operands are arrays, which get the layout."""
        inputs, steps = {}, []

        def place(name, value):
            if isinstance(value, dict):
                return {key: place(key, inner) for key, inner in value.items()}
            if not isinstance(value, np.ndarray):
                return value
            inputs[name], arranging = layout(name, value)
            steps.extend(arranging)
            return name

        outputs = [f"output {nth}" for nth in range(count)]
        step = wire.step(op, outputs, table="t", **place("", fields))
        self.sent |= {(op, name) for name in ("table", *fields)}
        # The version is for a filter, which comes from outside the run.
        versions = {"t": self.session.call("List", prefix="t").tables[0].version}
        return self.session.fetch([*steps, step], inputs, device="cpu", if_version=versions)

    def assert_sent_every_field_of(self, ops):
        fields = {(op, field.name) for op in ops for field in TABLE_MESSAGES[op].fields}
        assert fields <= self.sent


@pytest.fixture
def session(servers):
    with servers.first.session() as opened:
        yield opened


@pytest.mark.parametrize("dtype", MOVABLE)
def test_rows_come_back_with_their_bits(session, dtype):
    draw = Draw(dtype, "rows")
    shapes = [()] if dtype == "string" else [(), (5,), (2, 3)]
    for shape, layout in [(shape, layout) for shape in shapes for layout in LAYOUTS]:
        is_vector = len(shape) == 1 and is_float(dtype)
        values = (draw if is_vector else draw.bits)(len(KEYS), *shape)
        table = Table(session, dtype, shape)
        table.run("table_upsert", 0, layout, columns={"key": KEYS[:40], "x": values[::-1][:40]})
        table.run("table_upsert", 0, layout, columns={"key": KEYS, "x": values})
        table.run("table_delete", 0, layout, keys=np.append(KEYS[::3], 999).reshape(4, 6))
        live = np.flatnonzero(np.arange(len(KEYS)) % 3)

        Bits(np.int64(len(live))).check(*table.run("table_count", 1))
        for start, stop in [(0, None), (5, 30), (7, 7), (40, 999)]:
            [got] = table.run("table_column", 1, column="x", start=start, stop=stop)
            Bits(values[live[start:stop]]).check(got)
        for rows in [live[::-1].reshape(4, 11), live[:0]]:
            got, keys = table.run("table_get", 2, layout, keys=KEYS[rows], columns=["x", "key"])
            Bits(values[rows]).check(got)
            Bits(KEYS[rows]).check(keys)
        [got] = table.run("table_get", 1, layout, keys=KEYS, columns=["x"], skip_missing=True)
        Bits(values[live]).check(got)
        table.assert_sent_every_field_of(TABLE_MESSAGES.keys() - {"table_search"})


def scores_of(metric, queries, vectors):
    if metric == "METRIC_L2":
        return np.linalg.norm(queries[:, None] - vectors, axis=2)
    if metric == "METRIC_COSINE":
        queries, vectors = (x / np.linalg.norm(x, axis=1)[:, None] for x in (queries, vectors))
    return queries @ vectors.T


@pytest.mark.parametrize("metric", table_pb2.Metric.keys())
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_search_agrees_with_its_reference(servers, dtype, metric):
    draw = Draw(dtype, metric)
    vectors, queries, mask = draw(len(KEYS), 37), draw(3, 37), draw.mask(len(KEYS), share=0.2)
    scores = scores_of(metric, wide(queries), wide(vectors))
    ranked = np.argsort(scores if metric == "METRIC_L2" else -scores)
    passing = ranked[mask[ranked]].reshape(3, -1)
    cases = [
        (dict(k=5), ranked[:, :5]),
        (dict(k=0), ranked[:, :0]),
        (dict(dynamic_k=np.array([4]), where=mask), passing[:, :4]),
        # It is asked for every row, so it can miss none.
        (dict(k=99, where=mask, approximate=True), passing),
    ]
    for caller in servers.by_name.values():
        with caller.session() as session:
            table = Table(session, dtype, [37], "COLUMN_INDEX_BITS")
            table.run("table_upsert", 0, columns={"key": KEYS, "x": vectors})
            for layout in LAYOUTS:
                for fields, rows in cases:
                    fields = dict(fields, column="x", queries=queries, metric=metric)
                    keys, found = table.run("table_search", 2, layout, **fields)
                    Bits(KEYS[rows]).check(keys)
                    Close(np.take_along_axis(scores, rows, 1), "f32").check(found)
            table.assert_sent_every_field_of(["table_search"])


@pytest.mark.parametrize(
    ("reason", "op", "count", "fields"),
    [
        ("INVALID_ATTRIBUTE", "table_column", 1, dict(column="y")),
        ("INVALID_ATTRIBUTE", "table_column", 1, dict(column="x", start=-1)),
        ("INVALID_PROGRAM", "table_count", 2, {}),
        ("INVALID_PROGRAM", "table_get", 1, dict(keys=KEYS)),
        ("INVALID_DTYPE", "table_get", 1, dict(keys=np.ones(2), columns=["x"])),
        ("INVALID_DTYPE", "table_delete", 0, dict(keys=wire.strings(["a"]))),
        ("INVALID_PROGRAM", "table_delete", 1, dict(keys=KEYS)),
        ("INVALID_ATTRIBUTE", "table_upsert", 0, dict(columns={"key": KEYS})),
        ("INVALID_SHAPE", "table_upsert", 0, dict(columns={"key": KEYS, "x": np.ones((1, 2))})),
        ("INVALID_DTYPE", "table_search", 2, dict(column="x", queries=KEYS[:2], k=1)),
        ("INVALID_SHAPE", "table_search", 2, dict(column="x", queries=np.ones(3), k=1)),
        ("INVALID_ATTRIBUTE", "table_search", 2, dict(column="x", queries=np.ones(2), k=-1)),
    ],
)
def test_a_bad_step_is_refused_and_named(session, reason, op, count, fields):
    with wire.refused(reason, naming=f"({op})"):
        Table(session, "f32", [2]).run(op, count, **fields)
