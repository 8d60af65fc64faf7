"""The stand-in CUDA driver computes what a GPU would, and catches the mistakes that it should.

Each scenario drives the libraries through ctypes, in a process of its own.
"""

import concurrent.futures
import ctypes
import json
import os
import pathlib
import struct
import subprocess
import sys
from ctypes import byref, c_float, c_int32, c_uint32, c_uint64, c_void_p

import pytest
from gpu import nvrtc, stand_in

pytestmark = pytest.mark.ci

THREADS = 256
KERNEL = """
constexpr int THREADS = 256;
struct Arguments { int* out; };
struct alignas(16) Four { int lanes[4]; };
extern "C" __global__ void __launch_bounds__(THREADS) probe(const __grid_constant__ Arguments p) {
    __shared__ int tile[THREADS];
    int t = threadIdx.x;
    BODY
}
"""
REVERSE = "tile[t] = t + blockIdx.x; __syncthreads(); p.out[blockIdx.x * 256 + t] = tile[255 - t];"

# From NVIDIA's headers.
F32, F64, F16, BF16 = 0, 1, 2, 14
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
TRANSA, TRANSB, EPILOGUE, BIAS_POINTER, EPILOGUE_BIAS = 3, 4, 7, 8, 4
BATCH_COUNT, BATCH_STRIDE = 5, 6


class Refused(Exception):
    """A call did not succeed."""


class Library:
    """Passes each Python integer as 64 bits, and raises unless the call succeeds."""

    def __init__(self, name):
        self.library = ctypes.CDLL(name)

    def __getattr__(self, name):
        def call(*arguments):
            widened = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
            if status := getattr(self.library, name)(*widened):
                raise Refused(f"{name} gave {status}")

        return call


def create(function, *arguments):
    handle = c_void_p()
    function(byref(handle), *arguments)
    return handle.value


class Device(Library):
    def __init__(self, ordinal=0):
        super().__init__("libcuda.so")
        self.cuInit(0)
        self.cuCtxSetCurrent(create(self.cuDevicePrimaryCtxRetain, ordinal))
        self.stream = create(self.cuStreamCreate, 1)

    def allocate(self, size):
        return create(self.cuMemAllocAsync, size, self.stream)

    def pin(self, data):
        address = create(self.cuMemHostAlloc, len(data), 0)
        return ctypes.memmove(address, data, len(data))

    def upload(self, data):
        address = self.allocate(len(data))
        self.cuMemcpyHtoDAsync_v2(address, self.pin(data), len(data), self.stream)
        return address

    def download(self, address, size):
        host = self.pin(bytes(size))
        self.cuMemcpyDtoHAsync_v2(host, address, size, self.stream)
        self.cuStreamSynchronize(self.stream)
        return ctypes.string_at(host, size)

    def launch(self, body, out, blocks=1, threads=THREADS):
        options = ["--gpu-architecture=sm_90", *nvrtc.OPTIONS]
        source = KERNEL.replace("BODY", body)
        cubin = nvrtc.compile_with(ctypes.CDLL("libnvrtc.so"), source, options)
        function = create(self.cuModuleGetFunction, create(self.cuModuleLoadData, cubin), b"probe")
        parameters = byref(ctypes.pointer(c_uint64(out)))
        self.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self.stream, parameters, None)


def play(scenario, *arguments, cache=stand_in.BUILD / "probes", **controls):
    """Gives what `scenario(device, *arguments)` returns, or its refusal, and its stderr."""
    done = subprocess.run(
        [sys.executable, __file__, scenario.__name__, json.dumps(arguments)],
        env={
            **os.environ,
            **stand_in.environment(cache, **controls),
            "PYTHONPATH": str(pathlib.Path(__file__).parents[1]),
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def result(scenario, *arguments, **controls):
    answer, stderr = play(scenario, *arguments, **controls)
    assert stderr == ""
    return answer


def complaint(scenario, *arguments):
    answer, stderr = play(scenario, *arguments)
    assert answer["sticky"]
    assert stderr.startswith("stand-in: ")
    return stderr


def kernel(device, body, blocks=1, threads=THREADS):
    size = 4 * THREADS * max(blocks, 1)
    out = device.allocate(size)
    device.launch(body, out, blocks, threads)
    return memoryview(device.download(out, size)).cast("i").tolist()


def test_a_barrier_orders_shared_memory_in_each_block():
    assert result(kernel, REVERSE, 3) == [255 - t + b for b in range(3) for t in range(THREADS)]


def kernels_on_many_threads(_):
    def work(ordinal):
        return kernel(Device(ordinal % 2), REVERSE, 40)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(16)))


def test_threads_compile_and_launch_at_once(tmp_path):
    expected = [255 - t + b for b in range(40) for t in range(THREADS)]
    assert result(kernels_on_many_threads, cache=tmp_path) == [expected] * 16
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cu", ".so"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p.out[t] = __shfl_sync(~0u, t, 11, 8);", lambda t: t // 8 * 8 + 3),
        ("p.out[t] = __shfl_xor_sync(~0u, (long long)t << 40, 5) >> 40;", lambda t: t ^ 5),
        ("p.out[t] = 2 * __shfl_up_sync(~0u, t / 2.0, 3, 16);", lambda t: t - 3 * (t % 16 >= 3)),
        (
            "float sum = t; for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);"
            "p.out[t] = sum;",
            lambda t: sum(range(t // 32 * 32, t // 32 * 32 + 32)),
        ),
        (
            "tile[0] = 0; __syncthreads(); atomicAdd(tile, 2); __syncthreads(); p.out[t] = *tile;",
            lambda t: 512,
        ),
        (
            "float value = 2048 + t; unsigned short bits;"
            'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));'
            'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); p.out[t] = value;',
            lambda t: struct.unpack("e", struct.pack("e", 2048 + t))[0],
        ),
        ("p.out[t] &= tile[t];", lambda t: -1),
    ],
    ids=["index", "xor", "up", "sum", "atomic", "f16", "poison"],
)
def test_built_ins_behave_as_in_cuda(body, expected):
    assert result(kernel, body) == [expected(t) for t in range(THREADS)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (REVERSE.replace("__syncthreads();", ""), "a race in shared memory"),
        (REVERSE + "tile[t] = 0;", "a race in shared memory"),
        ("tile[0] = t; __syncthreads(); p.out[t] = tile[0];", "write different values"),
        ("if (t < 64) __syncthreads();", "divergence"),
        ("if (t == 7) return; p.out[t] = __shfl_sync(~0u, t, 0);", "has exited"),
        ("p.out[t + 1] = t;", "thread 255: a write of 4 bytes"),
        ("p.out[t] = p.out[t - 1];", "thread 0: a read of 4 bytes"),
        ("*(Four*)(p.out + 2) = Four{};", "misaligned"),
    ],
)
def test_a_faulty_kernel_is_caught(body, words):
    assert words in complaint(kernel, body)


@pytest.mark.parametrize(("blocks", "threads"), [(0, THREADS), (1, THREADS + 1)])
def test_launch_limits_hold(blocks, threads):
    assert "cannot launch" in complaint(kernel, REVERSE, blocks, threads)


def copy_past_an_allocation(device):
    device.download(device.allocate(100), 101)


def copy_from_pageable_memory(device):
    device.cuMemcpyHtoDAsync_v2(device.allocate(4), b"four", 4, device.stream)


def free_twice(device):
    address = device.allocate(4)
    for _ in range(2):
        device.cuMemFreeAsync(address, device.stream)


def launch_after_free(device):
    address = device.allocate(4)
    device.cuMemFreeAsync(address, device.stream)
    device.launch("*p.out = 1;", address)
    device.cuStreamSynchronize(device.stream)


def use_on_another_stream(device):
    address = device.allocate(4)
    device.stream = create(device.cuStreamCreate, 1)
    device.download(address, 4)


def use_in_another_context(device):
    device.cuCtxSetCurrent(create(device.cuDevicePrimaryCtxRetain, 1))
    device.allocate(4)


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (copy_past_an_allocation, "run past an allocation of 100 bytes"),
        (copy_from_pageable_memory, "not within pinned memory"),
        (free_twice, "freed already"),
        (launch_after_free, "outside every live allocation"),
        (use_on_another_stream, "not allocated in stream order"),
        (use_in_another_context, "no stream of the current context"),
    ],
)
def test_a_misuse_of_memory_is_caught(scenario, words):
    assert words in complaint(scenario)


def look_before_and_after_waiting(device):
    address, event = device.upload(b"new"), create(device.cuEventCreate, 0)
    hosts = [device.pin(b"old"), device.pin(b"old")]
    device.cuMemcpyDtoHAsync_v2(hosts[0], address, 3, device.stream)
    device.cuEventRecord(event, device.stream)
    device.cuMemcpyDtoHAsync_v2(hosts[1], address, 3, device.stream)

    def look():
        return " ".join(ctypes.string_at(host, 3).decode() for host in hosts)

    seen = [look()]
    device.cuEventSynchronize(event)
    seen.append(look())
    device.cuStreamSynchronize(device.stream)
    return [*seen, look()]


def test_work_is_not_done_until_it_is_waited_for():
    assert result(look_before_and_after_waiting) == ["old old", "new old", "new new"]


def allocate_and_wait(device, size):
    device.allocate(size)
    device.cuStreamSynchronize(device.stream)


def test_running_out_of_memory_does_not_stick():
    assert result(allocate_and_wait, 1000, memory=1000) is None
    refusal = result(allocate_and_wait, 1001, memory=1000)
    assert refusal == {"refused": "cuMemAllocAsync gave 2", "sticky": False}


def test_a_lost_device_stays_lost(tmp_path):
    (tmp_path / "lost").touch()
    refusal = result(allocate_and_wait, 4, control=tmp_path)
    assert refusal == {"refused": "cuStreamSynchronize gave 214", "sticky": True}


def matmul(device, dtype, compute, transposed, mistake=None):
    """Two products with a bias. Gives the largest error, against NumPy on the same inputs."""
    import ml_dtypes
    import numpy as np

    element = {F32: np.float32, F64: np.float64, F16: np.float16, BF16: ml_dtypes.bfloat16}[dtype]
    m, n, k = 19, 261, 300
    random = np.random.default_rng(0)
    a, b, c, bias = (
        random.uniform(-1, 1, shape).astype(element)
        for shape in [(2, m, k), (2, k, n), (2, m, n), (m, 1)]
    )
    blas = Library("libcublasLt.so")

    def set_attribute(function, handle, attribute, value):
        function(handle, attribute, byref(value), ctypes.sizeof(value))

    def place(matrices, transpose=False):
        stored = matrices if transpose else matrices.swapaxes(1, 2)
        batches, columns, rows = stored.shape
        leading = rows + {"short columns": -1, "long columns": 1}.get(mistake, 0)
        layout = create(blas.cublasLtMatrixLayoutCreate, dtype, rows, columns, leading)
        count = c_uint64(batches) if mistake == "wide attribute" else c_int32(batches)
        for attribute, value in [(BATCH_COUNT, count), (BATCH_STRIDE, c_uint64(leading * columns))]:
            set_attribute(blas.cublasLtMatrixLayoutSetAttribute, layout, attribute, value)
        return device.upload(stored.tobytes()) + 16 * (mistake == "offset"), layout

    scale_type, scale = (F64, ctypes.c_double) if dtype == F64 else (F32, c_float)
    operation = create(blas.cublasLtMatmulDescCreate, compute, scale_type)
    for attribute, value in [
        (TRANSA, c_int32(transposed[0] != (mistake == "transpose"))),
        (TRANSB, c_int32(transposed[1])),
        (EPILOGUE, c_uint32(EPILOGUE_BIAS)),
        (BIAS_POINTER, c_void_p(device.upload(bias.tobytes()))),
    ]:
        set_attribute(blas.cublasLtMatmulDescSetAttribute, operation, attribute, value)

    operands = [place(a, transposed[0]), place(b, transposed[1]), place(c), place(c)]
    handle, preference = create(blas.cublasLtCreate), create(blas.cublasLtMatmulPreferenceCreate)
    algorithm, layouts = (c_uint64 * 12)(), [layout for _, layout in operands]
    blas.cublasLtMatmulAlgoGetHeuristic(
        handle, operation, *layouts, preference, 1, algorithm, byref(c_int32())
    )
    blas.cublasLtMatmul(
        *(handle, operation, byref(scale(0.125)), *operands[0], *operands[1]),
        *(byref(scale(2)), *operands[2], *operands[3], algorithm, None, 0, device.stream),
    )
    d = np.frombuffer(device.download(operands[3][0], c.nbytes), element).reshape(2, n, m)
    a, b, c, d, bias = (each.astype(np.float64) for each in (a, b, c, d, bias))
    return np.abs(d.swapaxes(1, 2) - (a @ b / 8 + 2 * c + bias)).max()


@pytest.mark.parametrize(
    ("dtype", "compute", "transposed", "least", "most"),
    [
        (F32, COMPUTE_32F, (False, False), 0, 1e-5),
        (F32, COMPUTE_TF32, (True, False), 1e-4, 2e-3),
        (F64, COMPUTE_64F, (False, True), 0, 1e-13),
        (F16, COMPUTE_32F, (True, True), 0, 2**-8),
        (BF16, COMPUTE_32F, (True, False), 0, 2**-5),
    ],
)
def test_a_matmul_has_the_precision_of_its_types(dtype, compute, transposed, least, most):
    assert least <= result(matmul, dtype, compute, transposed) <= most


@pytest.mark.parametrize(
    ("compute", "mistake", "words"),
    [
        (COMPUTE_32F, "short columns", "leading dimension"),
        (COMPUTE_32F, "long columns", "run past an allocation"),
        (COMPUTE_32F, "wide attribute", "takes 4 bytes, not 8"),
        (COMPUTE_32F, "transpose", "op(A) is 300x19"),
        (COMPUTE_32F, "offset", "lacks the alignment of 256 bytes"),
        (COMPUTE_TF32, None, "no matmul has compute type"),
    ],
)
def test_a_bad_matmul_is_caught(compute, mistake, words):
    assert words in complaint(matmul, F16, compute, (False, False), mistake)


def test_the_heuristic_can_be_made_to_find_nothing(tmp_path):
    (tmp_path / "no-algorithm").touch()
    refusal = result(matmul, F32, COMPUTE_32F, (False, False), control=tmp_path)
    assert refusal == {"refused": "cublasLtMatmulAlgoGetHeuristic gave 15", "sticky": False}


def test_the_real_nvrtc_compiles_a_kernel_and_explains_a_refusal():
    assert nvrtc.compile_cubin(KERNEL.replace("BODY", REVERSE), "sm_80").startswith(b"\x7fELF")
    with pytest.raises(nvrtc.CompileError, match="BODY"):
        nvrtc.compile_cubin(KERNEL, "sm_90")


def main(scenario, arguments):
    device = Device()
    try:
        return globals()[scenario](device, *json.loads(arguments))
    except Refused as refusal:
        sticky = device.library.cuMemGetInfo_v2(byref(c_uint64()), byref(c_uint64())) != 0
        return {"refused": str(refusal), "sticky": sticky}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
