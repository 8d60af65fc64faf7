"""Spectra agree with NumPy's, and window functions and mel filters with ONNX Runtime's."""

import numpy as np
import pytest
from onnx_models.draws import Draws
from onnx_models.graphs import assert_agree, model_of, node, single_node

pytestmark = pytest.mark.ci

TRANSFORMS = {
    "fft": {},
    "ifft": dict(inverse=1),
    "rfft": dict(onesided=1),
    "irfft": dict(inverse=1, onesided=1),
}


def to_complex(x):
    wide = x.astype(float)
    return wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]


def from_complex(z):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(np.float32)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("length", [None, 7, 16, 2049])
def test_dft(s, path_of, name, length):
    draw = Draws(0)
    parts = 1 if name == "rfft" else 2
    calls = [draw.floats(1, 12, 3, parts), draw.floats(2, 5, 1, parts)]
    stored = {"axis": np.array(-3)} | ({"length": np.array(length)} if length else {})
    only = node("DFT", "x length axis" if length else "x _ axis", **TRANSFORMS[name])
    shapes = {"x": [None, None, None, parts]}
    model = model_of([only], {"x": calls[0]}, weights=stored, shapes=shapes)
    imported = s.import_model(path_of(model), name="model")
    for x in calls:
        wanted = getattr(np.fft, name)(to_complex(x), length, axis=1)
        assert_agree(imported(x=x), {"y": from_complex(wanted)}, 1e-6)


def test_dft_of_a_signal_too_long_for_a_square_matrix(s, path_of):
    x = Draws(0).floats(1, 100_003, 1)
    imported = s.import_model(path_of(single_node("DFT", {"x": x})), name="model")
    assert_agree(imported(x=x), {"y": from_complex(np.fft.fft(to_complex(x)))}, 1e-6)


@pytest.mark.parametrize("parts, onesided", [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize("length, step", [(400, 160), (15, 20)])
def test_stft(s, path_of, parts, onesided, length, step):
    draw = Draws(0)
    calls = [draw.floats(1, 1000, parts), draw.floats(2, 721, parts)]
    stored = {"step": np.array(step), "window": draw.floats(length)}
    shapes = {"x": ["batch", "samples", parts]}
    model = single_node("STFT", {"x": calls[0]}, stored, shapes=shapes, onesided=onesided)
    imported = s.import_model(path_of(model), name="model")
    for x in calls:
        frames = np.lib.stride_tricks.sliding_window_view(to_complex(x), length, 1)[:, ::step]
        wanted = (np.fft.rfft if onesided else np.fft.fft)(frames * stored["window"])
        assert_agree(imported(x=x), {"y": from_complex(wanted)}, 1e-6)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_window_functions(check_against_runtime, op, periodic):
    calls = [{"size": np.array(size)} for size in (7, 400)]
    check_against_runtime(single_node(op, calls[0], periodic=periodic), *calls)


def test_mel_weight_matrix(check_against_runtime):
    def call(bands, length, rate, lower, upper):
        counts = dict(bands=np.array(bands), length=np.array(length), rate=np.array(rate))
        return counts | dict(lower=np.array(lower, np.float32), upper=np.array(upper, np.float32))

    calls = [call(80, 400, 16000, 0, 8000), call(23, 1024, 22050, 125, 7600)]
    check_against_runtime(single_node("MelWeightMatrix", calls[0]), *calls)


def test_the_end_bins_of_a_real_signal_have_no_imaginary_part(s, path_of):
    x = Draws(0).floats(50, 20, 1)
    model = s.import_model(path_of(single_node("DFT", {"x": x}, onesided=1)), name="model")
    imaginary = model(x)["y"][:, [0, -1], 1]
    assert not imaginary.any()
    assert not np.signbit(imaginary).any()
