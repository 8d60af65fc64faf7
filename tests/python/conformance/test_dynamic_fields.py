"""A `dynamic_` field gives what its fixed twin gives, from a size or from a tensor.

The cases are those of the op's own table, with their numbers moved to the dynamic fields.
"""

import numpy as np
import pytest
import wire
from conformance import layouts, runner
from conformance.draw import Draw
from conformance.table import OPS, Refusal
from conformance.test_ops import MESSAGES, is_dynamic


def dynamic_fields_of(message):
    """The names of a message's dynamic fields, and of those in the messages that it holds."""
    names = set()
    for field in message.fields:
        if is_dynamic(field):
            names.add(field.name)
        elif field.message_type:
            names |= dynamic_fields_of(field.message_type)
    return names


def add_tensor(request, name, number):
    request.inputs[name].CopyFrom(wire.encode(np.int64([number])))


def add_size(request, name, number):
    request.inputs[name].CopyFrom(wire.encode(np.empty(0, np.float32)))
    request.steps.append(wire.step("size_of", name, input=name))
    request.steps.append(wire.step("add", name, a=name, b_int_value=number))


class Rewriter:
    """Moves numbers to dynamic fields. `define` adds a number to the request under a name."""

    def __init__(self, request, define):
        self.request = request
        self.define = define
        self.used = set()
        self.count = 0

    def name_for(self, number):
        self.count += 1
        self.define(self.request, f"size {self.count}", number)
        return f"size {self.count}"

    def rewrite(self, message, fields):
        rewritten = {}
        for name, value in fields.items():
            twin = f"dynamic_{name.removeprefix('int_')}"
            if twin in message.fields_by_name and isinstance(value, int):
                rewritten[twin] = self.name_for(value)
            elif twin in message.fields_by_name and isinstance(value, tuple | list) and value:
                # Every other size stays a number, since one list may have both kinds.
                rewritten[twin] = [
                    dict(value=size) if index % 2 else dict(name=self.name_for(size))
                    for index, size in enumerate(value)
                ]
            elif name in ("ranges", "borders"):
                inner = message.fields_by_name[name].message_type
                rewritten[name] = [self.rewrite(inner, item) for item in value]
            else:
                rewritten[name] = value
        self.used |= rewritten.keys() - fields.keys()
        return rewritten


@pytest.mark.parametrize("define", [add_size, add_tensor])
@pytest.mark.parametrize("name", [name for name in MESSAGES if dynamic_fields_of(MESSAGES[name])])
def test_dynamic_fields_agree_with_the_reference(name, op, define, servers):
    failures, missing = [], dynamic_fields_of(MESSAGES[name])
    for case in op.cases(Draw("f32" if "f32" in op.dtypes else op.dtypes[0], name)):
        is_refused = isinstance(case, Refusal)
        fields = dict(case.fields if is_refused else case)
        arrangement = fields.pop("layouts", None) or [layouts.contiguous]
        program = runner.Program(op)
        rewriter = Rewriter(program.request, define)
        dynamic = rewriter.rewrite(MESSAGES[name], fields)
        if not rewriter.used:
            continue
        try:
            if is_refused:
                program.add("refused", dynamic, arrangement)
                runner.check_refused(servers, program, case.reason)
            else:
                program.add("dynamic", dynamic, arrangement, runner.expectations_of(op, fields))
                runner.check_case(servers, program)
                missing -= rewriter.used
        except AssertionError as error:
            failures.append(f"{runner.describe(fields)}\n    {error}")
    assert not failures, "\n".join(failures)
    assert not missing, f"no case of {name} has {sorted(missing)}"


@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("reshape", dict(input="x", shape=[1], dynamic_shape=[dict(name="x")])),
        ("reshape", dict(input="x", dynamic_shape=[{}])),
        ("top_k", dict(input="x", k=1, dynamic_k="x")),
        ("slice", dict(input="x", ranges=[dict(stop=0, dynamic_stop="x")])),
    ],
)
def test_a_size_that_is_given_twice_or_not_at_all_is_refused(servers, op, fields):
    outputs = ["y", "z"][: OPS[op].outputs]
    with wire.refused("INVALID_ATTRIBUTE", naming="dynamic_"):
        servers.first.fetch([wire.step(op, outputs, **fields)], {"x": np.int64([1])})
