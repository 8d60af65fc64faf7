"""Small sound models in every format, written by the formats' own libraries."""

import io
import json
import pathlib
import tempfile
import zipfile

import gguf
import numpy as np
import safetensors.numpy
from files.samples import sample, write_gguf

TENSORS = {
    "w0": sample(2, 32),
    "half": sample(3, dtype="f16"),
    "ids": sample(2, 1, 2, dtype="i64"),
    "none": sample(0, 3),
}


def gguf_file(tensors, prepare):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "m.gguf")
        write_gguf(path, tensors, prepare)
        return path.read_bytes()


def whole_gguf():
    def prepare(writer):
        writer.add_custom_alignment(16)
        writer.add_array("pieces", ["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_float32("eps", 1e-5)
        writer.add_bool("flag", True)

    blocks = {}
    for kind in (gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q2_K):
        size = gguf.GGML_QUANT_SIZES[kind][1]
        blocks[kind.name] = (sample(1, size, dtype="u8"), kind)
    return {"m.gguf": gguf_file(TENSORS | blocks, prepare)}


def split_gguf():
    def part(name):
        return gguf_file({name: TENSORS[name]}, lambda writer: writer.add_uint16("split.count", 2))

    return {"m-00001-of-00002.gguf": part("w0"), "m-00002-of-00002.gguf": part("ids")}


def whole_safetensors():
    tensors = TENSORS | {"scalar": sample(dtype="bool")}
    return {"m.safetensors": safetensors.numpy.save(tensors, {"format": "np"})}


def sharded_safetensors():
    shard_of = {"w0": "a.safetensors", "ids": "b.safetensors"}
    files = {path: safetensors.numpy.save({name: TENSORS[name]}) for name, path in shard_of.items()}
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": shard_of}).encode()}


def npy_file(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def npz_file(members, compression, zip64=False):
    """As NumPy writes it, but with no clock time in it."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            info.compress_type = compression
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(content)
    return file.getvalue()


def sound_models():
    """The files of each model by name. Loading the last file loads the model."""
    turned = np.asfortranarray(sample(2, 3, 2).astype(">f8"))
    members = {"w0": npy_file(TENSORS["w0"]), "turned": npy_file(turned)}
    return {
        "gguf": whole_gguf(),
        "gguf-split": split_gguf(),
        "safetensors": whole_safetensors(),
        "safetensors-sharded": sharded_safetensors(),
        "numpy-npy": {"x.npy": members["w0"]},
        "numpy-npy-fortran": {"x.npy": npy_file(turned, (3, 0))},
        "numpy-npz": {"x.npz": npz_file(members, zipfile.ZIP_STORED)},
        "numpy-npz-compressed": {"x.npz": npz_file(members, zipfile.ZIP_DEFLATED, zip64=True)},
    }
