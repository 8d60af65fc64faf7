"""ggml itself, from llama.cpp, judges the GGUF files that Tenside writes and refuses."""

import itertools
import json
import pathlib
import shutil
import subprocess
import sys

import grpc
import pytest
from files.samples import gguf_tensor, raw_gguf, sample
from narrow.blocks import BLOCKS, encoded

pytestmark = pytest.mark.verify


def read_with_ggml(path):
    """Gives None for a file that ggml refuses."""
    library = pathlib.Path(shutil.which("llama-quantize")).parents[1] / "lib/libggml-base.so"
    reader = pathlib.Path(__file__).with_name("ggml_reader.py")
    done = subprocess.run([sys.executable, reader, library, path], capture_output=True, text=True)
    if "ggml refused the file" in done.stderr:
        return None
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_ggml_reads_every_dtype_and_the_longest_name(way_out, folder):
    want = {}
    for dtype in ["f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64"]:
        for shape in [(), (3,), (2, 0), (2, 1, 3, 5)]:
            name = f"{dtype}{shape}".ljust(63, "_")
            array = sample(*shape, dtype=dtype)
            way_out.session.upload(name, array)
            want[name] = [dtype, array.tobytes().hex()]
    for dtype in BLOCKS:
        tensor = encoded(way_out.session, sample(3, 256), dtype)
        way_out.session.upload(dtype, tensor)
        want[dtype] = [dtype, tensor.data.hex()]
    metadata = {"general.name": "Zoé", "empty": ""}
    way_out.save("m.gguf", metadata | {"general.alignment": "64"})
    assert read_with_ggml(folder / "m.gguf") == {"metadata": metadata, "tensors": want}


def test_a_layout_loads_if_and_only_if_ggml_reads_it(by_server, folder):
    verdicts = set()
    for size, first, second in itertools.product([0, 8, 9], [0, 2, 32], [0, 32, 36, 64]):
        table = [gguf_tensor(b"a", [size], first), gguf_tensor(b"b", [4], second)]
        (folder / "m.gguf").write_bytes(raw_gguf(table, data=bytes(128)))
        try:
            loads = bool(by_server.load("m.gguf").tensors)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            loads = False
        assert loads == (read_with_ggml(folder / "m.gguf") is not None), (size, first, second)
        verdicts.add(loads)
    assert verdicts == {True, False}
