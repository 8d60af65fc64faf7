"""A traced step is labelled with the file and line that recorded it."""

import json
import sys

import pytest
import tenside as ts
from client.checks import normal


def place(lines_below=0):
    return f"test_labels.py:{sys._getframe(1).f_lineno + lines_below}"


def message_of(program, *args):
    with pytest.raises(ts.InvalidArgument) as caught:
        program(*args)
    return str(caught.value)


def test_each_step_has_the_users_line(s):
    def function(x):
        y = ts.nn.softmax(x, dim=0)
        return x, y * [2.0]

    program = s.program(function)
    labels = [step.label for step in program.time_steps(normal(2))]
    assert labels == [place(-5), place(-4), place(-4), place(-2), place(-2)]
    assert [step["label"] for step in json.loads(program.to_json())["steps"]] == labels


def test_an_eager_step_has_none(s, runs):
    s.upload(normal(2))[1:]
    assert {step.label for request in runs for step in request.steps} == {""}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/someone/model.py", "model.py"),
        ("C:\\Users\\someone\\model.py", "model.py"),
        ("%odd\udcff.py", "%odd?.py"),
        ("/long/a" + "é" * 2000, "a" + "é" * 499),
    ],
    ids=["posix", "windows", "odd", "long"],
)
def test_a_label_has_only_a_short_base_name(s, path, name):
    program = s.program(eval(compile("lambda x: -x", path, "eval")))
    assert [step["label"] for step in json.loads(program.to_json())["steps"]] == [f"{name}:1"]


@pytest.mark.parametrize("function", [lambda x: x @ x, lambda x: x[7], lambda x: x[x > 0]])
def test_an_error_shows_each_label_once(s, function):
    line = f"test_labels.py:{function.__code__.co_firstlineno}"
    inner = s.program(function)
    assert message_of(inner, normal(2, 3)).count(line) == 1
    outer = s.program(lambda x: inner(-x))
    message = message_of(outer, normal(2, 3))
    assert (message.count(line), message.count(place(-2))) == (1, 1)


def test_an_index_error_in_a_callee_is_explained(s):
    inner = s.program(lambda x: x[7])
    outer = s.program(lambda x: inner(x[0]))
    where = f"(at {place(-2)}, called from {place(-1)})"
    assert message_of(outer, normal(2, 3)) == (
        f"index 7 is out of range for axis 0, of size 3 {where}"
    )
