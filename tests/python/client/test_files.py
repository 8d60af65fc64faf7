"""Loading, saving and streaming weight files, which the formats' own libraries write and read."""

import json
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from safetensors.numpy import load_file, save_file
from serving import serve

ARRAYS = {
    "layer.0.weight": normal(3, 32),
    "layer.1.weight": normal(2, 32).astype(np.float16),
    "ids[0]": np.arange(5),
    "scalar": np.array(2, np.float32),
    "empty": normal(0, 3),
}


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return tmp_path_factory.mktemp("volume")


@pytest.fixture(scope="module")
def client(volume):
    with serve(f"--volume=files={volume},rw") as server, ts.connect(server.address) as connected:
        yield connected


@pytest.fixture
def folder(volume, tmp_path):
    (volume / tmp_path.name).mkdir()
    return volume / tmp_path.name


@pytest.fixture(params=["load", "upload_file"])
def read(request, s, volume):
    """The server's way and the client's way to read a file, which must agree."""
    if request.param == "upload_file":
        return s.upload_file
    return lambda path, **options: s.load("files", path.relative_to(volume), **options)


def assert_holds(weights, arrays):
    assert weights.keys() == arrays.keys()
    assert_same([weights[name] for name in arrays], list(arrays.values()))


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("sizes", [1, 2])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_safetensors_come_with_their_metadata_under_the_prefix(read, folder):
    arrays = ARRAYS | {
        "bf16": normal(4).astype(ml_dtypes.bfloat16),
        "fp8": normal(4).astype(ml_dtypes.float8_e4m3fn),
        "flags": normal(4) > 0,
    }
    save_file(arrays, folder / "modèle 1.SAFETENSORS", {"format": "np"})
    weights = read(folder / "modèle 1.SAFETENSORS", prefix="m/")
    assert_holds(weights, arrays)
    assert (weights["scalar"].name, weights.metadata) == ("m/scalar", {"format": "np"})


@pytest.mark.parametrize(
    ("include", "names"),
    [
        ("layer.?.w*", ["layer.0.weight", "layer.1.weight"]),
        (["ids[0]", "s*"], ["ids[0]", "scalar"]),
    ],
)
def test_include_picks_tensors(read, folder, include, names):
    save_file(ARRAYS, folder / "m.safetensors")
    assert sorted(read(folder / "m.safetensors", include=include)) == names


@pytest.mark.parametrize("target", ["", "model.safetensors.index.json"])
def test_every_shard_is_read(read, folder, target):
    shard_of = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(ARRAYS)}
    for shard in set(shard_of.values()):
        save_file({n: a for n, a in ARRAYS.items() if shard_of[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_holds(read(folder / target), ARRAYS)


def test_gguf_blocks_stay_blocks(read, folder):
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(normal(3, 64), q8_0)
    write_gguf(folder / "m.gguf", {"w": (blocks, q8_0), "b": (normal(2, 5), None)})
    weights = read(folder / "m.gguf")
    assert (weights["w"].dtype, weights["w"].tobytes()) == ("q8_0", blocks.tobytes())
    assert_same(weights["w"].astype("f32"), gguf.dequantize(blocks, q8_0))
    assert_same(weights["b"], normal(2, 5))
    assert weights.metadata["general.architecture"] == "test"
    assert json.loads(weights.metadata["sizes"]) == [1, 2]


def test_a_block_type_that_is_lacking_binds_nothing_but_can_be_left_out(s, read, folder):
    odd = (np.zeros((1, 18), np.uint8), gguf.GGMLQuantizationType.IQ4_NL)
    write_gguf(folder / "m.gguf", {"good": (normal(2), None), "odd": odd})
    with refused(ts.InvalidArgument, "INVALID_FILE", "(?i)odd.*IQ4_NL"):
        read(folder / "m.gguf")
    assert s.list() == []
    assert_holds(read(folder / "m.gguf", include="good"), {"good": normal(2)})


def test_numpy_files_give_numpys_values(read, folder):
    np.save(folder / "w.npy", np.asfortranarray(normal(3, 4)).astype(">f4"))
    np.save(folder / "none.npy", normal(0, 2))
    np.savez_compressed(folder / "all.npz", **ARRAYS)
    assert_holds(read(folder / "w.npy"), {"w": normal(3, 4)})
    assert_holds(read(folder / "none.npy"), {"none": normal(0, 2)})
    assert_holds(read(folder / "all.npz"), ARRAYS)


@pytest.mark.parametrize("name", ["m.safetensors", "m.gguf", "m.npy", "m.npz"])
def test_a_file_cut_short_is_refused_and_binds_nothing(s, read, folder, name):
    save_file(ARRAYS, folder / "m.safetensors")
    write_gguf(folder / "m.gguf", {"a": (normal(64), None), "b": (normal(64), None)})
    np.save(folder / "m.npy", normal(64))
    np.savez(folder / "m.npz", **ARRAYS)
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with refused(ts.InvalidArgument, "INVALID_FILE"):
        read(folder / name)
    assert s.list() == []


def test_what_is_not_a_weight_file_is_named_for_what_it_is(s, folder):
    (folder / "m.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez(folder / "m.npz", good=normal(2), bad=np.array([{}]))
    (folder / "m.bin").write_bytes(b"\x80\x02}.")
    for name, cause in {
        "m.safetensors": "Git LFS",
        "m.npz": "Object arr",
        "m.bin": "pickle",
    }.items():
        with refused(ts.InvalidArgument, "INVALID_FILE", cause):
            s.upload_file(folder / name)
    assert s.list() == []


def test_a_missing_extra_is_named(s, folder, monkeypatch):
    (folder / "m.gguf").touch()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"tenside\[gguf\]"):
        s.upload_file(folder / "m.gguf")


def test_load_converts_on_the_way_in(s, folder):
    save_file({"wide": normal(2, 32), "narrow": normal(2, 3)}, folder / "m.safetensors")
    weights = s.load("files", f"{folder.name}/m.safetensors", dtype="q8_0", fallback_dtype="f16")
    assert (weights["wide"].dtype, weights["narrow"].dtype) == ("q8_0", "f16")


def test_save_writes_what_the_library_reads(s, folder):
    s["out/b"] = normal(2)
    tensors = {"w": s.upload(normal(2, 3)).T}
    size = s.save("files", f"{folder.name}/m.safetensors", tensors, prefix="out/")
    assert size == (folder / "m.safetensors").stat().st_size
    assert_holds(load_file(folder / "m.safetensors"), {"w": normal(2, 3).T, "b": normal(2)})
