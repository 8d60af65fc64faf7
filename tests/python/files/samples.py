"""Tensors for files, and the formats' own libraries as writers."""

import json
import struct

import gguf
import numpy as np
from wire import NUMPY_DTYPES

IN_NUMPY = [
    name for name, dtype in NUMPY_DTYPES.items() if dtype.kind in "biu" or name[1:].isdigit()
]


def sample(*shape, dtype="f32", seed=0):
    values = np.random.default_rng(seed).uniform(0, 100, shape)
    return np.asarray(values > 50 if dtype == "bool" else values).astype(NUMPY_DTYPES[dtype])


def assert_same_arrays(got, want):
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        native = array.astype(array.dtype.newbyteorder("="))
        assert (got[name].dtype, got[name].shape) == (native.dtype, native.shape), name
        assert got[name].tobytes() == native.tobytes(), name


def write_gguf(path, tensors, prepare=lambda writer: None):
    """A tensor is an array, or a pair of block bytes and their type."""
    writer = gguf.GGUFWriter(path, "sample")
    prepare(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def edit_safetensors_header(path, edit=lambda header: None, misalign=0):
    """Rewrites a file's header, and leaves its data `misalign` bytes past a multiple of 8."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    edit(header)
    text = json.dumps(header).encode()
    text += b" " * ((misalign - len(text)) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


def raw_safetensors(header, data=b""):
    """A file with any text as its header, which no library would write."""
    text = header.encode()
    return len(text).to_bytes(8, "little") + text + data


def gguf_string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_tensor(name, sizes, offset, kind=gguf.GGMLQuantizationType.F32):
    """A row of the table of tensors. The sizes are innermost first."""
    return gguf_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def gguf_value(key, kind, content):
    return gguf_string(key) + struct.pack("<I", kind) + content


def raw_gguf(tensors=(), values=(), data=b""):
    """A file of any rows from `gguf_tensor` and `gguf_value`, which no library would write."""
    header = b"".join(
        [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(values)), *values, *tensors]
    )
    return header + bytes(-len(header) % 32) + data
