"""docs/ops.md gives each op the fields of the proto, and the dtypes that the suite holds it to."""

import re

from conformance import dtypes
from conformance.test_ops import MESSAGES, OPS
from serving import ROOT

GROUPS = {
    "floats": dtypes.FLOATS,
    "numbers": dtypes.NUMBERS,
    "plain": dtypes.PLAIN,
    "any": dtypes.ADDRESSABLE,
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
