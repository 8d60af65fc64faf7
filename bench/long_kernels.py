"""One step of each kernel family that runs for seconds, on operands that take little memory."""

import dataclasses
from typing import Any

from tenside.v1.step_pb2 import Step


@dataclasses.dataclass(frozen=True)
class LongKernel:
    operands: list[Step]
    """Run beforehand. Their outputs are kept under their own names."""
    step: Step


def step(op: str, output: str, **fields: Any) -> Step:
    cases: dict[str, Any] = {op: fields}
    return Step(outputs=output.split(), **cases)


def normal(name: str, *shape: int, dtype: str = "F32") -> list[Step]:
    return [
        step("random_normal", name, shape=shape, seed=1, std=20),
        step("to_dtype", name, input=name, dtype=f"DTYPE_{dtype}"),
    ]


def repeated(name: str, *shape: int, dtype: str = "F32") -> list[Step]:
    """One row, broadcast."""
    return [
        *normal(name, shape[-1], dtype=dtype),
        step("broadcast_to", name, input=name, shape=shape),
    ]


def _square(dtype: str) -> LongKernel:
    product = step("matmul", "y", a="x", b="x", transpose_b=True)
    return LongKernel(repeated("x", 4096, 1 << 18, dtype=dtype), product)


# Kernels that only move memory need a result of 4 GiB to last, and are stopped before most of it
# has been touched.
_ROWS = repeated("x", 1 << 18, 4096)
_INDICES = [
    step("random_uniform", "i", shape=[1 << 18], high=4096),
    step("to_dtype", "i", input="i", dtype="DTYPE_I64"),
]
_SPREAD = [step("broadcast_to", name, input=name, shape=[1 << 14, 1 << 18]) for name in "iu"]

MATMUL = _square("F32")
KERNELS = {
    "matmul, f32": MATMUL,
    "matmul, i8": _square("I8"),
    "matmul, q4_0 weights": LongKernel(
        [*repeated("x", 1 << 15, 1 << 13), *normal("w", 4096, 1 << 13, dtype="Q4_0")],
        step("matmul", "y", a="x", b="w", transpose_b=True),
    ),
    "matmul, one row": LongKernel(
        [*normal("x", 1, 1 << 20), *repeated("w", 1 << 20, 1 << 20)],
        step("matmul", "y", a="x", b="w", transpose_b=True),
    ),
    "attention": LongKernel(
        normal("x", 1, 1, 1 << 17, 64), step("attention", "y", query="x", key="x", value="x")
    ),
    "convolution": LongKernel(
        [*normal("x", 1, 64, 512, 512), *normal("w", 64, 64, 31, 31)],
        step("conv2d", "y", input="x", weight="w"),
    ),
    "pooling": LongKernel(
        normal("x", 1, 1, 4096, 4096),
        step("max_pool2d", "y", input="x", kernel_size=[2048], stride=[1]),
    ),
    "resize": LongKernel(
        normal("x", 1, 1, 1024, 1024),
        step("resize", "y", input="x", size=[1 << 15, 1 << 15], mode="RESIZE_MODE_BICUBIC"),
    ),
    "reduction": LongKernel(repeated("x", 1 << 20, 1 << 18), step("sum", "y", input="x")),
    "top_k": LongKernel(repeated("x", 1 << 18, 1 << 18), step("top_k", "y z", input="x", k=10)),
    "sort, one row": LongKernel(normal("x", 1 << 26), step("argsort", "y", input="x")),
    "scan": LongKernel(_ROWS, step("cumulative_sum", "y", input="x", axis=0)),
    "softmax": LongKernel(_ROWS, step("softmax", "y", input="x")),
    "elementwise": LongKernel(_ROWS, step("pow", "y", a="x", b="x")),
    "copy, transposed": LongKernel(
        [*normal("x", 4096, 4096), step("transpose", "x", input="x")],
        step("tile", "y", input="x", repetitions=[64, 1]),
    ),
    "gather": LongKernel(
        [*normal("x", 4096, 4096), *_INDICES],
        step("take", "y", input="x", indices="i", axis=1),
    ),
    "scatter": LongKernel(
        [*normal("x", 1 << 14, 4096), *normal("u", 1 << 18), *_INDICES, *_SPREAD],
        step("scatter", "y", input="x", indices="i", updates="u", axis=1),
    ),
    "quantize to q4_k": LongKernel(_ROWS, step("to_dtype", "y", input="x", dtype="DTYPE_Q4_K")),
    "random": LongKernel([], step("random_normal", "y", shape=[1 << 30])),
}
