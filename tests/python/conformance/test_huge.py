"""Tensors of gigabytes: each kernel family indexes past 2³², and a small view costs little."""

import numpy as np
import pytest
from service.observing import GIB, MIB, cpu_seconds
from serving import serve
from wire import connect, step

pytestmark = pytest.mark.verify

ROWS, WIDTH = 2**22 + 3, 1024
COUNT = ROWS * WIDTH
LAST_ROW = np.arange(WIDTH) % 200 + 1
LAST_ROW[-2] = 255


def tail(name, count=1, axis=0):
    return step("slice", "tail", input=name, ranges=[dict(axis=axis, start=-count)])


@pytest.fixture(scope="module")
def big(device):
    """A session whose `x` is zeros of u8, but for a last row that lies past element 2³²."""
    with (
        serve("--device", device) as server,
        connect(server.address) as caller,
        caller.session() as session,
    ):
        pad = step("pad", "x", input="row", borders=[dict(axis=0, before=ROWS - 1)])
        flatten = step("flatten", "flat", input="x")
        session.run([pad, flatten], {"row": np.uint8([LAST_ROW])}, keep={"x": "x", "flat": "flat"})
        yield session


def test_map_and_copy(big):
    [added] = big.fetch([step("add", "y", a="x", b_int_value=1), tail("y", 2)])
    np.testing.assert_array_equal(added, [np.ones(WIDTH), np.uint8(LAST_ROW + 1)])
    [turned] = big.fetch(
        [step("transpose", "t", input="x"), step("copy", "y", input="t"), tail("y", axis=1)]
    )
    np.testing.assert_array_equal(turned[:, 0], LAST_ROW)


def test_reduce(big):
    assert big.fetch([step("sum", "y", input="x")]) == [LAST_ROW.sum()]
    assert big.fetch([step("argmax", "y", input="x")]) == [COUNT - 2]
    np.testing.assert_array_equal(big.fetch([step("max", "y", input="x", axes=[0])])[0], LAST_ROW)


def test_gather_scatter_and_sort(big):
    index = {"i": np.int64([COUNT - 2])}
    assert big.fetch([step("take", "y", input="flat", indices="i")], index) == [255]
    scatter = step("scatter", "y", input="flat", indices="i", updates="u")
    [scattered] = big.fetch([scatter, tail("y", 2)], index | {"u": np.uint8([9])})
    assert scattered.tolist() == [9, LAST_ROW[-1]]
    assert big.fetch([step("top_k", ["v", "i"], input="flat", k=1)]) == [255, COUNT - 2]


def test_matmul(big):
    [y] = big.fetch(
        [step("matmul", "y", a="x", b="v", dtype="i32"), tail("y", 2)],
        {"v": np.ones(WIDTH, np.uint8)},
    )
    assert y.tolist() == [0, LAST_ROW.sum()]
    [y] = big.fetch(
        [step("matmul", "y", a="v", b="x", dtype="i32")], {"v": np.ones(ROWS, np.uint8)}
    )
    np.testing.assert_array_equal(y, LAST_ROW)


def test_pool_and_resize(big):
    [pooled] = big.fetch([step("max_pool1d", "y", input="x", kernel_size=[WIDTH]), tail("y", 2)])
    assert pooled.tolist() == [[0], [255]]
    steps = [step("expand_dims", "images", input="x", axes=[1])]
    steps += [
        step("resize", "y", input="images", size=[1, 2], mode="RESIZE_MODE_NEAREST"),
        tail("y"),
    ]
    assert big.fetch(steps)[0].ravel().tolist() == LAST_ROW[:: WIDTH // 2].tolist()


def test_download(big):
    _, message = big.call("Download", name="x", offset=COUNT - WIDTH)
    assert list(message.chunk) == LAST_ROW.tolist()


def test_float_kernels_on_more_than_2_to_the_32_halves(start, device):
    row = np.float16(np.linspace(0, 4, WIDTH))
    with start("--device", device).session() as session:
        steps = [step("pad", "x", input="row", borders=[dict(axis=0, before=ROWS - 1)])]

        def last_of(*more):
            return session.fetch([*more, tail(more[-1].outputs[0])], {"row": row[None]})[0][0]

        weights = np.exp(row.astype(float))
        # It runs in place, so one such tensor is all that it takes.
        softmax = last_of(*steps, step("softmax", "y", input="x"))
        np.testing.assert_allclose(softmax, weights / weights.sum(), rtol=2e-3)
        random = step("random_uniform", "y", dtype="f16", shape=[2**32 + WIDTH], seed=1)
        ends = [
            step("slice", name, input="y", ranges=[part])
            for name, part in [("a", dict(stop=WIDTH)), ("b", dict(start=2**32))]
        ]
        first, wrapped = session.fetch([random, *ends], names=["a", "b"])
        assert np.mean(first == wrapped) < 0.1 and 0.4 < wrapped.mean() < 0.6

        session.run(steps, {"row": row[None]}, keep={"x": "x"})
        images = step("expand_dims", "images", input="x", axes=[1])
        kernel = step("create", "w", dtype="f32", shape=[1, 1, WIDTH], fill=1 / WIDTH)
        mean = last_of(images, kernel, step("conv1d", "y", input="images", weight="w"))
        np.testing.assert_allclose(mean, row.mean(dtype=float), rtol=1e-3)
        column = step("slice", "column", input="x", ranges=[dict(axis=1, start=-1)])
        assert last_of(column, step("cumulative_sum", "y", input="column", axis=0)) == row[-1]
        attention = step("attention", "y", query="row", key="x", value="x", heads=1)
        np.testing.assert_allclose(last_of(attention), row, rtol=1e-3)


def test_one_row_of_a_gibibyte_converts_in_the_time_and_memory_of_a_row(start, device):
    caller = start("--device", device)
    caller.call(
        "Create", name="shared/x", dtype="DTYPE_F16", shape=[GIB // 2 // WIDTH, WIDTH], fill=3
    )
    steps = [tail("shared/x"), step("to_dtype", "y", input="tail", dtype="f32")]
    memory, seconds = caller.server.memory("VmHWM"), cpu_seconds(caller.server)
    assert caller.run(steps, fetch=["y"], dry_run=True).peak_bytes < 8 * 4 * WIDTH
    for _ in range(100):
        np.testing.assert_array_equal(caller.fetch(steps)[0], np.full((1, WIDTH), 3, np.float32))
    assert caller.server.memory("VmHWM") - memory < 8 * MIB
    # Converting the whole each time would take many times this.
    assert cpu_seconds(caller.server) - seconds < 2
