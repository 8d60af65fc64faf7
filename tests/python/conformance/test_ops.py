"""Every op of the proto, on every dtype, layout and instruction set, against its reference."""

import importlib
import pathlib

import numpy as np
import pytest
from conformance import runner
from conformance.draw import Draw
from conformance.dtypes import ADDRESSABLE
from conformance.table import OPS, Refusal, bad_dtype
from tenside.v1 import step_pb2

for path in sorted((pathlib.Path(__file__).parent / "families").glob("*.py")):
    importlib.import_module(f"conformance.families.{path.stem}")

FIELDS = step_pb2.Step.DESCRIPTOR.oneofs_by_name["op"].fields
# test_tables.py covers these ops.
TABLE_MESSAGES = {op.name: op.message_type for op in FIELDS if op.name.startswith("table_")}
MESSAGES = {op.name: op.message_type for op in FIELDS if op.name not in TABLE_MESSAGES}
SHOWN = 12


def cases_for(op, only):
    """An op that takes none of the dtypes in `only` runs on the first that it takes."""
    chosen = [dtype for dtype in op.dtypes if not only or dtype in only.split(",")]
    for dtype in chosen or op.dtypes[:1]:
        yield from op.cases(Draw(dtype, op.name))
    for dtype in ADDRESSABLE:
        if dtype not in op.dtypes:
            yield bad_dtype(**next(op.cases(Draw(dtype, op.name))))
    if "string" not in op.dtypes:
        yield from cases_with_strings(op)


def cases_with_strings(op):
    """The op's first case, with strings for each operand, for all of them, and for its dtype."""
    fields, draw = next(op.cases(Draw(op.dtypes[0], op.name))), Draw("string", op.name)
    count = len(runner.operands_of(fields))
    for chosen in range(count + (count > 1)):

        def replace(number, array, chosen=chosen):
            return draw(*array.shape) if chosen in (number, count) else array

        yield bad_dtype(**runner.map_operands(fields, replace))
    if "dtype" in MESSAGES[op.name].fields_by_name:
        yield bad_dtype(**dict(fields, dtype="string"))


def is_dynamic(field):
    """test_dynamic_fields.py covers these fields."""
    return field.name.startswith("dynamic_")


def features_of(message):
    """What the cases of an op must touch between them."""
    fields = [field for field in message.fields if not is_dynamic(field)]
    enums = [field.enum_type for field in fields if field.enum_type]
    choices = {value.name for enum in enums if enum.name != "Dtype" for value in enum.values[1:]}
    has_operands = any(field.type == field.TYPE_STRING for field in fields)
    shapes = {"an empty tensor", "rank 0"} if has_operands else {"an empty tensor"}
    return {field.name for field in fields} | choices | shapes


def features_in(fields, results):
    """A refused case has no results, and shows only that its shapes were thought of."""
    arrays = runner.operands_of(fields) + results
    found = {"an empty tensor" for array in arrays if np.size(array) == 0}
    found |= {"rank 0" for array in arrays if np.ndim(array) == 0}
    if results:
        found |= set(fields) | {value for value in fields.values() if isinstance(value, str)}
    return found


@pytest.mark.parametrize("name", MESSAGES)
def test_op_agrees_with_its_reference(name, op, servers, pytestconfig):
    failures, missing = [], features_of(MESSAGES[name])
    for number, case in enumerate(cases_for(op, pytestconfig.getoption("--dtypes"))):
        fields = case.fields if isinstance(case, Refusal) else case
        try:
            if isinstance(case, Refusal):
                missing -= features_in(fields, [])
                runner.check_refusal(servers, op, case)
            else:
                program = runner.program_for(op, case, number)
                missing -= features_in(fields, [e.wanted for e in program.expectations.values()])
                runner.check_case(servers, program)
        except AssertionError as error:
            failures.append(f"{runner.describe(fields)}\n    {error}")
    if failures:
        heading = f"{len(failures)} of {number + 1} cases of {name} fail"
        pytest.fail("\n".join([heading, *failures[:SHOWN]]), pytrace=False)
    assert not missing, f"no case of {name} has {sorted(missing)}"


def test_the_table_has_no_op_that_the_proto_lacks():
    assert set(OPS) <= set(MESSAGES)


def test_the_device_reports_every_op_that_it_runs(servers, device):
    [info] = [each for each in servers.first.call("GetServerInfo").devices if each.name == device]
    assert sorted(info.ops) == sorted([*MESSAGES, *TABLE_MESSAGES])
