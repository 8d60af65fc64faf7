"""A traced size acts as the same Python number does outside a program."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, refused

DTYPES = ["bool", "u8", "i8", "i16", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"]
BINARY = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "maximum"),
    *("minimum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "fmod", "atan2", "bitwise_and", "bitwise_or"),
    *("bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
]
USES = {
    **{name: lambda x, n, name=name: getattr(ts, name)(x, n) for name in BINARY},
    "reflected": lambda x, n: n // x,
    "where": lambda x, n: ts.where(x > 0, n, x),
    "clip": lambda x, n: ts.clip(x, 1, n),
    "clip between sizes": lambda x, n: ts.clip(x, n // 2, n),
    "negative": lambda x, n: x + (2 - n),
    "fraction": lambda x, n: x * (n / 2),
    "root": lambda x, n: x * n**-0.5,
    "tiny": lambda x, n: ts.logical_and(x, n**-3),
    "past a double's integers": lambda x, n: x + (n * 2**40 + 1),
    "arange": lambda x, n: ts.arange(n, dtype=x.dtype),
    "arange down": lambda x, n: ts.arange(1, 1 - n, -1, dtype=x.dtype),
}


def axis_of(s, length):
    return ts.broadcast_to(s.upload(np.uint8(0)), [length])


def outcome(function, *args):
    try:
        result = function(*args)
    except ts.InvalidArgument:
        return "refused"
    result = result.numpy() if isinstance(result, ts.Tensor) else result
    return result.dtype, result.shape, result.tobytes()


@pytest.mark.parametrize("label", USES)
def test_every_dtype_gets_the_eager_answer_or_the_eager_refusal(s, label):
    use = USES[label]
    program = s.program(lambda x, axis: use(x, axis.shape[0]))
    axes = {n: axis_of(s, n) for n in (1, 6, 257, 2049, 70_000)}
    for dtype in DTYPES[label.startswith("arange") :]:
        x = s.upload(np.float32([0, 0.001, 1, 3, 100, 256, 2048])).astype(dtype)
        for n, axis in axes.items():
            assert outcome(program, x, axis) == outcome(use, x, n), (dtype, n)


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_a_half_is_divided_by_a_size_that_it_cannot_hold(s, kind):
    x = np.zeros(70_000, kind)
    x[0] = 32_768
    mean = s.program(lambda x: ts.sum(x) / x.shape[0])
    assert_same(mean(x), kind(32_768 / 70_000))


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x: x * x.shape[0], "300"),
        (lambda x: x < x.shape[0] - 301, "-1"),
        (lambda x: x * (x.shape[0] / 200), "1.5"),
        (lambda x: ts.arange(x.shape[0], dtype="u8"), "2[5-9][0-9]"),
        (lambda x: ts.arange(255, 257, dtype=x.dtype), "256"),
        (lambda x: ts.full(x.shape, 256, dtype=x.dtype), "256"),
        (lambda x: ts.full_like(x, 0.5, dtype=x.dtype), "0.5"),
    ],
)
def test_a_number_that_an_integer_dtype_cannot_hold_is_named(s, function, number):
    x = s.upload(np.ones(300, np.uint8))
    s.program(function, "stored")
    for call in (function, s.get_program("stored")):
        with pytest.raises(ts.InvalidArgument, match=rf"cannot hold {number}\b"):
            call(x)


@pytest.mark.parametrize(
    ("choices", "want"),
    [
        (lambda n: (n, 0), np.int64([2, 0])),
        (lambda n: (n, 1.0), np.float32([2, 1])),
        (lambda n: (n, 1 / n), np.float32([2, 0.5])),
    ],
)
def test_sizes_and_numbers_alone_give_i64_or_f32(s, choices, want):
    program = s.program(lambda mask: ts.where(mask, *choices(mask.shape[0])))
    assert_same(program([True, False]), want)


@pytest.mark.parametrize(
    ("number", "good", "bad", "cause"),
    [
        (lambda n: 6 // n, 4, 0, "divides by zero"),
        (lambda n: 6 % n, 4, 0, "divides by zero"),
        (lambda n: 6 / n, 4, 0, "divides by zero"),
        (lambda n: n**-1, 4, 0, "divides by zero"),
        (lambda n: (n - 1) ** 0.5, 5, 0, "no finite real result"),
        (lambda n: n**3, 2**20, 2**21, "overflows i64"),
        (lambda n: 1 << n, 62, 63, "overflows i64"),
        (lambda n: 8 >> (n - 1), 3, 0, "negative count"),
        (lambda n: 2**n, 62, 64, "overflows i64"),
        (lambda n: n * 2**61 + 2**61, 2, 3, "overflows i64"),
    ],
)
def test_arithmetic_that_has_no_answer_fails_the_run(s, number, good, bad, cause):
    program = s.program(lambda x, axis: x + number(axis.shape[0]))
    assert program(np.float64(0), axis_of(s, good)) == number(good)
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", cause):
        program(np.float64(0), axis_of(s, bad))


def test_a_size_times_infinity_is_infinite(s):
    assert s.program(lambda x: x - x.shape[0] * math.inf)([1.0]) == -math.inf


def test_a_size_over_zero_raises_at_its_line(s):
    with pytest.raises(ZeroDivisionError):
        s.program(lambda x: x + x.shape[0] // 0)


def test_arithmetic_on_sizes_is_pythons(s):
    numbers = [-7, -2, -1, 1, 2, 5, -2.5, 0.25, 3.0]
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        function = getattr(operator, name)
        pairs = [(a, b) for a in numbers for b in numbers if not isinstance(a**b, complex)]

        def each(x, function=function, pairs=pairs):
            return [x + function(x.shape[0] * a, b) for a, b in pairs]

        got = s.program(each)(np.zeros(1))
        assert [value.item() for value in got] == [function(a, b) for a, b in pairs], name


def test_the_bits_of_sizes_are_pythons(s):
    def bits(n):
        return [n & 6, 6 & -n, n | 8, 8 | n, n ^ 3, 3 ^ n, ~n, n << 2, 3 << n, -n >> 1, 99 >> n]

    got = s.program(lambda x: [x[0] + each for each in bits(x.shape[0])])(np.zeros(5, int))
    assert [value.item() for value in got] == bits(5)


def test_a_size_costs_no_kernel(s):
    x = np.ones((1000, 64), np.float32)
    scaled = s.program(lambda x: x * (x.shape[-1] + 1) ** -0.5)
    assert scaled.dry_run(x).peak_bytes == s.program(lambda x: x * 0.5).dry_run(x).peak_bytes
