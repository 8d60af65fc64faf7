"""Ops that copy elements without changing them."""

import numpy as np
from conformance.dtypes import ADDRESSABLE, MOVABLE, PLAIN, convert, extremes, name_of
from conformance.expectations import Bits
from conformance.table import (
    bad_attribute,
    bad_device,
    bad_dtype,
    bad_program,
    bad_shape,
    cases_of,
)


@cases_of("contiguous", lambda input: Bits(input), MOVABLE)
@cases_of("copy", lambda input: Bits(input), MOVABLE)
def copy_cases(draw):
    for shape in [(3, 5), (), (2, 0), (67,), (33, 35), (2, 3, 1, 4, 5)]:
        yield dict(input=draw.bits(*shape))
    if draw.bulk:
        for shape in [(263 * draw.bulk, 269), (23_003 * draw.bulk, 3), (3, 23_003 * draw.bulk)]:
            yield dict(input=draw.bits(*shape))


@cases_of("to_device", lambda input, device: Bits(input), ADDRESSABLE)
def to_device_cases(draw):
    for shape in [(3, 5), (), (2, 0)]:
        yield dict(input=draw.bits(*shape), device="cpu")
    yield bad_device(input=draw(3), device="abacus:0")


@cases_of("concat", lambda inputs, axis=0: Bits(np.concatenate(inputs, axis)), MOVABLE)
def concat_cases(draw):
    yield dict(inputs=[draw.bits(2, 5), draw.bits(3, 5)])
    yield dict(inputs=[draw.bits(3, 1), draw.bits(3, 0), draw.bits(3, 67)], axis=-1)
    yield dict(inputs=[draw.bits(2, size, 3) for size in (1, 4, 2, 1, 3)], axis=1)
    yield dict(inputs=[draw.bits(0, 2), draw.bits(0, 3)], axis=1)
    yield dict(inputs=[draw.bits(7)])
    if draw.bulk:
        yield dict(inputs=[draw.bits(263 * draw.bulk, size) for size in (200, 1, 68)], axis=1)
        yield dict(inputs=[draw.bits(size * draw.bulk, 269) for size in (200, 63)])
    yield bad_shape(inputs=[draw(2, 5), draw(3, 4)])
    yield bad_shape(inputs=[draw(2, 5), draw(5)])
    yield bad_dtype(inputs=[draw(2), draw.mismatched(2)])
    yield bad_attribute(inputs=[draw(), draw()])
    yield bad_program(inputs=[])


@cases_of("stack", lambda inputs, axis=0: Bits(np.stack(inputs, axis)), MOVABLE)
def stack_cases(draw):
    for axis in [0, 1, 2, -1, -3]:
        yield dict(inputs=[draw.bits(4, 5) for _ in range(3)], axis=axis)
    yield dict(inputs=[draw.bits(), draw.bits()])
    yield dict(inputs=[draw.bits(0, 2), draw.bits(0, 2)], axis=1)
    if draw.bulk:
        yield dict(inputs=[draw.bits(35_003 * draw.bulk) for _ in range(2)], axis=-1)
    yield bad_shape(inputs=[draw(2, 5), draw(1, 5)])
    yield bad_dtype(inputs=[draw(2), draw.mismatched(2)])
    yield bad_attribute(inputs=[draw(2), draw(2)], axis=2)
    yield bad_program(inputs=[])


def pad(input, borders=(), mode="PAD_MODE_CONSTANT", fill=None, int_fill=0):
    widths = [(0, 0)] * input.ndim
    for border in borders:
        widths[border.get("axis", 0)] = (border.get("before", 0), border.get("after", 0))
    if not borders:
        return Bits(input)
    bits, mode = input.view(f"u{input.itemsize}"), mode.removeprefix("PAD_MODE_").lower()
    constant = convert(int_fill if fill is None else fill, name_of(input)).view(bits.dtype)
    options = dict(constant_values=constant) if mode == "constant" else {}
    return Bits(np.pad(bits, widths, mode, **options).view(input.dtype))


@cases_of("pad", pad, PLAIN)
def pad_cases(draw):
    both = [dict(axis=-1, before=2, after=4), dict(axis=1, before=3, after=1)]
    yield dict(input=draw.bits(2, 4, 5), borders=both)
    for mode in ["PAD_MODE_CONSTANT", "PAD_MODE_REFLECT", "PAD_MODE_EDGE", "PAD_MODE_WRAP"]:
        yield dict(input=draw.bits(2, 4, 5), borders=both, mode=mode)
        yield dict(input=draw.bits(67), borders=[dict(after=33)], mode=mode)
        yield dict(input=draw.bits(0, 4, 5), borders=both, mode=mode)
        if draw.dtype in ("f32", "u8"):
            yield dict(input=draw.bits(3 * draw.bulk, 151, 149), borders=both, mode=mode)
    yield dict(input=draw.bits(3), borders=[dict(before=3, after=3)], mode="PAD_MODE_WRAP")
    yield dict(input=draw.bits(1), borders=[dict(before=9, after=4)], mode="PAD_MODE_EDGE")
    yield dict(input=draw.bits(2, 4, 5), borders=both, fill=0.3 if draw.is_float else 1.0)
    greatest = min(extremes(draw.dtype)[1], 2**63 - 1)
    yield dict(input=draw.bits(2, 0, 5), borders=both, int_fill=greatest)
    yield dict(input=draw.bits())
    if draw.is_float:
        yield dict(input=draw.bits(3), borders=[dict(before=1)], fill=-0.0)
        yield dict(input=draw.bits(3), borders=[dict(before=1)], fill=-np.inf)
    else:
        yield bad_attribute(input=draw(3), borders=[dict(before=1)], fill=0.5)
    yield bad_shape(input=draw(3), borders=[dict(before=3)], mode="PAD_MODE_REFLECT")
    yield bad_shape(input=draw(3), borders=[dict(after=4)], mode="PAD_MODE_WRAP")
    yield bad_shape(input=draw(0), borders=[dict(after=1)], mode="PAD_MODE_EDGE")
    yield bad_shape(input=draw(3), borders=[dict(before=2**63 - 1, after=2**63 - 1)])
    yield bad_attribute(input=draw(3), borders=[dict(before=-1)])
    yield bad_attribute(input=draw(3), borders=[dict(before=1), dict(axis=-1, after=1)])
    yield bad_attribute(input=draw(3), borders=[dict(before=1)], mode=99)


@cases_of("tile", lambda input, repetitions=(): Bits(np.tile(input, repetitions)), ADDRESSABLE)
def tile_cases(draw):
    for repetitions in [(2, 3), (4,), (2, 1, 3), (0, 2), ()]:
        yield dict(input=draw.bits(3, 5), repetitions=repetitions)
    yield dict(input=draw.bits(), repetitions=(2, 3))
    yield dict(input=draw.bits(*[2] * 9), repetitions=(2, 1) * 4)
    if draw.bulk:
        yield dict(input=draw.bits(37, 41), repetitions=(7 * draw.bulk, 7))
    yield bad_attribute(input=draw(3), repetitions=(-1,))
    yield bad_shape(input=draw(4), repetitions=(2**62,))


def triangle(keeps):
    def reference(input, diagonal=0):
        row, column = np.indices(input.shape[-2:])
        return Bits(np.where(keeps(column - row, diagonal), input, np.zeros((), input.dtype)))

    return reference


@cases_of("tril", triangle(np.less_equal), PLAIN)
@cases_of("triu", triangle(np.greater_equal), PLAIN)
def triangle_cases(draw):
    for diagonal in [0, 2, -1, 7, -5, 2**63 - 1, -(2**63)]:
        yield dict(input=draw.bits(2, 5, 7), diagonal=diagonal)
    yield dict(input=draw.bits(35, 33))
    yield dict(input=draw.bits(0, 3))
    if draw.bulk:
        yield dict(input=draw.bits(draw.bulk, 263, 269), diagonal=1)
    yield bad_shape(input=draw(5))
    yield bad_shape(input=draw())
