"""ONNX Runtime and OpenVINO as contenders on an ONNX file, each set up as a careful user would.

The work makes each of some calls in turn, and gives the first result of each. If there is only one
call, the runtime is told its shapes beforehand.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.peer import Work
from bench.subject import memory_bytes

# The inputs of one call, by name.
Call = dict[str, NDArray[Any]]


def symbolic_sizes(path: Path, call: Call) -> dict[str, int]:
    """The size that `call` gives to each named axis of the file's inputs."""
    import onnx

    return {
        axis.dim_param: size
        for own in onnx.load(path).graph.input
        for axis, size in zip(own.type.tensor_type.shape.dim, call[own.name].shape, strict=True)
        if axis.dim_param
    }


def onnx_runtime_session(path: Path, sizes: dict[str, int], threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Some trained weights are subnormal, which makes products many times slower.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def onnx_runtime_peak_bytes(
    path: Path, calls: Sequence[Call], sizes: dict[str, int], threads: int
) -> int:
    """What opening the model and calling it add to the resident memory of a new process."""
    import onnxruntime  # noqa: F401

    idle_bytes = memory_bytes(os.getpid(), "VmRSS")
    session = onnx_runtime_session(path, sizes, threads)
    # It plans its memory in the first call with some shapes, and uses that plan from the second.
    for call in [*calls, *calls]:
        session.run(None, call)
    return memory_bytes(os.getpid(), "VmHWM") - idle_bytes


def onnx_runtime_work(
    path: Path, calls: Sequence[Call], sizes: dict[str, int], threads: int
) -> Work:
    session = onnx_runtime_session(path, sizes, threads)
    output = session.get_outputs()[0].name
    results = [np.zeros_like(session.run([output], call)[0]) for call in calls]
    bindings = [session.io_binding() for _ in calls]
    for binding, call, result in zip(bindings, calls, results, strict=True):
        for name, array in call.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(output, "cpu", 0, result.dtype, result.shape, result.ctypes.data)

    def work() -> object:
        for binding in bindings:
            session.run_with_iobinding(binding)
        return results

    return work


def openvino_work(path: Path, calls: Sequence[Call], threads: int) -> Work:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if len(calls) == 1:
        model.reshape(_shapes(calls[0]))
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it computes in bf16 or f16 where the CPU can, and uses one thread a core.
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()

    def infer(call: Call) -> Any:
        return request.infer(call, share_inputs=True, share_outputs=True)[0]

    # Each call overwrites the result of the one before.
    results = [infer(call).copy() for call in calls]

    def work() -> object:
        for call in calls:
            infer(call)
        return results

    return work


def count_multiply_adds(path: Path, calls: Sequence[Call]) -> int:
    """Those of the products and convolutions as the file writes them, over all the calls.

    OpenVINO's reader works out every shape, which ONNX's own inference does not.
    """
    import openvino

    model = openvino.Core().read_model(path)
    total = 0
    for call in calls:
        model.reshape(_shapes(call))
        total += sum(map(_multiply_adds, model.get_ops()))
    return total


def _multiply_adds(op: Any) -> int:
    kind = op.get_type_name()
    if kind != "MatMul" and "Convolution" not in kind:
        return 0
    x, weights = (list(op.get_input_shape(nth)) for nth in range(2))
    y = list(op.get_output_shape(0))
    if kind == "MatMul":
        return int(math.prod(y) * x[-2 if op.get_attributes()["transpose_a"] else -1])
    filter_size = math.prod(weights[2 if kind.startswith("Group") else 1 :])
    return int(math.prod(x if kind.endswith("BackpropData") else y) * filter_size)


def _shapes(call: Call) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in call.items()}
