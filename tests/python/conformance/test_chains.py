"""Seeded random chains of views, casts and products agree with NumPy, and repeat bit for bit."""

import numpy as np
import pytest
from conformance.dtypes import NUMBERS, convert, is_float, name_of
from conformance.expectations import Exact
from wire import step


def transpose(random, x):
    axes = random.permutation(x.ndim).tolist()
    return dict(axes=axes), x.transpose(axes)


def slice_(random, x):
    axis = int(random.integers(x.ndim))
    start, stop = (None if random.random() < 0.6 else int(random.integers(-9, 9)) for _ in "ab")
    stride = int(random.choice([-3, -1, 1, 2]))
    part = x[(slice(None),) * axis + (slice(start, stop, stride),)]
    return dict(ranges=[dict(axis=axis, start=start, stop=stop, step=stride)]), part


def reshape(random, x):
    shape, left = [], x.size
    for _ in range(random.integers(4) if left else 0):
        shape.append(int(random.choice([n for n in range(1, min(left, 50) + 1) if left % n == 0])))
        left //= shape[-1]
    return dict(shape=[*shape, left]), x.reshape(*shape, left)


def broadcast_to(random, x):
    shape = [2] * (x.ndim < 4) + [3 if n == 1 else n for n in x.shape]
    return dict(shape=shape), np.broadcast_to(x, shape)


def expand_dims(random, x):
    axis = int(random.integers(x.ndim + 1))
    return dict(axes=[axis]), np.expand_dims(x, axis)


def contiguous(random, x):
    return {}, x


def to_dtype(random, x):
    dtype = str(random.choice(NUMBERS))
    return dict(dtype=dtype), convert(x, dtype)


LINKS = [
    transpose,
    transpose,
    slice_,
    slice_,
    reshape,
    broadcast_to,
    expand_dims,
    contiguous,
    to_dtype,
]


def product(random, x, name, inputs):
    """Whole numbers this small multiply exactly, in any order. Others wrap or are left alone."""
    wide = np.float64 if is_float(name_of(x)) else np.uint64
    if wide is np.float64 and not np.abs(x.astype(wide)).sum() < 2**20:
        return [], x
    weights = convert(random.integers(0, 3, (int(random.integers(1, 40)), x.shape[-1])), name_of(x))
    inputs[name] = weights
    result = convert(x.astype(wide) @ weights.T.astype(wide), name_of(x))
    return [step("matmul", "x", a="x", b=name, transpose_b=True, dtype=name_of(x))], result


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_agree_with_numpy(servers, seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        shape = random.choice([1, 2, 3, 6, 8, 17, 36], random.integers(1, 4))
        x = convert(random.integers(-4, 5, shape), str(random.choice(NUMBERS)))
        inputs, steps = {"x": x}, []
        for number in range(random.integers(1, 10)):
            if x.size > 50_000:
                break
            if random.random() < 0.25:
                more, x = product(random, x, f"w{number}", inputs)
            else:
                link = LINKS[random.integers(len(LINKS))]
                fields, x = link(random, x)
                more = [step(link.__name__.rstrip("_"), "x", input="x", **fields)]
            steps += more
        for caller in servers.by_name.values():
            [got] = caller.fetch(steps, inputs, ["x"], max_fetch_bytes=64 << 20)
            Exact(np.asarray(x), signed_zeros=False).check(got)


def test_the_same_request_gives_the_same_bits_cold_warm_and_after_memory_pressure(start, device):
    caller = start("--device", device, "--memory-limit=128MiB", "--threads=3")
    weights = step("random_normal", "w", shape=[1500, 1100], seed=1)
    caller.run([weights], keep={"w": "shared/w"})
    steps = [
        step("random_normal", "x", shape=[2, 70, 1100], seed=2),
        step("matmul", "h", a="x", b="shared/w", transpose_b=True),
        step("attention", "h", query="h", key="h", value="h", heads=10),
        step("layer_norm", "h", input="h"),
        step("sum", "total", input="h"),
    ]
    cold, warm = (caller.run(steps, fetch=["h", "total"]) for _ in range(2))
    caller.run(
        [step("create", "filler", dtype="u8", shape=[116 << 20], fill=255)],
        keep={"filler": "shared/f"},
    )
    caller.call("Release", names=["shared/f"])
    assert cold == warm == caller.run(steps, fetch=["h", "total"])
