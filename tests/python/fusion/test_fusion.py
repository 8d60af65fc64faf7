"""Steps that the CPU runs as one give the bits that they give apart, as `time_steps` runs them."""

import numpy as np
import pytest
from narrow.blocks import encoded
from wire import NUMPY_DTYPES, decode, step

MIB = 1 << 20
UNARY = ["negative", "abs", "exp", "tanh", "relu", "sigmoid", "silu", "gelu", "sqrt", "floor"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum"]
# Rows, depth and columns: for the few-row and the blocked driver, as they are and swapped.
SHAPES = [(1, 64, 2500), (3, 96, 700), (50, 33, 1301), (130, 1100, 400), (900, 64, 2), (700, 40, 1)]


def assert_same_apart(servers, steps, inputs, names):
    for caller in [*servers.by_name.values(), servers.single_threaded]:
        together, apart = (
            caller.run(steps, inputs, fetch=names, max_fetch_bytes=32 * MIB, time_steps=timed)
            for timed in (False, True)
        )
        for name in names:
            assert bits(together.outputs[name]) == bits(apart.outputs[name]), steps


def bits(tensor):
    """All but the sign and payload of each NaN, which are not promised."""
    array = decode(tensor)
    nans = array != array
    numbers = np.where(nans, np.zeros_like(array), array)
    return array.dtype, array.shape, hash(numbers.tobytes()), hash(nans.tobytes())


def peaks(caller, steps, inputs, names):
    """On the CPU, together and apart."""
    return [
        caller.run(
            steps, inputs, fetch=names, dry_run=True, time_steps=apart, device="cpu"
        ).peak_bytes
        for apart in (False, True)
    ]


def random_links(random, shape, inputs, dtype="f32"):
    """Elementwise steps from y to y, some of which read y twice, or an earlier y again."""
    steps = []
    for nth in range(random.integers(1, 9)):
        other = f"other{nth}"
        broadcast = [size if random.random() < 0.6 else 1 for size in shape]
        inputs[other] = random.standard_normal(broadcast).astype(NUMPY_DTYPES[dtype])
        binary = str(random.choice(BINARY))
        choices = [
            [step(str(random.choice(UNARY)), "y", input="y")],
            [step(binary, "y", a="y", b=other)],
            [step(binary, "y", a=other, b="y")],
            [step(binary, "y", a="y", b_value=1.5)],
            [step(binary, "y", a="y", b="y")],
            [step("clip", "y", input="y", min_value=-0.5, max=other)],
            [step("tanh", "z", input="y"), step(binary, "y", a="z", b="y")],
            [
                step("greater", "z", a="y", b=other),
                step("where", "y", condition="z", a=other, b_value=2),
            ],
            [step("transpose", "y", input="y"), step("transpose", "y", input="y")],
            [step("slice", "y", input="y", ranges=[dict(axis=-1, step=-1)])],
        ]
        steps += choices[random.integers(len(choices))]
    return steps


@pytest.mark.parametrize("dtype", ["f32", "f64", "f16"])
def test_chains_of_elementwise_steps(servers, dtype):
    random = np.random.default_rng(0)
    for _ in range(40):
        shape = random.choice([1, 3, 17, 200], 2).tolist()
        inputs = {"y": random.standard_normal(shape).astype(NUMPY_DTYPES[dtype])}
        assert_same_apart(servers, random_links(random, shape, inputs, dtype), inputs, ["y"])


@pytest.mark.parametrize("dtype", ["i8", "u8", "i32", "i64", "u64"])
def test_integers_wrap_at_each_step(servers, dtype):
    inputs = {"x": np.arange(-100, 100).astype(NUMPY_DTYPES[dtype])}
    steps = [
        step("multiply", "y", a="x", b="x"),
        step("multiply", "y", a="y", b_int_value=101),
        step("floor_divide", "y", a="y", b_int_value=3),
    ]
    assert_same_apart(servers, steps, inputs, ["y"])


def test_a_result_in_the_middle_of_a_chain_is_still_given(servers):
    inputs = {"x": np.random.default_rng(0).standard_normal((40, 40), np.float32)}
    steps = [
        step("matmul", "p", a="x", b="x"),
        step("exp", "q", input="p"),
        step("negative", "r", input="q"),
        step("add", "s", a="r", b="p"),
    ]
    for names in (["s"], ["p", "s"], ["q", "s"], ["r", "s"]):
        assert_same_apart(servers, steps, inputs, names)


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_product_with_a_bias_and_elementwise_steps(servers, rows, depth, columns):
    random = np.random.default_rng(rows)
    for batch in ([], [], [], [2]):
        inputs = {
            "x": random.standard_normal((*batch, rows, depth), np.float32),
            "w": random.standard_normal((columns, depth), np.float32) / 8,
            "bias": random.standard_normal(columns, np.float32),
        }
        bias = "bias" if random.random() < 0.5 else None
        steps = [step("matmul", "y", a="x", b="w", transpose_b=True, bias=bias)]
        steps += random_links(random, [*batch, rows, columns], inputs)
        assert_same_apart(servers, steps, inputs, ["y"])


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_k"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_search(servers, dtype, rows):
    random = np.random.default_rng(rows)
    # Repeated rows make ties, which the lower index wins.
    table = random.standard_normal((500, 256), np.float32)[random.integers(500, size=3001)]
    inputs = {
        "q": random.standard_normal((rows, 256), np.float32),
        "table": table if dtype == "f32" else encoded(servers.first, table, dtype),
        "some": random.random(3001) < 0.3,
        "few": random.random((rows, 3001)) < 0.002,
        "odd": random.choice([0, 0, 0, np.nan, np.inf, -np.inf], 3001).astype(np.float32),
    }
    product = step("matmul", "y", a="q", b="table", transpose_b=True, precision="PRECISION_FAST")
    for between, fields in [
        ([], dict(k=10)),
        ([], dict(k=1, smallest=True)),
        ([], dict(k=90, mask="some")),
        ([], dict(k=10, mask="few")),
        ([step("add", "y", a="y", b="odd")], dict(k=10)),
        ([step("add", "y", a="y", b="odd")], dict(k=10, smallest=True, mask="few")),
        ([step("multiply", "y", a="y", b_value=0)], dict(k=10)),
        ([], dict(k=0)),
        ([], dict(k=1, axis=0)),
    ]:
        steps = [product, *between, step("top_k", ["scores", "rows"], input="y", **fields)]
        assert_same_apart(servers, steps, inputs, ["scores", "rows"])


def test_the_scores_of_a_search_never_exist(servers):
    product = step("matmul", "y", a="q", b="table", transpose_b=True)
    mask = step("equal", "mask", a="tags", b_int_value=1)
    scale = step("multiply", "y", a="y", b_value=0.5)
    best = step("top_k", ["scores", "rows"], input="y", k=10, mask="mask")
    random = np.random.default_rng(0)
    inputs = {
        "q": random.standard_normal((256, 4), np.float32),
        "table": random.standard_normal((65_536, 4), np.float32),
        "tags": random.integers(3, size=65_536).astype(np.int8),
    }
    for steps in ([mask, product, scale], [product, mask, scale], [product, scale, mask]):
        together, apart = peaks(servers.first, [*steps, best], inputs, ["rows"])
        assert together < 4 * MIB and apart > 64 * MIB
    assert_same_apart(servers, [product, mask, scale, best], inputs, ["scores", "rows"])


def test_a_product_does_not_wait_for_a_step_that_reads_it(servers):
    steps = [
        step("matmul", "y", a="x", b="x", transpose_b=True),
        step("max", "largest", input="y"),
        step("divide", "y", a="y", b="largest"),
        step("less", "mask", a="y", b_value=0.3),
        step("top_k", ["scores", "rows"], input="y", k=3, mask="mask"),
    ]
    inputs = {"x": np.random.default_rng(0).standard_normal((200, 16), np.float32)}
    assert_same_apart(servers, steps, inputs, ["scores", "rows"])


@pytest.mark.parametrize("bias", [None, "bias"])
@pytest.mark.parametrize("shape", [(100_000,), (100, 1000), (1000, 100)])
def test_a_search_of_tables_times_a_vector(servers, shape, bias):
    random = np.random.default_rng(0)
    inputs = {
        "table": random.standard_normal((*shape, 32), np.float32),
        "q": random.standard_normal(32, np.float32),
        "bias": random.standard_normal(shape, np.float32),
    }
    steps = [
        step("matmul", "y", a="table", b="q", bias=bias),
        step("top_k", ["scores", "rows"], input="y", k=3),
    ]
    assert_same_apart(servers, steps, inputs, ["scores", "rows"])
    together, apart = peaks(servers.first, steps, inputs, ["rows"])
    assert apart - together > 200_000


def test_what_passes_along_a_chain_never_exists(servers):
    steps = [
        step("add", "y", a="row", b="column"),
        step("exp", "y", input="y"),
        step("greater", "y", a="y", b_value=1),
    ]
    inputs = {"row": np.ones(2048, np.float32), "column": np.ones((2048, 1), np.float32)}
    together, apart = peaks(servers.first, steps, inputs, ["y"])
    assert together < 5 * MIB and apart > 16 * MIB
