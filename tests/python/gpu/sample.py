"""A part of the conformance suite that uses every kernel template, in both of its forms."""

OPS = [
    *("add", "sum", "cumulative_sum", "take", "scatter", "softmax", "layer_norm", "matmul"),
    *("conv1d", "attention", "max_pool2d", "resize", "random_normal"),
]
SAMPLE = [
    *(
        f"tests/python/conformance/test_ops.py::test_op_agrees_with_its_reference[{op}]"
        for op in OPS
    ),
    "tests/python/conformance/test_corners.py",
]
