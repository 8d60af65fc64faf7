"""docs/ops.md gives each op the fields of the proto, and the dtypes that the suite holds it to."""

import json
import re

import numpy as np
from conformance import dtypes
from conformance.test_ops import MESSAGES, OPS, TABLE_MESSAGES
from google.protobuf import json_format
from pages import blocks
from serving import ROOT
from tenside.v1 import step_pb2

GROUPS = {
    "floats": dtypes.FLOATS,
    "integers": dtypes.INTEGERS,
    "bits": dtypes.BITS,
    "all floats": dtypes.FLOATS + dtypes.BYTE_FLOATS,
    "numbers": dtypes.NUMBERS,
    "plain": dtypes.PLAIN,
    "any": dtypes.ADDRESSABLE,
    "strings": dtypes.STRINGS,
    "plain, strings": dtypes.PLAIN + dtypes.STRINGS,
    "any, strings": dtypes.MOVABLE,
}


def test_the_manual_has_each_op_once_with_its_fields_and_dtypes():
    page = (ROOT / "docs/ops.md").read_text()
    rows = re.findall(rf"^\| (`.*?) \| (`.*?) \| ({'|'.join(GROUPS)}) \|", page, re.M)
    listed = [
        (op, re.findall(r"\w+", fields), set(GROUPS[group]))
        for ops, fields, group in rows
        for op in re.findall(r"\w+", ops)
    ]
    wanted = [
        (op, [field.name for field in message.fields], set(OPS[op].dtypes))
        for op, message in MESSAGES.items()
    ]
    assert sorted(listed) == sorted(wanted)


def test_the_manual_has_each_op_on_tables_with_its_fields():
    rows = re.findall(r"^\| `(table_\w+)` \| (`.*?) \|", (ROOT / "docs/ops.md").read_text(), re.M)
    listed = [(op, re.findall(r"\w+", fields)) for op, fields in rows]
    assert listed == [(op, [x.name for x in each.fields]) for op, each in TABLE_MESSAGES.items()]


def test_the_manuals_steps_with_sizes_run(servers):
    [(_, text)] = blocks("docs/ops.md", "json")
    steps = [json_format.ParseDict(step, step_pb2.Step()) for step in json.loads(text)]
    [y] = servers.first.fetch(steps, {"x": np.arange(12)})
    assert y.tolist() == [[0, 1, 2], [3, 4, 5]]
