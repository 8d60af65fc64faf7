"""Norms and means are right for huge, tiny and constant rows, whenever the result is representable.

The references work in long double, which has room for the square of any f64.
"""

import numpy as np
import pytest
from conformance import layouts, runner
from conformance.dtypes import FLOATS, float_info, name_of, wide
from conformance.expectations import Bits, Close
from conformance.table import Op
from wire import step

# Rows of this length are also reduced as columns, which a GPU does in segments.
USUAL_LENGTH = 67
# Threads and blocks share a row of this length.
SPLIT_LENGTH = 66_001
# On a GPU, the first three take one thread, a warp and a block.
LENGTHS = [4, USUAL_LENGTH, 1101, SPLIT_LENGTH]
ORDERS = [2.0, 1.0, 3.0, 200.0, 1e12, np.inf, 0.5, -1.0, -200.0, -np.inf]
LENGTHS_AND_ORDERS = [
    *((USUAL_LENGTH, p) for p in ORDERS),
    *((length, p) for length in LENGTHS if length != USUAL_LENGTH for p in (2.0, -3.0)),
]


def extreme_rows(draw, length, subnormal=True):
    """Rows of every size, with ordinary ones among them."""
    info = float_info(draw.dtype)
    huge = float(info.max)
    tiny = float(info.smallest_normal)
    # From where sums overflow, through where squares overflow or underflow, to the least numbers.
    sizes = [huge, huge**0.5, 1, 0.01, tiny**0.5 / 1000, tiny * 4096]
    if subnormal:
        sizes.append(tiny / 4)
    rows = []
    for size in sizes:
        rows.append(size * draw.rng.uniform(-1, 1, length))
        rows.append(size * draw.rng.uniform(0.5, 1, length))
        rows.append(np.full(length, 0.7 * size))
    noise = draw.rng.uniform(0.5, 1, length)
    for first, second in [(huge, -huge), (huge / length, 1), (sizes[4], 1), (0, sizes[4]), (0, 0)]:
        rows.append(noise * np.where(np.arange(length) < length // 2, first, second))
    for poison in [np.nan, np.inf]:
        rows.append(np.append(noise[1:] * sizes[1], poison))
    return draw.of(np.stack(rows))


def matrices(draws, length, **options):
    """One for each dtype. Only one dtype of each compute type gets the longest rows."""
    for draw in draws:
        if length < SPLIT_LENGTH or draw.dtype in ("f32", "f64"):
            yield extreme_rows(draw, length, **options)


def exact(array):
    assert np.finfo(np.longdouble).maxexp > 4 * np.finfo(np.float64).maxexp
    return wide(array).astype(np.longdouble)


def deviations(x):
    """From each row's mean. Those of a constant row are exactly 0."""
    shifted = x - x[:, :1]
    return shifted - shifted.mean(1, keepdims=True)


def norms(x, p):
    """With the last axis kept."""
    sizes = np.abs(x)
    unit = sizes.max(1, keepdims=True) if p > 0 else sizes.min(1, keepdims=True)
    if np.isinf(p):
        return unit
    # Logarithms, since a power of a long double is slow.
    total = np.exp(p * np.log(sizes / unit).astype(float)).astype(x.dtype).sum(1, keepdims=True)
    return np.where((unit == 0) | np.isinf(unit), unit, unit * total ** (1 / x.dtype.type(p)))


def check(servers, name, wanted, scale=None, arrangements=(layouts.contiguous,), **fields):
    """Holds each element to its own scale, so that a large row cannot hide a small one's error."""
    scale = None if scale is None else np.broadcast_to(scale, wanted.shape).astype(float)
    close = Close(wanted.astype(float), name_of(fields["input"]), scale, elementwise=True)
    program = runner.Program(Op(name, None, None, FLOATS))
    for layout in arrangements:
        program.add(layout.__name__, fields, [layout], [close])
    try:
        runner.check_case(servers, program)
    except AssertionError as error:
        pytest.fail(f"{runner.describe(fields)}\n    {error}", pytrace=False)


def check_reduction(servers, name, x, wanted, scale=None, **fields):
    check(servers, name, wanted, scale, input=x, axes=[1], **fields)
    if x.shape[1] == USUAL_LENGTH:
        # Twice over, there are enough columns to be crossed side by side.
        scale = None if scale is None else np.tile(scale, 2)
        check(servers, name, np.tile(wanted, 2), scale, input=np.tile(x.T, 2), axes=[0], **fields)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_row_norm(servers, float_draws, name, length):
    is_short = length < SPLIT_LENGTH
    arrangements = [layouts.contiguous, layouts.temporary] if is_short else [layouts.temporary]
    for x in matrices(float_draws, length):
        centred = deviations(exact(x)) if name == "layer_norm" else exact(x)
        mean_square = np.mean(centred**2, 1, keepdims=True)
        for eps in [1e-5, 0.0, 1e-60, 1e-300, 1e80] if is_short else [1e-5]:
            wanted = centred / np.sqrt(mean_square + eps)
            scale = np.fmax.reduce(np.abs(wanted), 1, keepdims=True)
            check(servers, name, wanted, scale, arrangements, input=x, eps=eps)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "normalize"])
def test_an_extreme_row_changes_no_bit_of_its_neighbours(servers, float_draws, name):
    for draw in float_draws:
        calm = draw(16, 67)
        mixed = calm.copy()
        mixed[1::2] = extreme_rows(draw, 67)[:8]
        for caller in servers.by_name.values():
            steps = [step(name, "y", input="x")]
            [alone] = caller.fetch(steps, {"x": calm})
            [beside] = caller.fetch(steps, {"x": mixed})
            Bits(alone[::2]).check(beside[::2])


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_a_sum(servers, float_draws, name, length):
    function = getattr(np, name)
    # wgpu may add subnormals as zeros.
    for x in matrices(float_draws, length, subnormal=False):
        scale = np.minimum(function(np.abs(exact(x)), 1), np.finfo(float).max)
        check_reduction(servers, name, x, function(exact(x), 1), scale)


@pytest.mark.parametrize("length", LENGTHS)
def test_a_variance(servers, float_draws, length):
    for x in matrices(float_draws, length):
        check_reduction(servers, "var", x, np.mean(deviations(exact(x)) ** 2, 1))


@pytest.mark.parametrize(("length", "p"), LENGTHS_AND_ORDERS)
def test_a_vector_norm(servers, float_draws, length, p):
    for x in matrices(float_draws, length):
        check_reduction(servers, "vector_norm", x, norms(exact(x), p)[:, 0], p=p)


@pytest.mark.parametrize(("length", "p"), LENGTHS_AND_ORDERS)
def test_normalize(servers, float_draws, length, p):
    for x in matrices(float_draws, length):
        norm = norms(exact(x), p)
        for eps in [0.0, 1e-12, 1e-60] if length < SPLIT_LENGTH else [0.0]:
            check(servers, "normalize", exact(x) / np.maximum(norm, eps), input=x, p=p, eps=eps)


def test_an_average_pool(servers, float_draws):
    for draw in float_draws:
        x = extreme_rows(draw, 12, subnormal=False)
        windows = exact(x).reshape(1, -1, 2, 2, 3)
        check(
            servers,
            "avg_pool2d",
            windows.mean((2, 4))[:, :, None],
            np.abs(windows).mean((2, 4))[:, :, None],
            input=x.reshape(1, -1, 2, 6),
            kernel_size=[2, 3],
        )
