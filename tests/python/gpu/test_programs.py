"""How a program reaches a GPU. These run on stand-ins for GPUs."""

import concurrent.futures

import numpy as np
import pytest
from files.samples import sample
from wire import refused, step

pytestmark = pytest.mark.ci


def count(calls, start):
    return sum(call.startswith(start) for call in calls)


def test_a_program_waits_once_and_each_kernel_compiles_once(on_stand_in, driver):
    caller = on_stand_in("--device=cuda:0")
    layer = [
        step("take", "x", input="x", indices="i"),
        step("matmul", "x", a="x", b="w", bias="b"),
        step("layer_norm", "x", input="x"),
        step("gelu", "x", input="x"),
    ]
    steps = [*layer * 10, step("top_k", ["v", "j"], input="x", k=2)]
    inputs = {"x": sample(4, 16), "w": sample(16, 16), "b": sample(16), "i": np.arange(4)[::-1]}
    driver.calls()
    first, cold = caller.fetch(steps, inputs), driver.calls()
    second, warm = caller.fetch(steps, inputs), driver.calls()
    assert sum("Synchronize" in call for call in warm) == 1
    assert count(warm, "cublasLtMatmul") == 10 and count(warm, "cuLaunchKernel") == 32
    assert (count(cold, "nvrtc"), count(warm, "nvrtc")) == (5, 0)
    np.testing.assert_array_equal(first, second)


def test_only_fast_precision_uses_tf32(on_stand_in, driver):
    caller = on_stand_in("--device=cuda:0")
    for precision in ("UNSPECIFIED", "FULL", "FAST"):
        steps = [step("matmul", "y", a="x", b="x", precision=f"PRECISION_{precision}")]
        caller.fetch(steps, {"x": sample(64, 64)})
        [product] = [call for call in driver.calls() if call.startswith("cublasLtMatmul")]
        assert ("TF32" in product) == (precision == "FAST")


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_strided_transposed_and_batched_products_go_straight_to_cublas(on_stand_in, driver, dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(float) for shape in [(3, 9, 20), (3, 8, 6)])
    casts = [step("to_dtype", name, input=name, dtype=dtype) for name in "ab"]
    steps = [
        step("slice", "v", input="a", ranges=[dict(axis=2, start=2, stop=7), dict(axis=1, stop=6)]),
        step("transpose", "v", input="v"),
        step("matmul", "y", a="v", b="b", transpose_b=True),
    ]
    with on_stand_in().session(device="cuda:0") as session:
        session.run(casts, {"a": a, "b": b}, keep={"a": "a", "b": "b"})
        driver.calls()
        [y] = session.fetch(steps)
        calls = driver.calls()
        assert (count(calls, "cublasLtMatmul"), count(calls, "cuLaunchKernel")) == (1, 0)
        driver.inject("no-algorithm")
        [by_own_kernel] = session.fetch(steps)
        assert count(driver.calls(), "cuLaunchKernel") == 1
    for got in (y, by_own_kernel):
        np.testing.assert_array_equal(got.astype(float), a[:, :6, 2:7].mT @ b.mT)


def test_a_bad_index_names_its_step_binds_nothing_and_spares_the_gpu(on_gpu, gpu):
    steps = [
        step("take", "y", input="x", indices="good"),
        step("take", "y", input="y", indices="bad"),
        step("scatter", "y", input="x", indices="worse", updates="y"),
    ]
    inputs = {"x": np.arange(3.0), "good": [2, 0], "bad": [0, -(2**40)], "worse": [2**62, 0]}
    with on_gpu().session(device=gpu) as session:
        with refused("INDEX_OUT_OF_RANGE", naming=f"step 1 (take): index {-(2**40)} "):
            session.run(steps, inputs, keep={"y": "y"})
        assert not session.call("List").tensors
        assert session.fetch(steps[:1], inputs)[0].tolist() == [2, 0]


def test_callers_share_a_gpu_and_its_weights_while_they_are_swapped(on_gpu, gpu):
    caller = on_gpu(f"--device={gpu}")
    caller.upload("shared/w", np.ones((32, 32), np.float32))
    steps = [step("matmul", "y", a="x", b="shared/w"), step("sum", "y", input="y")]

    def work(nth):
        if nth % 5 == 0:
            caller.upload("shared/w", np.full((32, 32), 2 - nth % 2, np.float32))
        [total] = caller.fetch(steps, {"x": np.full((4, 32), nth, np.float32)})
        assert total in (4096 * nth, 2 * 4096 * nth)

    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        list(threads.map(work, range(200)))


@pytest.mark.parametrize("op", ["random_uniform", "random_normal"])
def test_a_seed_gives_the_stream_that_it_gives_on_the_cpu(on_gpu, gpu, op):
    caller, steps = on_gpu(), [step(op, "y", shape=[7, 143], seed=2**63 + 5)]
    [got], [wanted] = (caller.fetch(steps, device=device) for device in (gpu, "cpu"))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
