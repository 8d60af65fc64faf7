"""ONNX's node cases on numeric tensors, as the installed `onnx` package generates them.

Each is imported and called. Run with `-s` for the counts, and for why each refused case is.
"""

import collections
import re
import warnings

import numpy as np
import pytest
import tenside as ts

pytestmark = pytest.mark.ci

MIN_SHARE_THAT_PASSES = 0.9
# What these cases expect is one draw of NumPy's generator. test_sampling.py checks distributions.
SAMPLING_OPS = {"Bernoulli", "RandomUniformLike"}


def inverse_dft(x, *_):
    spectrum = np.fft.ifft(x.astype(float) @ [1, 1j], axis=1)
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def causal_attention(query, key, value):
    scores = query.astype(float) @ key.astype(float).swapaxes(-1, -2) / query.shape[-1] ** 0.5
    weights = np.tril(np.exp(scores))
    return weights / weights.sum(axis=-1, keepdims=True) @ value.astype(float)


# The rounding in what these cases expect takes up their tolerance. The same tolerance is applied to
# the answer in f64 instead.
EXACT_ANSWERS = {
    "test_dft_inverse": inverse_dft,
    "test_dft_inverse_opset19": inverse_dft,
    "test_attention_4d_causal_fp16_expanded": causal_attention,
}


def numeric_cases():
    from onnx import TensorProto
    from onnx.backend.test.case.node import collect_testcases

    def is_numeric(value):
        declared = value.type
        is_tensor = declared.HasField("tensor_type")
        return is_tensor and declared.tensor_type.elem_type != TensorProto.STRING

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [c for c in cases if all(map(is_numeric, [*c.model.graph.input, *c.model.graph.output]))]


def as_array(value):
    from onnx import TensorProto, numpy_helper

    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case, model):
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        got = model(**{own.name: as_array(x) for own, x in zip(graph.input, inputs, strict=True)})
        for output, expected in zip(graph.output, outputs, strict=True):
            actual, wanted = np.asarray(got[output.name]), as_array(expected)
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), "another type"
            if case.name in EXACT_ANSWERS:
                wanted = EXACT_ANSWERS[case.name](*inputs)
            if any(node.op_type in SAMPLING_OPS for node in graph.node):
                assert set(np.unique(actual)) <= {0, 1}
            elif wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, wanted)
            else:
                # As in ONNX's own runner, bf16 may be off by its last two bits.
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    actual.astype(float), wanted.astype(float), rtol, case.atol
                )


def test_nine_in_ten_cases_pass_and_each_of_the_others_is_refused_by_name(server, tmp_path):
    cases = numeric_cases()
    refused, failed = collections.Counter(), {}
    path = tmp_path / "model.onnx"
    with ts.connect(server.address, timeout=120) as client, client.session() as s:
        for case in cases:
            path.write_bytes(case.model.SerializeToString())
            try:
                model = s.import_model(path, name="model")
            except ts.Error as error:
                named = re.search(r"does not support: (.*?) \(.*?at \".*?\"\)([^;]*)", str(error))
                if error.reason == "UNSUPPORTED" and named:
                    refused["".join(named.groups())] += 1
                else:
                    failed[case.name] = str(error)
                continue
            try:
                check(case, model)
            except (AssertionError, ts.Error) as error:
                failed[case.name] = " ".join(str(error).split())[:300]

    passed = len(cases) - refused.total() - len(failed)
    print(f"\n{passed} of {len(cases)} passed, and {refused.total()} were refused")
    print(*(f"{count}: {reason}" for reason, count in refused.most_common()), sep="\n")
    assert failed == {}
    assert passed >= MIN_SHARE_THAT_PASSES * len(cases)
