"""Loading, saving and streaming weight files, which the formats' own libraries write and read."""

import json
import struct
import sys
import zipfile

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
    """Reads a file from the server's volume, or from the client's machine."""
    if request.param == "upload_file":
        return s.upload_file
    return lambda path, **options: s.load("files", path.relative_to(volume), **options)


def assert_holds(weights, arrays):
    assert weights.keys() == arrays.keys()
    assert_same([weights[name] for name in arrays], list(arrays.values()))


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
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
    with refused(ts.InvalidArgument, "INVALID_FILE", name):
        read(folder / name)
    assert s.list() == []


def write_zip(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(member, "")


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("m.safetensors", lambda path: path.write_text(LFS_POINTER), "Git LFS"),
        ("m.json", lambda path: path.write_text(LFS_POINTER), "Git LFS"),
        ("m.json", lambda path: path.write_text("{}"), "not an index of shards"),
        ("m.npz", lambda path: np.savez(path, good=normal(2), bad=np.array([{}])), "[Oo]bject arr"),
        ("m.npz", lambda path: np.savez(path, bad=np.complex64([1])), "bad.*lacks"),
        ("m.npy", lambda path: np.save(path, np.array(["text"])), "lacks"),
        ("m.bin", lambda path: path.write_bytes(b"\x80\x02}."), "pickle"),
        ("m.pt", lambda path: write_zip(path, "m/data.pkl"), "PyTorch pickle"),
        ("m.zip", lambda path: write_zip(path, "notes.txt"), r"\.npy file"),
        ("m.gguf", lambda path: path.touch(), "cut short at 0 bytes"),
        ("m.txt", lambda path: path.write_text("Just some words."), "not safetensors, GGUF"),
    ],
)
def test_what_is_not_a_weight_file_is_named_for_what_it_is(s, read, folder, name, write, cause):
    write(folder / name)
    with refused(ts.InvalidArgument, "INVALID_FILE", f"{name}.*{cause}"):
        read(folder / name)
    assert s.list() == []


def test_a_tensor_that_the_server_refuses_is_named_with_its_file(read, folder):
    save_file({"deep": np.zeros((1,) * 17, np.float32)}, folder / "m.safetensors")
    with pytest.raises(ts.InvalidArgument, match=r"m\.safetensors.*deep.*rank"):
        read(folder / "m.safetensors")


@pytest.mark.parametrize("name", ["w", "w.bin"])
@pytest.mark.parametrize("kind", ["safetensors", "gguf", "npy", "npz"])
def test_a_files_kind_is_told_from_its_bytes(read, folder, kind, name):
    save_file({"w": normal(2)}, folder / "m.safetensors")
    write_gguf(folder / "m.gguf", {"w": (normal(2), None)})
    np.save(folder / "m.npy", normal(2))
    np.savez(folder / "m.npz", w=normal(2))
    assert_holds(read((folder / f"m.{kind}").rename(folder / name)), {"w": normal(2)})


def test_a_folder_gives_its_safetensors_or_else_its_gguf_and_no_hidden_twin(read, folder):
    for twin in ("._m.gguf", "._m.safetensors"):
        (folder / twin).write_bytes(b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X")
    write_gguf(folder / "m.gguf", {"w": (normal(2), None)})
    assert_holds(read(folder), {"w": normal(2)})
    save_file(ARRAYS, folder / "m.safetensors")
    assert_holds(read(folder), ARRAYS)


@pytest.mark.parametrize(
    ("names", "cause"),
    [([], r"no \.safetensors or \.gguf"), (["a.gguf", "b.gguf"], "several"), (["a.bin"], "pickle")],
)
def test_a_folder_without_one_model_says_what_it_has(read, folder, names, cause):
    for name in names:
        (folder / name).touch()
    with refused(ts.InvalidArgument, "INVALID_FILE", f"{folder.name}.*{cause}"):
        read(folder)


def test_a_filter_leaves_out_a_member_that_is_no_array(read, folder):
    np.savez(folder / "m.npz", **{"layer/w": normal(2)})
    with zipfile.ZipFile(folder / "m.npz", "a") as archive:
        archive.writestr("layer/", "")
        archive.writestr("notes.txt", "Not an array.")
    assert_holds(read(folder / "m.npz", include=["layer/*"]), {"layer/w": normal(2)})


def test_gguf_metadata_may_nest_and_need_not_be_utf8(read, folder):
    def text(data):
        return struct.pack("<Q", len(data)) + data

    def array(kind, *items):
        return struct.pack("<IQ", kind, len(items)) + b"".join(items)

    byte, real, string, nested = 0, 6, 8, 9
    values = {
        "name": (string, text(b"caf\xe9")),
        "pieces": (nested, array(string, text(b"\xff"), text("é".encode()))),
        "ragged": (nested, array(nested, array(byte, b"\1", b"\2"), array(string))),
        "GGUF.limit": (real, struct.pack("<f", np.inf)),
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, len(values))
    for key, (kind, value) in values.items():
        header += text(key.encode()) + struct.pack("<I", kind) + value
    (folder / "m.gguf").write_bytes(header)
    assert read(folder / "m.gguf").metadata == {
        "name": "caf\ufffd",
        "pieces": '["\ufffd","é"]',
        "ragged": "[[1,2],[]]",
        "GGUF.limit": "null",
    }


@pytest.fixture
def split(folder):
    """A model in three parts."""
    arrays = {f"w{nth}": normal(4, seed=nth) for nth in range(5)}
    tensors = {name: (array, None) for name, array in arrays.items()}
    write_gguf(folder / "my-model.gguf", tensors, split_max_tensors=2)
    return arrays


@pytest.mark.parametrize("target", ["", *(f"my-model-0000{n}-of-00003.gguf" for n in (1, 3))])
def test_a_split_gguf_is_read_whole_from_any_part_or_its_folder(read, folder, split, target):
    weights = read(folder / target)
    assert_holds(weights, split)
    assert weights.metadata == {"general.architecture": "test", "sizes": "[1,2]"}


def test_a_missing_or_renamed_part_is_named(s, read, folder, split):
    (folder / "my-model-00002-of-00003.gguf").rename(folder / "renamed.gguf")
    missing = FileNotFoundError if read == s.upload_file else ts.NotFound
    with pytest.raises(missing, match=r"my-model-00002-of-00003\.gguf"):
        read(folder / "my-model-00001-of-00003.gguf")
    with refused(ts.InvalidArgument, "INVALID_FILE", "one of 3 parts"):
        read(folder / "renamed.gguf")
    assert s.list() == []


def test_floats_are_converted_on_the_way_in(read, folder):
    save_file({"wide": normal(2, 32), "narrow": normal(2, 3)}, folder / "m.safetensors")
    weights = read(folder / "m.safetensors", dtype="q8_0", fallback_dtype="f16")
    assert (weights["wide"].dtype, weights["narrow"].dtype) == ("q8_0", "f16")


def test_no_formats_library_is_needed(read, folder, monkeypatch):
    write_gguf(folder / "m.gguf", {"w": (normal(2), None)})
    save_file({"w": normal(2)}, folder / "m.safetensors")
    for library in ("gguf", "safetensors"):
        monkeypatch.setitem(sys.modules, library, None)
        assert_holds(read(folder / f"m.{library}"), {"w": normal(2)})


def test_a_q8_1_file_that_the_server_wrote_is_read_back(s, read, folder):
    blocks = s.upload(normal(3, 64)).astype("q8_1")
    s.save("files", f"{folder.name}/m.gguf", {"w": blocks})
    weights = read(folder / "m.gguf")
    assert (weights["w"].dtype, weights["w"].tobytes()) == ("q8_1", blocks.tobytes())


def test_a_type_that_no_library_knows_can_be_left_out(read, folder):
    write_gguf(folder / "m.gguf", {"good": (normal(8), None), "novel": (normal(8), None)})
    described = b"novel" + struct.pack("<IQ", 1, 8)
    whole = (folder / "m.gguf").read_bytes()
    unknown = whole.replace(described + struct.pack("<I", 0), described + struct.pack("<I", 999))
    (folder / "m.gguf").write_bytes(unknown)
    with refused(ts.InvalidArgument, "INVALID_FILE", "novel.*999"):
        read(folder / "m.gguf")
    assert_holds(read(folder / "m.gguf", include="good"), {"good": normal(8)})


def test_forty_thousand_tensors_all_come_with_all_of_the_metadata(read, folder):
    arrays = {f"layers.{nth}.{'w' * 110}": np.int32([nth]) for nth in range(40_000)}
    metadata = {"vocabulary": "v" * (5 << 20)}
    save_file(arrays, folder / "m.safetensors", metadata)
    weights = read(folder / "m.safetensors")
    assert weights.keys() == arrays.keys() and weights.metadata == metadata
    for name in list(arrays)[::3999]:
        assert_same(weights[name], arrays[name])


def test_save_writes_what_the_library_reads(s, folder):
    s["out/b"] = normal(2)
    tensors = {"w": s.upload(normal(2, 3)).T}
    size = s.save("files", f"{folder.name}/m.safetensors", tensors, prefix="out/")
    assert size == (folder / "m.safetensors").stat().st_size
    assert_holds(load_file(folder / "m.safetensors"), {"w": normal(2, 3).T, "b": normal(2)})
