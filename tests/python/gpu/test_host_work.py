"""What a run asks of the CUDA driver, counted on the stand-in."""

import collections
import contextlib

import numpy as np
import pytest
import tenside as ts
from conformance.test_networks import check_decoder
from gpu.decoder import SMOLLM2, TINY, Decoder, GrowingDecoder
from service.observing import MIB
from wire import step

pytestmark = pytest.mark.ci

KERNELS = ("cuLaunchKernel", "graph-node", "cublasLtMatmul")
NEVER_WHEN_WARM = ("heuristic", "nvrtcCompileProgram", "cuGraphInstantiateWithFlags")


@pytest.fixture
def open_session(on_stand_in):
    with contextlib.ExitStack() as stack:

        def open_session(**controls):
            address = on_stand_in("--device=cuda:0", **controls).server.address
            return stack.enter_context(stack.enter_context(ts.connect(address)).session())

        yield open_session


def counted(driver):
    return collections.Counter(call.split()[0] for call in driver.calls())


@pytest.mark.parametrize("past", [100, 1000])
@pytest.mark.parametrize("kind", [Decoder, GrowingDecoder])
def test_a_token_of_smollm2(open_session, driver, kind, past):
    """The weights have their true sizes, but the stand-in computes nothing."""
    decoder = kind(open_session(max_blocks=0), SMOLLM2, past, seeded=False)
    for _ in range(4):
        decoder.feed([0])
    driver.calls()
    for _ in range(5):
        decoder.feed([0])
        calls = counted(driver)
        assert 300 <= sum(calls[name] for name in KERNELS) <= 350
        assert calls["cuLaunchKernel"] + calls["cuGraphLaunch"] <= 10
        assert not any(calls[name] for name in [*NEVER_WHEN_WARM, "cuMemAllocAsync"])
        assert calls["cuEventSynchronize"] == 1
        assert bool(calls["cuGraphExecKernelNodeSetParams_v2"]) == (kind is GrowingDecoder)


def test_a_cache_that_outgrows_its_blocks_gets_room_for_many_more_rows(open_session, driver):
    decoder = GrowingDecoder(open_session(max_blocks=0), TINY, past=100, seeded=False)
    allocating = 0
    for _ in range(100):
        decoder.feed([0])
        allocating += counted(driver)["cuMemAllocAsync"] > 0
    # It doubles, which is four steps of a quarter, for both the old cache and the new.
    assert 4 <= allocating <= 2 * 4 + 2


@pytest.mark.parametrize("warm_tokens", [0, 3])
def test_launches_go_one_by_one_if_a_graph_fails(open_session, driver, warm_tokens):
    decoder = GrowingDecoder(open_session(), TINY, past=9)
    check_decoder(decoder, [[token] for token in range(warm_tokens)])
    assert counted(driver)["cuGraphLaunch"] == max(warm_tokens - 1, 0)
    driver.inject("no-graphs")
    check_decoder(decoder, [[0], [1], [2]])
    assert counted(driver)["cuGraphLaunch"] == 0


def test_a_product_that_recurs_asks_cublas_once(on_stand_in, driver):
    caller = on_stand_in("--device=cuda:0")
    steps = [step("matmul", "x", a="x", b="w")] * 3
    for questions, allocates in [(1, True), (0, False)]:
        driver.calls()
        caller.fetch(steps, {"x": np.ones((4, 8)), "w": np.ones((8, 8))})
        calls = counted(driver)
        assert (calls["cublasLtMatmul"], calls["heuristic"]) == (3, questions)
        assert bool(calls["cuMemAllocAsync"]) == allocates


def test_kept_blocks_of_many_sizes_give_way_on_a_full_card(on_stand_in):
    caller = on_stand_in("--device=cuda:0", "--device-memory-limit=1GiB", memory=2 * MIB)
    sizes = range(200_000, 400_000, 10_000)
    steps = [
        each
        for n in sizes
        for each in (
            step("create", "x", dtype="f32", shape=[n], fill=n),
            step("slice", "x", input="x", ranges=[dict(start=-1)]),
            step("negative", f"y{n}", input="x"),
        )
    ]
    assert caller.fetch(steps, names=[f"y{n}" for n in sizes]) == [-n for n in sizes]


def test_fused_steps_give_the_bits_that_they_give_apart(on_gpu, gpu):
    random = np.random.default_rng(0)
    steps = [
        step("matmul", "y", a="x", b="w", transpose_b=True),
        step("multiply", "y", a="y", b="scale"),
        step("add", "y", a="y", b="large"),
        step("subtract", "y", a="y", b="large"),
        step("greater", "is_positive", a="y", b_value=0),
    ]
    with on_gpu().session(device=gpu) as session:
        # One row takes the epilogue into its launch on CUDA, and more go to cuBLASLt.
        for rows in (1, 9):
            shapes = {"x": (rows, 32), "w": (70, 32), "scale": (70,), "large": (rows, 1)}
            inputs = {name: random.standard_normal(at, np.float32) for name, at in shapes.items()}
            inputs["large"] *= 100
            for name in ("y", "is_positive"):
                run = steps[: 4 + (name != "y")]
                fused, apart = (
                    session.run(run, inputs, fetch=[name], time_steps=timed).outputs[name]
                    for timed in (False, True)
                )
                assert fused == apart
