"""Adapters, their limits and their failures, and how work reaches one. These run on lavapipe."""

import itertools
import os
import pathlib

import numpy as np
import pytest
from files.samples import sample
from gpu import lavapipe, stand_in
from narrow.blocks import decoded, encoded
from service.observing import MIB, detail, eventually, names
from tenside.v1 import service_pb2
from wire import refused, step

pytestmark = pytest.mark.ci

GPU = "--device=wgpu:0"


def adapter(caller):
    [found] = [each for each in caller.call("GetServerInfo").devices if "wgpu" in each.name]
    return found


def create(name, size):
    return step("create", name, dtype="f32", shape=[size // 4], fill=1)


def held(driver):
    """The bytes that the driver has given the server: at first, and after each call in its log."""
    blocks, totals = {}, [0]
    for call, memory, size in map(str.split, driver.log.read_text().splitlines()):
        if call != "vkQueueSubmit":
            blocks[memory] = int(size)
        totals.append(sum(blocks.values()))
    return totals


def test_without_a_driver_the_server_starts_and_says_what_is_missing(start):
    caller = start(env=os.environ | lavapipe.HIDDEN)
    assert not [each for each in caller.call("GetServerInfo").devices if "wgpu" in each.name]
    with refused("INVALID_DEVICE", naming="wgpu:0: there is no Vulkan or Metal adapter here"):
        caller.call("CreateSession", device="wgpu:0")


def test_a_software_adapter_is_labelled_and_neither_loaded_nor_used_unasked(on_lavapipe, driver):
    caller = on_lavapipe()
    maps = pathlib.Path(f"/proc/{caller.server.process.pid}/maps")
    assert caller.upload("shared/x", np.ones(3)).device == "cpu"
    caller.call("GetServerInfo", skip_devices=True)
    assert "libvulkan" not in maps.read_text()
    found = adapter(caller)
    assert (found.name, found.software, found.memory_limit_bytes) == ("wgpu:0", True, 0)
    assert "llvmpipe" in found.description and "in software" in found.description
    assert caller.upload("shared/x", np.ones(3)).device == "cpu" and driver.calls() == []
    assert caller.upload("shared/x", np.ones(3), device="wgpu:0").device == "wgpu:0"
    assert "libvulkan" in maps.read_text() and adapter(caller).memory_limit_bytes > 0
    with refused("INVALID_DEVICE", naming="wgpu:1"):
        caller.call("CreateSession", device="wgpu:1")


def test_an_adapter_without_64_bit_integers_is_listed_as_that_and_refused(on_lavapipe, driver):
    driver.inject("no-int64")
    caller = on_lavapipe()
    found = adapter(caller)
    assert "lacks 64-bit integers" in found.description and not found.ops and not found.dtypes
    with refused("INVALID_DEVICE", naming="lacks 64-bit integers"):
        caller.call("CreateSession", device="wgpu:0")


def test_what_is_too_large_to_bind_or_to_count_is_refused_with_the_limit(on_lavapipe):
    caller = on_lavapipe(GPU, "--device-memory-limit=2GiB")
    limit = adapter(caller).max_tensor_bytes
    last = step("slice", "y", input="x", ranges=[dict(start=-2)])
    assert caller.fetch([create("x", limit), last])[0].tolist() == [1, 1]
    with refused("LIMIT_EXCEEDED", naming=f"step 0 (create): a tensor of {limit + 4} ") as caught:
        caller.run([create("x", limit + 4), last], fetch=["y"], dry_run=True)
    assert detail(caught.value).metadata["allowed_bytes"] == str(limit)
    header = dict(name="shared/x", dtype="DTYPE_U8", shape=[limit + 1])
    with refused("LIMIT_EXCEEDED", naming=f"the {limit} that wgpu:0 can bind"):
        caller.stub.Upload(iter([service_pb2.UploadRequest(header=header)]))
    with refused("LIMIT_EXCEEDED", naming="step 1 (sort): scratch space"):
        caller.fetch([create("x", limit // 2), step("sort", "x", input="x"), last])
    wide = step("broadcast_to", "x", input="x", shape=[2**32 + 1])
    with refused("LIMIT_EXCEEDED", naming="elements that wgpu:0 can count"):
        caller.fetch([wide, step("sum", "y", input="x")], {"x": np.uint8([1])})


def test_any_view_moves_between_the_cpu_cuda_and_wgpu(start):
    caller = start(env=os.environ | lavapipe.beside(stand_in.environment()))
    x = np.random.default_rng(0).integers(256, size=(4500, 1001), dtype=np.uint8)
    with caller.session() as session:
        for source, target in itertools.permutations(["cpu", "cuda:0", "wgpu:0"], 2):
            session.upload("x", x, device=source)
            for ranges, wanted in [(dict(start=1), x[1:]), (dict(axis=1, step=-3), x[:, ::-3])]:
                view = step("slice", "v", input="x", ranges=[ranges])
                moved = step("to_device", "y", input="v", device=target)
                assert session.run([view, moved], keep={"y": "y"}).tensors["y"].device == target
                np.testing.assert_array_equal(session.download("y"), wanted)


def test_transfers_may_start_and_end_within_a_word(on_lavapipe):
    caller, data = on_lavapipe(GPU), np.random.default_rng(0).bytes(9 * MIB + 1)
    cuts = [0, 1, 2, 2, 7, 8, 13, 5 * MIB + 2, len(data)]
    header = dict(name="shared/x", dtype="DTYPE_U8", shape=[len(data)])
    parts = [dict(header=header), *(dict(chunk=data[a:b]) for a, b in itertools.pairwise(cuts))]
    caller.stub.Upload(service_pb2.UploadRequest(**part) for part in parts)
    for offset, length in [(0, len(data)), (1, 1), (3, 2), (5, 5 * MIB), (len(data) - 2, 2)]:
        messages = caller.call("Download", name="shared/x", offset=offset, length=length)
        assert b"".join(message.chunk for message in messages) == data[offset : offset + length]
    rest = step("slice", "y", input="shared/x", ranges=[dict(start=3)])
    assert caller.fetch([rest], max_fetch_bytes=len(data))[0].tobytes() == data[3:]


def test_a_program_is_submitted_whole_and_a_view_not_at_all(on_lavapipe, driver):
    layer = [
        step("take", "x", input="x", indices="i"),
        step("matmul", "x", a="x", b="w", bias="b"),
        step("layer_norm", "x", input="x"),
        step("gelu", "x", input="x"),
    ]
    steps = [*layer * 10, step("top_k", ["v", "j"], input="x", k=2)]
    inputs = {"x": sample(4, 16), "w": sample(16, 16), "b": sample(16), "i": np.arange(4)[::-1]}
    with on_lavapipe(GPU).session() as session:
        session.upload("m", sample(300, 300))
        first = session.fetch(steps, inputs)
        driver.calls()
        np.testing.assert_array_equal(session.fetch(steps, inputs), first)
        assert [call.split()[0] for call in driver.calls()] == ["vkQueueSubmit"]
        assert session.call("Transpose", name="t", input="m").tensor.device == "wgpu:0"
        assert driver.calls() == []


def test_more_launches_than_one_submission_holds_keep_their_order_and_their_blame(on_lavapipe):
    # Steps on i32 are not fused, since storing each result may wrap it.
    caller, inputs = on_lavapipe(GPU), {"x": np.int32([0, 1]), "i": [2]}
    steps = [step("add", "x", a="x", b_int_value=1), step("negative", "x", input="x")] * 1501
    assert caller.fetch(steps, inputs)[0].tolist() == [-1, -2]
    with refused("INDEX_OUT_OF_RANGE", naming="step 0 (take): index 2 "):
        caller.fetch([step("take", "x", input="x", indices="i"), *steps], inputs)


def test_more_blocks_than_one_row_of_a_grid_holds(on_lavapipe):
    count = 65_537 * 256 + 1
    steps = [
        step("broadcast_to", "i", input="i", shape=[count]),
        step("take", "y", input="x", indices="i"),
        step("sum", "y", input="y"),
    ]
    inputs = {"x": np.uint8([0, 3]), "i": np.uint8([1])}
    assert on_lavapipe(GPU).fetch(steps, inputs) == [3 * count]


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_k", "q6_k"])
def test_weights_stay_narrow_for_a_few_rows_for_tiles_and_for_wide_tiles(on_lavapipe, dtype):
    caller, random = on_lavapipe(), np.random.default_rng(0)
    stored = encoded(caller, random.standard_normal((1030, 256), np.float32), dtype)
    weights = decoded(caller, stored, "f64")
    with caller.session(device="wgpu:0") as session:
        session.upload("w", stored)
        used = session.call("GetSession").session.device_memory_used_bytes
        assert dict(used) == {"wgpu:0": len(stored.data)}
        for rows in (3, 70, 1000):
            x = random.standard_normal((rows, 256), np.float32)
            [y] = session.fetch([step("matmul", "y", a="x", b="w", transpose_b=True)], {"x": x})
            assert np.max(np.abs(y - x @ weights.T) / (np.abs(x) @ np.abs(weights.T))) < 1e-6


@pytest.mark.parametrize(
    ("flag", "fault", "words"),
    [
        ("--device-memory-limit=100MiB", "none", "allowed"),
        ("--device-memory-limit=1GiB", "full", "out of memory"),
    ],
)
def test_out_of_memory_fails_the_call_and_the_session_lives(
    on_lavapipe, driver, flag, fault, words
):
    with on_lavapipe(GPU, flag).session() as session:
        session.run([create("x", 70 * MIB)], keep={"x": "x"})
        before = names(session)
        driver.inject(fault)
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", naming=words):
            session.run([step("copy", "y", input="x")], keep={"y": "x"})
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", naming=words):
            session.upload("y", np.zeros(70 * MIB, np.uint8))
        assert names(session) == before and adapter(session).memory_used_bytes == 70 * MIB
        last = step("slice", "y", input="x", ranges=[dict(start=-1)])
        assert session.fetch([last]) == [1]


def test_temporaries_of_many_sizes_stay_within_the_limit_and_go_back(on_lavapipe, driver):
    caller = on_lavapipe(GPU, "--device-memory-limit=128MiB")
    caller.fetch([create("x", 4)])
    idle, sizes = held(driver)[-1], [size * MIB for size in (66, 72, 80, 88, 100, 112)]
    steps = [each for n in sizes for each in (create("x", n), step("sum", f"y{n}", input="x"))]
    assert caller.fetch(steps, names=[f"y{n}" for n in sizes]) == [n // 4 for n in sizes]
    assert sizes[-1] <= max(held(driver)) <= idle + 128 * MIB
    eventually(lambda: held(driver)[-1] == idle)


def test_a_gpu_that_is_lost_at_a_submission_stays_lost(on_lavapipe, driver):
    caller = on_lavapipe(GPU)
    driver.inject("lost-at-submit")
    for _ in range(2):
        with refused("DEVICE_LOST", "UNAVAILABLE", naming="wgpu:0"):
            caller.fetch([create("x", 4)])
        (driver.folder / "lost-at-submit").unlink(missing_ok=True)
    assert caller.fetch([create("x", 4)], device="cpu") == [1]


@pytest.mark.parametrize("fault", ["dropped-submission", "dropped-passes", "dropped-uploads"])
def test_work_that_fails_in_silence_gives_no_earlier_callers_bytes(on_lavapipe, driver, fault):
    caller, steps = on_lavapipe(GPU), [step("negative", "y", input="x")]
    assert caller.fetch(steps, {"x": np.float32([7, 8])})[0].tolist() == [-7, -8]
    driver.inject(fault)
    with refused("DEVICE_LOST", "UNAVAILABLE", naming="did not run to its end"):
        caller.fetch(steps, {"x": np.float32([1, 2])})
