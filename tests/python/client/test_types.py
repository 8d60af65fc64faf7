"""A program's parameters may declare their dtypes and shapes."""

import json
from typing import Annotated

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from google.protobuf import json_format
from tenside.v1 import service_pb2


@pytest.mark.parametrize(
    ("declared", "shown", "fits", "misfits"),
    [
        ("f32[2, n]", "f32[2, n]", [(2, 0), (2, 5)], [(3, 5), (2,)]),
        (" float32 [n,n] ", "f32[n, n]", [(3, 3)], [(3, 4)]),
        ("f32[?, ?, 0]", "f32[?, ?, 0]", [(1, 2, 0)], [(1, 2, 3)]),
        ("f32[]", "f32[]", [()], [(1,)]),
        ("f32", "f32", [(), (2, 3)], []),
        (np.float32, "f32", [(2,)], []),
        ("[n]", "[n]", [(2,)], [()]),
        ("?", "?", [(), (2,)], []),
    ],
)
def test_a_type_is_shown_and_checked(s, declared, shown, fits, misfits):
    traced = s.program(lambda x, y: y, "typed", types={"x": declared})
    for program in (traced, s.get_program("typed")):
        assert program.types == {"x": shown}
        assert repr(program) == f"<tenside.Program 'typed': (x: {shown}, y) -> (result)>"
        for shape in fits:
            assert program(normal(*shape), 1) == 1
        for shape in misfits:
            with refused(ts.InvalidArgument, "INVALID_SHAPE", 'parameter "x"'):
                program(normal(*shape), 1)


def test_an_argument_that_does_not_fit_is_named(s):
    types = dict.fromkeys(["ids", "mask"], "i64[batch, length]")
    program = s.program(lambda ids, *, mask: ids * mask, types=types)
    ids = np.ones((2, 3), np.int64)
    with refused(ts.InvalidArgument, "INVALID_DTYPE", '"ids" takes i64'):
        program(np.int32(ids), mask=ids)
    with refused(ts.InvalidArgument, "INVALID_SHAPE", '"mask" takes.*batch is 2 in "ids"'):
        program(ids, mask=s.upload(ids[:1]))


def test_python_numbers_take_the_declared_dtype(s):
    program = s.program(lambda a, b: (a, b), types={"a": "u8[n]", "b": "f64"})
    outer = s.program(lambda: program([1, 2], 0.1))
    assert_same([program([1, 2], 0.1), outer()], [(np.uint8([1, 2]), np.float64(0.1))] * 2)
    with refused(ts.InvalidArgument, "INVALID_DATA", "parameter 'a': u8 cannot hold 256"):
        program([256], 1)
    with refused(ts.InvalidArgument, "INVALID_DTYPE", 'parameter "mask"'):
        s.program(lambda mask: mask, types={"mask": "bool"})([2])


def test_a_trace_knows_what_is_declared(s):
    def function(x):
        batch, channels = x.shape
        assert (x.ndim, channels, x.dtype) == (2, 3, "f16")
        return ts.reshape(x, (channels, batch)), ts.ones(x.shape, dtype=x.dtype)

    x = np.float16(normal(5, 3))
    program = s.program(function, types={"x": "f16[?, 3]"})
    assert_same(program(x), [x.reshape(3, 5), np.ones_like(x)])


SOURCE = """
def function(a: "i64[n]", b: Annotated[ts.Tensor, "a note", "f32"], c: "ts.Tensor", d: ts.Tensor,
             e: "u8", f: "f32" = 1):
    return a
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_annotations_declare_types_unless_types_overrides_them(s, header):
    names = {"ts": ts, "Annotated": Annotated}
    exec(header + SOURCE, names)
    program = s.program(names["function"], types={"e": "i8[]"})
    assert program.types == {"a": "i64[n]", "b": "f32", "e": "i8[]"}


@pytest.mark.parametrize(
    "declared", ["", "f32[", "f32[n] x", "f32[n,]", "f32[-1]", "f32[n + 1]", f"f32[{2**63}]"]
)
def test_a_malformed_type_is_refused(s, declared):
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", "the type of 'x'"):
        s.program(lambda x: x, types={"x": declared})


def test_a_type_needs_a_known_dtype_and_a_parameter(s):
    def misspelt(x: Annotated[ts.Tensor, "f33[n]"]):
        return x

    with refused(ts.InvalidArgument, "INVALID_DTYPE", "the type of 'x': there is no dtype 'f33'"):
        s.program(misspelt)
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", r"'y' has a type.*are \(x\)"):
        s.program(lambda x: x, types={"y": "f32"})


def test_a_type_hides_no_tensor_of_the_same_name(s):
    s["n"], s["x"] = [10], [100]
    program = s.program(lambda x: {"n": x + s["n"] + s["x"]}, types={"x": "i64[n]"})
    assert program(x=[1, 2])["n"].tolist() == [111, 112]
    assert program.types == {"x_": "i64[n_]"}


def test_a_program_follows_its_name_to_new_types(s):
    program = s.program(lambda x: x, "typed", types={"x": "f32"})
    s.program(lambda x: x, "typed", types={"x": "i8[n]"})
    assert_same(program([1]), np.int8([1]))
    assert program.types == {"x": "i8[n]"}


def test_an_exported_program_keeps_its_types(s):
    types = {"a": "f32[n, ?, 3]", "b": "i8"}
    exported = json.loads(s.program(lambda a, b: a, types=types).to_json(name="copy"))
    assert exported["parameter_types"]["a"]["shape"] == [{"name": "n"}, {}, {"value": "3"}]
    request = json_format.ParseDict(exported, service_pb2.RegisterProgramRequest())
    s._core.call("RegisterProgram", request)
    assert s.get_program("copy").types == types


def test_a_program_that_can_never_run_is_not_stored(s):
    with refused(ts.IndexOutOfRange, "INDEX_OUT_OF_RANGE", "index 5 is out of range"):
        s.program(lambda x: x[5], "never", types={"x": "f32[2]"})
    assert "never" not in s
