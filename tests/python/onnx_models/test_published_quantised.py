"""Published models that magnify rounding errors, each against ONNX Runtime at two shapes.

A quantiser turns a difference in the last bit into a whole step, and Kokoro takes the sine of a
long sum and the angle of values near zero. So ONNX Runtime does not even agree with itself once the
weights move by one unit in the last place. Each model is therefore checked in two ways.

- In pieces: the model is cut at each such step, and every piece starts from ONNX Runtime's values.
  Its results must be within 1e-4 of the largest, as for any model.
- Whole: the distance from ONNX Runtime may be twice the largest that moving the weights gives.
  For Kokoro that compares mean spectra.
"""

import numpy as np
import pytest
from onnx_models.graphs import assert_agree, runtime_answer, runtime_session

pytestmark = pytest.mark.verify

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = [
    "The ferry to the island leaves twice a day, unless the wind is too strong for the harbour.",
    "Stocks fell sharply on Monday morning.",
    "Knead the dough for ten minutes, cover it with a damp cloth, and leave it in a warm place.",
]
NUDGES = 3


def load(repository, file):
    import onnx
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(repository, f"onnx/{file}"))


def sentences():
    def call(texts):
        from examples import embed_sentences

        ids, mask = embed_sentences.tokenize(texts)
        return {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }

    return [call(SENTENCES[:1]), call(SENTENCES)]


def utterances():
    """The phonemes of "hello" and "good morning", in a style of zeros."""
    settings = {"style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
    phonemes = [[50, 83, 54, 156, 31], [92, 156, 135, 46, 16, 55, 156, 76, 123, 56, 102, 112, 4]]
    return [{"input_ids": np.array([[0, *ids, 0]]), **settings} for ids in phonemes]


MODELS = [
    pytest.param(MINILM, "model_quantized.onnx", sentences, id="quantised MiniLM"),
    pytest.param(KOKORO, "model.onnx", utterances, id="Kokoro"),
    pytest.param(KOKORO, "model_quantized.onnx", utterances, id="quantised Kokoro"),
]


def sensitive_values(graph):
    """The values in which a small error has a large effect."""
    names = []
    for node in graph.node:
        is_phase = node.op_type == "Sin" and "sin_gen" in node.name
        if node.op_type in ("DynamicQuantizeLinear", "DynamicQuantizeLSTM") or is_phase:
            names.append(node.input[0])
        if node.op_type in ("STFT", "DynamicQuantizeLSTM"):
            names.append(node.output[0])
    given = {value.name for value in graph.input}
    return [name for name in dict.fromkeys(names) if name not in given]


def before_any_requantising(graph, answer):
    """A quantised LSTM cannot be cut between its steps, so this keeps each direction's first."""
    kept = {name: np.asarray(answer[name]) for name in answer}
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLSTM":
            steps = kept[node.output[0]]
            kept[node.output[0]] = np.stack([steps[0, 0], steps[-1, 1]])
    return kept


@pytest.mark.parametrize(("repository", "file", "make_calls"), MODELS)
def test_in_pieces(s, path_of, repository, file, make_calls):
    from onnx import TensorProto, helper

    calls = make_calls()
    model = load(repository, file)
    cuts = sensitive_values(model.graph)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    peer = runtime_session(path_of(model), optimised=False)
    answers = [runtime_answer(peer, inputs) for inputs in calls]

    for node in model.graph.node:
        node.input[:] = [f"{name}/given" if name in cuts else name for name in node.input]
    for name in cuts:
        shapes = zip(*(answer[name].shape for answer in answers), strict=True)
        shape = [first if first == second else None for first, second in shapes]
        given = helper.make_tensor_value_info(f"{name}/given", TensorProto.FLOAT, shape)
        model.graph.input.append(given)
    imported = s.import_model(path_of(model), name="model")
    for inputs, wanted in zip(calls, answers, strict=True):
        got = imported(**inputs, **{f"{name}/given": wanted[name] for name in cuts})
        assert_agree(*(before_any_requantising(model.graph, answer) for answer in (got, wanted)))


def nudge(model, seed):
    """Moves each f32 weight by one unit in the last place. Short lists are settings, and stay."""
    from onnx import TensorProto, numpy_helper

    rng = np.random.default_rng(seed)
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT and np.prod(weight.dims) >= 16:
            x = numpy_helper.to_array(weight)
            moved = np.nextafter(
                x, np.where(rng.random(x.shape) < 0.5, np.inf, -np.inf), dtype="f4"
            )
            weight.CopyFrom(numpy_helper.from_array(np.where(x == 0, x, moved), weight.name))
    return model


def with_real_end_bins(model):
    """Zeroes the imaginary parts of an STFT's first and last bins, as they are in exact arithmetic.

    ONNX Runtime leaves rounding noise there, whose sign makes Kokoro's angle either pi or -pi.
    """
    from onnx import helper, numpy_helper

    sizes = {weight.name: weight.dims for weight in model.graph.initializer}
    for index, stft in reversed(list(enumerate(model.graph.node))):
        if stft.op_type == "STFT":
            name, [length] = stft.output[0], sizes[stft.input[2]]
            is_kept = np.ones((length // 2 + 1, 2), bool)
            is_kept[[0, -1], 1] = False
            for suffix, array in [("is_kept", is_kept), ("zero", np.float32(0))]:
                model.graph.initializer.append(numpy_helper.from_array(array, f"{name}/{suffix}"))
            stft.output[0] = f"{name}/noisy"
            operands = [f"{name}/{suffix}" for suffix in ["is_kept", "noisy", "zero"]]
            model.graph.node.insert(index + 1, helper.make_node("Where", operands, [name]))
    return model


def mean_spectrum(waveform):
    """In decibels. Rounding moves a waveform's phase, and even its length."""
    frames = np.lib.stride_tricks.sliding_window_view(np.asarray(waveform)[0], 256)[::64]
    return 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(256))) + 1e-4).mean(axis=0)


def distance(answer, wanted):
    """The mean difference of two spectra, or the relative error of hidden states."""
    if "waveform" in answer:
        return np.abs(mean_spectrum(answer["waveform"]) - mean_spectrum(wanted["waveform"])).mean()
    got, wanted = np.asarray(answer["last_hidden_state"]), wanted["last_hidden_state"]
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(("repository", "file", "make_calls"), MODELS)
def test_whole(s, path_of, repository, file, make_calls):
    calls = make_calls()

    def runtime_answers(model):
        peer = runtime_session(path_of(with_real_end_bins(model)))
        return [runtime_answer(peer, inputs) for inputs in calls]

    imported = s.import_model(path_of(load(repository, file)), name="model")
    wanted = runtime_answers(load(repository, file))
    distances = list(map(distance, [imported(**inputs) for inputs in calls], wanted))
    spread = max(
        max(map(distance, runtime_answers(nudge(load(repository, file), seed)), wanted))
        for seed in range(NUDGES)
    )
    print(f"distances {np.round(distances, 4)}, ONNX Runtime's own up to {spread:.4f}")
    assert max(distances) <= 2 * spread
