"""ONNX's node tests, as the installed `onnx` package generates them, on plain and strided inputs.

Run with `-s` for the counts, and for why each unmapped case is.
"""

import collections
import warnings

import grpc
import numpy as np
import pytest
import wire
from conformance import layouts
from onnx_nodes.builder import TRANSLATIONS, Builder, Unmapped, name_of, needs
from onnx_nodes.known_failures import KNOWN_FAILURES
from onnx_nodes.translations import elementwise, layers, layout, reduce, window  # noqa: F401

pytestmark = pytest.mark.ci

LAYOUTS = (layouts.contiguous, *layouts.STRIDED)


def single_node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [c for c in cases if len(c.model.graph.node) == 1 and "_expanded" not in c.name]


def plain(value):
    import onnx

    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def as_array(value):
    value = plain(value)
    needs(isinstance(value, np.ndarray | np.generic), "a sequence or an optional")
    name_of(value.dtype)
    return np.asarray(value)


def translate(case, arrange):
    """The builder, and each output's value with the array that ONNX expects."""
    from onnx.helper import get_attribute_value

    [node], [(inputs, outputs)] = case.model.graph.node, case.data_sets
    needs(node.op_type in TRANSLATIONS, "an op that is not one of Tenside's")
    builder, inputs = Builder(arrange, node.op_type, len(node.output)), iter(inputs)
    values = [builder.input(as_array(next(inputs))) if name else None for name in node.input]
    expected = [as_array(output) for output in outputs]
    attributes = {each.name: plain(get_attribute_value(each)) for each in node.attribute}
    results = TRANSLATIONS[node.op_type](builder, *values, **attributes)
    results = results if isinstance(results, list) else [results]
    results = [result for result, name in zip(results, node.output, strict=False) if name]
    return builder, list(zip(results, expected, strict=True))


def failure_of(case, arrange, caller, device):
    builder, outputs = translate(case, arrange)
    try:
        names = [value.name for value, _ in outputs]
        arrays = caller.fetch(builder.steps, builder.inputs, names, device=device)
        for got, (_, wanted) in zip(arrays, outputs, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), "another type"
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(got, wanted)
            else:
                # As in ONNX's own runner, bf16 may be off by its last two bits.
                rtol = (
                    max(case.rtol, 2**-6)
                    if wanted.dtype == wire.NUMPY_DTYPES["bf16"]
                    else case.rtol
                )
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)
    except grpc.RpcError as error:
        return f"{arrange.__name__}: {error.details()}"
    except AssertionError as error:
        return f"{arrange.__name__}: {' '.join(str(error).split())[:330]}"
    return None


def test_at_least_600_cases_pass_and_none_fails_without_a_listed_reason(caller, device):
    passed, failed, unmapped = 0, {}, collections.Counter()
    for case in single_node_cases():
        try:
            failures = [failure_of(case, arrange, caller, device) for arrange in LAYOUTS]
        except Unmapped as reason:
            unmapped[str(reason)] += 1
            continue
        passed += not any(failures)
        if any(failures):
            failed[case.name] = next(filter(None, failures))

    print(f"\n{passed} passed, {len(failed)} failed, {unmapped.total()} unmapped")
    print(
        *(f"failed: {name}: {KNOWN_FAILURES.get(name, how)}" for name, how in failed.items()),
        sep="\n",
    )
    print(*(f"unmapped: {count}: {reason}" for reason, count in unmapped.most_common()), sep="\n")
    assert sorted(failed) == sorted(KNOWN_FAILURES)
    assert passed >= 600
