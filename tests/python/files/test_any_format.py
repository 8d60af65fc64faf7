"""What holds on the way in, whatever the format."""

import os
import pickle
import zipfile

import gguf
import numpy as np
import pytest
from files.samples import assert_same_arrays, sample, write_gguf
from safetensors.numpy import save_file
from wire import dtype_name

WRITERS = {
    "safetensors": lambda path, tensors: save_file(tensors, path),
    "gguf": write_gguf,
    "npz": lambda path, tensors: np.savez(path, **tensors),
    "npy": lambda path, tensors: np.save(path, *tensors.values()),
}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"


@pytest.mark.parametrize("kind", WRITERS)
def test_upper_case_extensions_spaces_and_accents_change_nothing(way_in, folder, kind):
    tensors = {"poids d'été": sample(3, 4)}
    (folder / "Mes modèles").mkdir()
    WRITERS[kind](folder / f"clean.{kind}", tensors)
    path = f"Mes modèles/poids d'été.{kind.upper()}"
    (folder / f"clean.{kind}").rename(folder / path)
    way_in.load("Mes modèles" if kind in ("safetensors", "gguf") else path)
    assert_same_arrays(way_in.arrays(), tensors)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_short_anywhere_is_refused(way_in, folder, kind):
    tensors = {"w": sample(8, 8)} | ({} if kind == "npy" else {"z": sample(8, 8)})
    WRITERS[kind](folder / f"w.{kind}", tensors)
    whole = (folder / f"w.{kind}").read_bytes()
    for size in [*range(0, len(whole), 29), len(whole) - 1]:
        (folder / f"w.{kind}").write_bytes(whole[:size])
        message = way_in.refusal(f"w.{kind}")
        assert "cut short" in message, size
    # An archive's list of members is at its end.
    assert kind == "npz" or f'tensor "{list(tensors)[-1]}"' in message


def write_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("write", "naming"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"w": [1.0]})), "pickle"),
        (lambda path: path.write_bytes(pickle.dumps({"w": [1.0]}, protocol=2)), "pickle"),
        (write_checkpoint, "PyTorch pickle"),
        (lambda path: path.write_text(LFS_POINTER), "Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><html>Sign in</html>"), "not safetensors"),
        (os.mkfifo, "not a regular file"),
    ],
    ids=["pickle", "old pickle", "checkpoint", "lfs", "web page", "pipe"],
)
def test_other_files_are_called_what_they_are(way_in, folder, write, naming):
    write(folder / "model.safetensors")
    assert naming in way_in.refusal("model.safetensors")


def test_a_folder_of_pickles_says_so(way_in, folder):
    write_checkpoint(folder / "pytorch_model.bin")
    assert "pickles" in way_in.refusal("")


def test_a_missing_file_is_named(way_in):
    assert "absent.gguf" in way_in.refusal("absent.gguf", "FILE_NOT_FOUND", "NOT_FOUND")


def test_a_filter_that_matches_nothing_shows_what_there_is(way_in, folder):
    save_file({"encoder.w": sample(2)}, folder / "m.safetensors")
    assert "encoder.w" in way_in.refusal("m.safetensors", "INVALID_REQUEST", include=["decoder.*"])


MIXED = {
    "matrix": sample(4, 64),
    "odd": sample(4, 48),
    "vector": sample(64),
    "ids": sample(4, 64, dtype="i64"),
}


def test_conversion_to_blocks_leaves_vectors_and_integers_and_falls_back(way_in, folder):
    save_file(MIXED, folder / "m.safetensors")
    way_in.load("m.safetensors", dtype="q8_0", fallback_dtype="f16")
    blocks = gguf.quantize(MIXED["matrix"], gguf.GGMLQuantizationType.Q8_0).ravel()
    want = MIXED | {"matrix": blocks, "odd": MIXED["odd"].astype(np.float16)}
    assert_same_arrays(way_in.arrays(), want)
    assert dtype_name(way_in.handle("matrix").dtype) == "q8_0"


def test_a_width_that_is_not_whole_blocks_is_refused_without_a_fallback(way_in, folder):
    save_file(MIXED, folder / "m.safetensors")
    message = way_in.refusal("m.safetensors", "INVALID_SHAPE", dtype="q8_0")
    assert '"odd"' in message and "fallback" in message


def test_conversion_to_a_plain_float_takes_every_float_and_block(way_in, folder):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(MIXED["matrix"], kind)
    write_gguf(folder / "m.gguf", MIXED | {"matrix": (blocks, kind)})
    way_in.load("m.gguf", dtype="f16")
    floats = MIXED | {"matrix": gguf.dequantize(blocks, kind)}
    want = {name: array.astype(np.float16) for name, array in floats.items()}
    assert_same_arrays(way_in.arrays(), want | {"ids": MIXED["ids"]})
