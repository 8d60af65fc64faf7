"""Save and `tenside download` write files that the formats' own libraries open."""

import os
import pathlib
import resource
import threading
import time

import gguf
import grpc
import numpy as np
import pytest
import safetensors
from commands import Commands
from files.samples import IN_NUMPY, assert_same_arrays, sample
from narrow.blocks import KNOWN_TO_GGUF, encoded, ggml_type
from wire import dtype_code, raw, refused, step

METADATA = {"step": "7", "auteur": 'Zoé "Z"'}


def upload_all(way, tensors):
    for name, tensor in tensors.items():
        way.session.upload(name, tensor)


def test_safetensors_opens_every_dtype_and_the_metadata(way_out, folder):
    names = [*IN_NUMPY, "bf16", "f8e4m3fn", "f8e5m2"]
    tensors = {name: sample(3, 5, dtype=name) for name in names}
    tensors |= {"scalar": sample(), "empty": sample(0, 2), "large": sample(1500, 1001)}
    upload_all(way_out, tensors)
    way_out.save("new folder/m.SafeTensors", METADATA)
    path = folder / "new folder/m.SafeTensors"
    read = dict(safetensors.deserialize(path.read_bytes()))
    assert {name: (tuple(t["shape"]), bytes(t["data"])) for name, t in read.items()} == {
        name: (array.shape, array.tobytes()) for name, array in tensors.items()
    }
    assert [read[name]["dtype"] for name in names[-3:]] == ["BF16", "F8_E4M3", "F8_E5M2"]
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == METADATA
        got = {name: file.get_tensor(name) for name in IN_NUMPY}
    assert_same_arrays(got, {name: tensors[name] for name in IN_NUMPY})


def test_gguf_opens_blocks_plain_tensors_and_the_metadata(way_out, folder):
    plain = {name: sample(2, 3, 5, dtype=name) for name in ["f16", "f32", "f64", "i8", "i64"]}
    blocks = {name: encoded(way_out.session, sample(3, 256), name) for name in KNOWN_TO_GGUF}
    upload_all(way_out, plain | blocks)
    way_out.save("m.gguf", METADATA)
    reader = gguf.GGUFReader(folder / "m.gguf")
    read = {tensor.name: tensor for tensor in reader.tensors}
    assert {key: reader.fields[key].contents() for key in METADATA} == METADATA
    assert_same_arrays({name: read[name].data for name in plain}, plain)
    for name, tensor in blocks.items():
        found = (read[name].tensor_type, read[name].shape.tolist(), read[name].data.tobytes())
        assert found == (ggml_type(name), [256, 3], tensor.data)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (2, 3, 4)], ids=str)
def test_numpy_opens_a_npy_of_every_dtype(way_out, folder, shape):
    for dtype in IN_NUMPY:
        way_out.session.upload("x", sample(*shape, dtype=dtype))
        way_out.save("x.npy")
        assert_same_arrays({"x": np.load(folder / "x.npy")}, {"x": sample(*shape, dtype=dtype)})


def test_a_view_is_saved_as_its_elements(way_out, folder):
    x = sample(1200, 1100)
    way_out.session.upload("x", x)
    way_out.session.run([step("transpose", "x", input="x")], keep={"x": "x"})
    way_out.save("x.npy")
    assert np.array_equal(np.load(folder / "x.npy"), x.T)


@pytest.mark.parametrize(
    ("dtype", "path", "other"),
    [
        ("bf16", "x.npy", "safetensors"),
        ("q8_0", "x.npy", "GGUF"),
        ("q4_k", "x.safetensors", "GGUF"),
        ("u16", "x.gguf", "safetensors"),
        ("f8e5m2", "x.gguf", "safetensors"),
    ],
)
def test_a_dtype_that_the_format_lacks_names_one_that_has_it(way_out, folder, dtype, path, other):
    way_out.session.upload("x", encoded(way_out.session, sample(2, 256), dtype))
    message = way_out.failure(way_out.save, "INVALID_DTYPE", "INVALID_ARGUMENT", path)
    assert dtype in message and f"{other} has it" in message
    assert os.listdir(folder) == []


@pytest.mark.parametrize(
    ("path", "reason", "naming"),
    [("x.pt", "INVALID_FILE", ".safetensors"), ("x.npy", "INVALID_REQUEST", "one tensor")],
)
def test_a_file_that_cannot_hold_the_tensors_is_refused(way_out, path, reason, naming):
    upload_all(way_out, {"a": sample(1), "b": sample(1)})
    assert naming in way_out.failure(way_out.save, reason, "INVALID_ARGUMENT", path)


def test_a_replaced_file_keeps_its_permissions(way_out, folder):
    (folder / "x.npy").touch(0o640)
    way_out.session.upload("x", sample(2))
    way_out.save("x.npy")
    assert (folder / "x.npy").stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_the_old_file_whole(start, folder):
    np.save(folder / "x.npy", sample(3))
    # Python ignores SIGXFSZ, and so then do its children: a write past the limit just fails.
    caller = start(f"--volume=v={folder},rw", restore_signals=False)
    caller.upload("shared/x", sample(3 << 20))
    resource.prlimit(caller.server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with refused("DISK_FULL", "RESOURCE_EXHAUSTED"):
        caller.call("Save", volume="v", path="x.npy", prefix="shared/")
    command = ("download", "shared/x", "-o", folder / "x.npy")
    tenside = Commands(caller, caller.server.address, ["prlimit", f"--fsize={1 << 20}"])
    assert "x.npy" in tenside.error(*command, restore_signals=False)
    assert os.listdir(folder) == ["x.npy"]
    assert np.array_equal(np.load(folder / "x.npy"), sample(3))


def test_a_crash_in_the_middle_of_a_save_leaves_the_old_file_whole(start, folder):
    np.save(folder / "x.npy", sample(3))
    caller = start(f"--volume=v={folder},rw")
    process = caller.server.process
    caller.call("Create", name="shared/x", dtype=dtype_code("f32"), shape=[1], fill=1)
    caller.call("View", name="shared/x", input="shared/x", broadcast_to={"shape": [1 << 30]})

    def written():
        with open(f"/proc/{process.pid}/io") as figures:
            return int(dict(line.split(": ") for line in figures)["wchar"])

    def kill_once_it_writes():
        while process.poll() is None and written() < 8 << 20:
            time.sleep(0.001)
        process.kill()

    threading.Thread(target=kill_once_it_writes, daemon=True).start()
    with pytest.raises(grpc.RpcError) as caught:
        caller.call("Save", volume="v", path="x.npy", prefix="shared/")
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert np.array_equal(np.load(folder / "x.npy"), sample(3))


@pytest.mark.parametrize(
    ("name", "shape", "reason", "naming"),
    [
        ("w" * 64, (2,), "INVALID_NAME", "64 bytes, and GGUF allows 63"),
        ("é" * 32, (2,), "INVALID_NAME", "64 bytes"),
        ("w", (1, 1, 1, 1, 2), "INVALID_SHAPE", "rank 5"),
        ("w", (0, 3), "INVALID_SHAPE", "ggml crashes"),
    ],
    ids=["long", "accents", "rank", "empty"],
)
def test_a_tensor_that_ggml_could_not_read_is_refused(way_out, folder, name, shape, reason, naming):
    way_out.session.upload(name, sample(*shape))
    assert naming in way_out.failure(way_out.save, reason, "INVALID_ARGUMENT", "m.gguf")
    assert os.listdir(folder) == []
    way_out.save("m.safetensors")


@pytest.mark.parametrize(
    ("name", "key", "reason"),
    [
        ("a\0b", "key", "INVALID_NAME"),
        ("w", "", "INVALID_REQUEST"),
        ("w", "a\0b", "INVALID_REQUEST"),
        ("w", "GGUF.version", "INVALID_REQUEST"),
    ],
    ids=["nul in name", "empty key", "nul in key", "reserved key"],
)
def test_text_that_ggufs_readers_trip_on_is_refused(by_server, folder, name, key, reason):
    by_server.session.upload("x", sample(2))
    request = dict(path=f"{folder.name}/m.gguf", tensors={name: "x"}, metadata={key: "value"})
    with refused(reason, "INVALID_ARGUMENT"):
        by_server.session.call("Save", volume="rw", **request)


def test_metadata_on_a_gguf_files_layout_is_left_out(way_out, folder):
    tensors = {"w" * 63: sample(3), "scalar": sample(), "empty": sample(3, 0)}
    upload_all(way_out, tensors)
    way_out.save("m.gguf", {"general.alignment": "64", "split.count": "3", "split.no": "0"})
    reader = gguf.GGUFReader(folder / "m.gguf")
    assert reader.fields["GGUF.kv_count"].contents() == 0
    assert_same_arrays({tensor.name: tensor.data for tensor in reader.tensors}, tensors)


def test_safetensors_opens_packed_floats_and_awkward_names(way_out, folder):
    name = 'a "quoted" \\ name, é ' + "w" * 100
    way_out.session.upload(name, raw("f4e2m1fn", (3, 2), np.arange(3, dtype=np.uint8)))
    way_out.save("m.safetensors")
    [(found, tensor)] = safetensors.deserialize((folder / "m.safetensors").read_bytes())
    assert (found, tensor["dtype"], tensor["shape"]) == (name, "F4", [3, 2])
    assert bytes(tensor["data"]) == bytes(range(3))


@pytest.mark.parametrize("extension", ["gguf", "safetensors"])
def test_a_file_that_the_first_release_saved_opens_whole(way_in, folder, extension):
    """The GGUF file has names, keys and shapes that Save now refuses."""
    saved = pathlib.Path(__file__).with_name(f"saved_by_0.1.0.{extension}")
    (folder / saved.name).write_bytes(saved.read_bytes())
    way_in.load(saved.name)
    want = {
        "a" * 100: np.arange(9, dtype=np.float32),
        "bytes": np.arange(3, dtype=np.int8),
        "empty": np.zeros((0, 3), np.float32),
        "scalar": np.array(7, np.float64),
        "wide": np.arange(32, dtype=np.float16).reshape(2, 16),
        "zero": np.zeros((3, 0), np.int32),
    }
    assert_same_arrays(way_in.arrays(), want)
