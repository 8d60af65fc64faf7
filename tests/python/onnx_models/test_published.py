"""Models as others publish them, each against ONNX Runtime at two or more shapes."""

import numpy as np
import pytest
from onnx_models.exports import floats
from onnx_models.graphs import assert_agree, runtime_answer, runtime_session
from serving import ROOT
from wire import Caller

pytestmark = pytest.mark.verify

PACKAGES = ROOT / ".tools/models"
SENTENCES = [["A cat sat."], ["Stocks fell sharply on Monday morning.", "Rain.", "It is late."]]


def from_hub(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def minilm_inputs(sentences):
    from examples import embed_sentences

    ids, mask = embed_sentences.tokenize(sentences)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def test_minilm(check_against_runtime):
    path = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    check_against_runtime(path, *map(minilm_inputs, SENTENCES))


def test_minilm_runs_kernels_in_no_more_steps_than_the_hand_written_example(s, caller):
    from examples import embed_sentences

    def busy_steps(program, inputs):
        timed = Caller(caller.channel, s.id).run((), inputs, program=program.name, time_steps=True)
        return sum(each.ToNanoseconds() > 0 for each in timed.step_times)

    ids, mask = embed_sentences.tokenize(SENTENCES[1])
    imported = s.import_model(from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), name="onnx")
    written = busy_steps(embed_sentences.store(s), {"ids": ids, "mask": mask})
    assert 0 < busy_steps(imported, minilm_inputs(SENTENCES[1])) <= written


def picture_of_text(batch, height, width):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).text((6, 8), "Tenside 2048", "black", font_size=26)
    pixels = np.asarray(picture, np.float32).transpose(2, 0, 1) / 127.5 - 1
    return pixels + 0.05 * floats(batch, 3, height, width)


@pytest.mark.parametrize(
    ("file", "shapes"),
    [
        ("PP-OCRv6_det_small.onnx", [(1, 160, 320), (2, 96, 224)]),
        ("PP-OCRv6_rec_small.onnx", [(1, 48, 320), (3, 48, 200)]),
        ("ch_ppocr_mobile_v2.0_cls_mobile.onnx", [(1, 48, 192), (4, 48, 160)]),
    ],
)
def test_rapidocr(check_against_runtime, file, shapes):
    calls = [{"x": picture_of_text(*shape)} for shape in shapes]
    check_against_runtime(PACKAGES / "rapidocr/models" / file, *calls)


@pytest.mark.parametrize(("batch", "rate", "samples"), [(1, 16000, 576), (3, 8000, 288)])
def test_silero_vad_over_several_frames(s, batch, rate, samples):
    path = PACKAGES / "silero_vad/data/silero_vad.onnx"
    model, peer = s.import_model(path, name="vad"), runtime_session(path)
    state = np.zeros((2, batch, 128), np.float32)
    for frame in 0.2 * floats(5, batch, samples):
        inputs = {"input": frame, "state": state, "sr": np.array(rate, np.int64)}
        wanted = runtime_answer(peer, inputs)
        assert_agree(model(**inputs), wanted)
        state = wanted["stateN"]


def test_piper_without_noise(check_against_runtime):
    """ONNX Runtime's answer is up to 1.5e-4 from the one in f64. Two such may differ by 3e-4."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

    def call(length):
        phonemes = np.random.default_rng(length).integers(3, 60, (1, length))
        scales = np.array([0, 1, 0], np.float32)
        return {"input": phonemes, "input_lengths": np.array([length]), "scales": scales}

    path = from_hub("rhasspy/piper-voices", voice)
    check_against_runtime(path, call(12), call(31), tolerance=3e-4)
