"""Builds small ONNX models, and compares answers with ONNX Runtime's."""

import os

import numpy as np

OPSET = 21
# The newest that every supported ONNX Runtime reads.
IR_VERSION = 10


def model_of(nodes, inputs, outputs=("y",), weights=None, opset=OPSET, shapes=None):
    """A model whose inputs have the types of the arrays in `inputs`, a dict.

    `shapes` may give an input another declared shape, with names for its lengths that vary.
    """
    from onnx import helper, numpy_helper

    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            (shapes or {}).get(name, array.shape),
        )
        for name, array in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", declared, results, stored)
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 3}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def node(op, inputs, outputs="y", **attributes):
    """`inputs` and `outputs` are names with spaces between them. A `_` leaves one out."""
    from onnx import helper

    def names(text):
        return ["" if name == "_" else name for name in text.split()]

    return helper.make_node(op, names(inputs), names(outputs), **attributes)


def single_node(op, inputs, weights=None, outputs=("y",), opset=OPSET, shapes=None, **attributes):
    """A model of one node, which reads the inputs and then the weights."""
    only = node(op, " ".join([*inputs, *(weights or {})]), " ".join(outputs), **attributes)
    return model_of([only], inputs, outputs, weights, opset, shapes)


def ml_node(op, inputs, outputs=("y",), opset=3, **options):
    """As `single_node`, for an op of `ai.onnx.ml` in this version of that domain."""
    model = single_node(op, inputs, outputs=outputs, domain="ai.onnx.ml", **options)
    [imported] = [each for each in model.opset_import if each.domain == "ai.onnx.ml"]
    imported.version = opset
    return model


def runtime_session(path, optimised=True):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def runtime_answer(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_agree(got, wanted, tolerance=1e-4):
    """Floats may be off by `tolerance` times the largest of their output. Others must be equal."""
    assert sorted(got) == sorted(wanted)
    for name, expected in wanted.items():
        actual = np.asarray(got[name])
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected, name)
        else:
            wide = expected.astype(float)
            largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
            np.testing.assert_allclose(
                actual.astype(float), wide, 0, tolerance * largest, True, name
            )
