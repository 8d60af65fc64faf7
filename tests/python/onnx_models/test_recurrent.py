"""RNN, GRU and LSTM agree with ONNX Runtime."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import assert_agree, model_of, node

pytestmark = pytest.mark.ci

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
WIDTH, HIDDEN = 6, 5


def sample(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.7, shape).astype(np.float32)


def layer(op, given="B h", direction="forward", **attributes):
    """A model of one layer, and two calls of it. `given` names its optional inputs."""
    directions = 2 if direction == "bidirectional" else 1
    rows = GATES[op] * HIDDEN
    is_batch_first = attributes.get("layout") == 1

    def laid_out(shape):
        return [shape[1], shape[0], shape[2]] if is_batch_first else shape

    def call(steps, lengths):
        states = laid_out([directions, len(lengths), HIDDEN])
        inputs = {
            "X": sample(*laid_out([steps, len(lengths), WIDTH])),
            "lengths": np.array(lengths, np.int32),
            "h": sample(*states, seed=1),
            "c": sample(*states, seed=2),
        }
        return {name: x for name, x in inputs.items() if name in listed}

    weights = {
        "W": sample(directions, rows, WIDTH),
        "R": sample(directions, rows, HIDDEN),
        "B": sample(directions, 2 * rows),
        "P": sample(directions, 3 * HIDDEN),
    }
    optional = ["B", "lengths", "h", "c", "P"][: 5 if "LSTM" in op else 3]
    listed = ["X", "W", "R", *(name if name in given.split() else "_" for name in optional)]
    weights = {name: x for name, x in weights.items() if name in listed}
    outputs = "Y Yh Yc" if "LSTM" in op else "Y Yh"
    only = node(
        op, " ".join(listed), outputs, hidden_size=HIDDEN, direction=direction, **attributes
    )
    state = laid_out([directions, "batch", HIDDEN])
    shapes = {
        "X": laid_out(["steps", "batch", WIDTH]),
        "lengths": ["batch"],
        "h": state,
        "c": state,
    }
    calls = [call(7, [7, 3, 0, 1]), call(1, [1])]
    return model_of([only], calls[0], outputs.split(), weights, shapes=shapes), *calls


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["", "B h c", "B lengths h c P"])
def test_directions_and_optional_inputs(check_against_runtime, op, direction, given):
    check_against_runtime(*layer(op, given, direction))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
        ("GRU", {"clip": 0.4}),
        ("RNN", {"clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Elu", "Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.8, 0.9],
                "activation_beta": [0.4, 1.2],
            },
        ),
        (
            "LSTM",
            {
                "activations": [
                    *["Sigmoid", "Affine", "LeakyRelu"],
                    *["HardSigmoid", "Softplus", "ThresholdedRelu"],
                ],
                "activation_alpha": [0.3, 0.1, 0.2, 0.5],
                "activation_beta": [0.1, 0.5],
            },
        ),
    ],
)
def test_attributes(check_against_runtime, op, attributes):
    check_against_runtime(*layer(op, "B h c P", "bidirectional", **attributes))


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_the_batch_may_come_first(s, path_of, op):
    """ONNX Runtime lacks this layout, so the other one is the reference."""
    usual, inputs, _ = layer(op, "B lengths h c", "bidirectional")
    wanted = s.import_model(path_of(usual))(**inputs)
    turned = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in inputs.items()}
    model = layer(op, "B lengths h c", "bidirectional", layout=1)[0]
    got = s.import_model(path_of(model))(**turned)
    assert_agree(got, {name: np.moveaxis(x, -2, 0) for name, x in wanted.items()})


@pytest.mark.parametrize("length", [-1, 8])
def test_a_length_out_of_range_is_an_error(s, path_of, length):
    model, inputs, _ = layer("GRU", "lengths")
    inputs["lengths"][1] = length
    with pytest.raises(ts.IndexOutOfRange):
        s.import_model(path_of(model))(**inputs)


@pytest.mark.parametrize("per_channel", [False, True])
def test_an_lstm_from_onnx_runtimes_quantiser(
    check_against_runtime, path_of, tmp_path, per_channel
):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, *calls = layer("LSTM", "B h c", "bidirectional")
    path = tmp_path / "quantised.onnx"
    quantize_dynamic(path_of(model), path, per_channel=per_channel, reduce_range=True)
    assert [each.op_type for each in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    # With several sequences, ONNX Runtime's rounding depends on how its threads share them.
    first = {name: x[:, :1] for name, x in calls[0].items()}
    check_against_runtime(path, first, calls[1])
