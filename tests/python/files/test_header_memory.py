"""What a file's header takes counts against the memory limit, however the header is made up."""

import concurrent.futures
import io
import json
import struct
import zipfile

import grpc
import numpy as np
import pytest
from files.samples import gguf_string, gguf_tensor, gguf_value, raw_gguf, raw_safetensors, sample
from gguf import GGUFValueType
from safetensors.numpy import load_file, save_file
from wire import dtype_code, refused

MIB = 1 << 20
# What the server may hold beyond its limit.
MARGIN = 64 * MIB
LIMIT = 32 * MIB
EMPTY = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'


def members(count, value):
    return "{" + ",".join(f'"{nth}":{value}' for nth in range(count)) + "}"


def gguf_array(key, kind, count, content):
    return gguf_value(key, GGUFValueType.ARRAY, struct.pack("<IQ", kind, count) + content)


def npz_of(count, extra=b""):
    array = io.BytesIO()
    np.save(array, np.zeros(1, np.uint8))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for nth in range(count):
            info = zipfile.ZipInfo(f"{nth}.npy")
            archive.writestr(info, array.getvalue())
            # This goes in the list of members alone.
            info.extra = extra
    return file.getvalue()


# Each takes more than the limit and the margin to read. Most would fit in the limit as bytes.
LARGE_HEADERS = {
    "largest.safetensors": lambda: raw_safetensors("{}".ljust(100_000_000)),
    "tensors.safetensors": lambda: raw_safetensors(members(450_000, EMPTY)),
    "metadata.safetensors": lambda: raw_safetensors(
        f'{{"__metadata__":{members(1_500_000, json.dumps("v"))}}}'
    ),
    "index.json": lambda: f'{{"weight_map":{members(1_500_000, json.dumps("s"))}}}'.encode(),
    "tensors.gguf": lambda: raw_gguf([gguf_tensor(b"%d" % nth, [0], 0) for nth in range(600_000)]),
    "keys.gguf": lambda: raw_gguf(
        values=[gguf_value(b"%d" % nth, GGUFValueType.UINT8, b"\0") for nth in range(1_200_000)]
    ),
    "escapes.gguf": lambda: raw_gguf(
        values=[gguf_array(b"a", GGUFValueType.STRING, 200, gguf_string(bytes(100_000)) * 200)]
    ),
    "bytes.gguf": lambda: raw_gguf(
        values=[gguf_value(b"a", GGUFValueType.STRING, gguf_string(b"\xff" * 25_000_000))]
    ),
    "extras.npz": lambda: npz_of(200, extra=b"\x77\x77\1\0x" * 13_000),
}


def start_on(start, folder, limit):
    return start(f"--memory-limit={limit}", f"--volume=v={folder},rw", "--threads=2")


def assert_within_limit(caller, limit):
    assert caller.server.memory("VmHWM") <= limit + MARGIN


def load(caller, path, **options):
    return caller.call("Load", volume="v", path=path, prefix="shared/", **options)


@pytest.mark.parametrize("name", LARGE_HEADERS)
def test_a_header_that_does_not_fit_is_refused_within_the_limit(start, tmp_path, name):
    (tmp_path / name).write_bytes(LARGE_HEADERS[name]())
    caller = start_on(start, tmp_path, LIMIT)
    used = caller.call("GetServerInfo").memory_used_bytes
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        load(caller, name)
    assert_within_limit(caller, LIMIT)
    assert caller.call("GetServerInfo").memory_used_bytes == used
    (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ('{"LONG":0}', "INVALID_FILE"),
        ('{"w":"LONG"}', "LIMIT_EXCEEDED"),
        ('{"__metadata__":"LONG"}', "INVALID_FILE"),
        (' "LONG"', "INVALID_FILE"),
    ],
)
def test_an_error_does_not_copy_the_text_that_it_is_about(start, tmp_path, header, reason):
    # An error spells each of these characters in six.
    (tmp_path / "m").write_bytes(raw_safetensors(header.replace("LONG", "\x7f" * 10_000_000)))
    caller = start_on(start, tmp_path, LIMIT)
    with refused(reason):
        load(caller, "m")
    assert_within_limit(caller, LIMIT)


def test_a_folders_list_of_files_is_charged(start, tmp_path):
    save_file({"w": sample(4)}, tmp_path / "model.safetensors")
    caller = start_on(start, tmp_path, 2 * MIB)
    load(caller, "")
    for nth in range(10_000):
        (tmp_path / str(nth).ljust(250, "_")).touch()
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        load(caller, "")


def test_loads_at_the_same_time_share_the_limit(start, tmp_path):
    # A filter that leaves one tensor makes the header all that a Load needs.
    (tmp_path / "m").write_bytes(raw_safetensors(members(60_000, EMPTY).ljust(12_000_000)))
    caller = start_on(start, tmp_path, LIMIT)

    def attempt(_):
        try:
            load(caller, "m", include=["7"])
        except grpc.RpcError as error:
            assert dict(error.trailing_metadata())["tenside-reason"] == "MEMORY_LIMIT"

    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        list(pool.map(attempt, range(24)))
    assert_within_limit(caller, LIMIT)
    assert list(load(caller, "m", include=["7"]).tensors) == ["7"]


def expert_names(count):
    return [
        f"model.layers.{nth // 500}.mlp.experts.{nth % 500}.up_proj.weight" for nth in range(count)
    ]


def test_40000_tensors_load_and_are_saved_under_a_modest_limit(start, tmp_path):
    tensors = dict.fromkeys(expert_names(40_000), sample(4))
    save_file(tensors, tmp_path / "model.safetensors")
    caller = start_on(start, tmp_path, 96 * MIB)
    load(caller, "model.safetensors")
    caller.call("Save", volume="v", path="copy.safetensors", prefix="shared/")
    assert_within_limit(caller, 96 * MIB)
    assert load_file(tmp_path / "copy.safetensors").keys() == tensors.keys()


def test_an_archive_of_10000_arrays_loads_under_a_modest_limit(start, tmp_path):
    (tmp_path / "x.npz").write_bytes(npz_of(10_000))
    caller = start_on(start, tmp_path, LIMIT)
    assert len(load(caller, "x.npz").tensors) == 10_000
    assert_within_limit(caller, LIMIT)


def test_a_large_vocabulary_loads_under_a_modest_limit(start, tmp_path):
    def texts(key, count, form):
        content = b"".join(gguf_string(form % nth) for nth in range(count))
        return gguf_array(key, GGUFValueType.STRING, count, content)

    values = [
        texts(b"tokenizer.ggml.tokens", 262_144, b"tok%d"),
        texts(b"tokenizer.ggml.merges", 450_000, b"tok %d"),
        gguf_array(
            b"tokenizer.ggml.scores", GGUFValueType.FLOAT32, 262_144, sample(262_144).tobytes()
        ),
    ]
    (tmp_path / "m.gguf").write_bytes(raw_gguf([gguf_tensor(b"w", [8], 0)], values, bytes(32)))
    caller = start_on(start, tmp_path, LIMIT)
    assert list(load(caller, "m.gguf").tensors) == ["w"]
    assert_within_limit(caller, LIMIT)


def test_saves_at_the_same_time_share_the_limit(start, tmp_path):
    caller = start_on(start, tmp_path, LIMIT)
    caller.call("Create", name="shared/x", dtype=dtype_code("f32"), shape=[4 * MIB], fill=1)

    def attempt(_):
        try:
            caller.call("Save", volume="v", path="x.npy", prefix="shared/")
        except grpc.RpcError as error:
            assert dict(error.trailing_metadata())["tenside-reason"] == "MEMORY_LIMIT"

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        list(pool.map(attempt, range(32)))
    assert_within_limit(caller, LIMIT)
    assert np.load(tmp_path / "x.npy").sum() == 4 * MIB


@pytest.mark.parametrize("path", ["m.safetensors", "m.gguf"])
def test_a_save_pays_for_its_header(start, tmp_path, path):
    caller = start_on(start, tmp_path, 8 * MIB)
    caller.upload("shared/x", sample(1))
    tensors = dict.fromkeys(map(str, range(30_000)), "shared/x")
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.call("Save", volume="v", path=path, tensors=tensors)
    assert_within_limit(caller, 8 * MIB)
