"""A call of a stored program."""

import numpy as np
from conformance.dtypes import MOVABLE
from conformance.expectations import Bits
from conformance.table import bad_program, bad_shape, cases_of
from wire import step

JOIN = "shared/conformance/join"
PROGRAM = dict(
    name=JOIN,
    parameters=["a", "b"],
    steps=[step("stack", "stacked", inputs=["a", "b"])],
    results=["stacked", "b"],
)


def call(program, arguments, results=("stacked", "b"), outputs=2):
    values = {"stacked": np.stack([arguments["a"], arguments["b"]]), "b": arguments["b"]}
    return tuple(Bits(values[name]) for name in results)


@cases_of("call", call, MOVABLE, outputs=2, programs=[PROGRAM])
def call_cases(draw):
    def join(*shape):
        return dict(program=JOIN, arguments=dict(a=draw.bits(*shape), b=draw.bits(*shape)))

    for shape in [(3, 5), (), (2, 0)]:
        yield join(*shape)
    yield dict(join(3, 5), results=("b", "stacked"))
    yield dict(join(3, 5), results=("stacked",), outputs=1)
    yield bad_shape(program=JOIN, arguments=dict(a=draw(2), b=draw(3)))
    yield bad_program(program=JOIN, arguments=dict(a=draw(2)))
    yield bad_program(program=JOIN, arguments=dict(a=draw(2), b=draw(2), c=draw(2)))
    yield bad_program(**join(2), results=("stacked", "a"))
    yield bad_program(**join(2), results=("stacked",))
    yield bad_program(**join(2), outputs=1)
    yield bad_program(arguments=dict(a=draw(2)))
