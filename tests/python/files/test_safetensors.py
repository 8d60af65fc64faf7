import json

import pytest
import safetensors
from files.samples import (
    IN_NUMPY,
    assert_same_arrays,
    edit_safetensors_header,
    raw_safetensors,
    sample,
)
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"


def write_shards(folder):
    shards = {
        "model-00001-of-00002.safetensors": {"a": sample(3, 4), "b": sample(5, seed=1)},
        "model-00002-of-00002.safetensors": {"c": sample(2, 2, dtype="f16")},
    }
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    index = {"metadata": {"total_size": 76}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text("{}")
    return {name: array for tensors in shards.values() for name, array in tensors.items()}


def test_every_dtype_loads(way_in, folder):
    tensors = {name: sample(3, 5, dtype=name) for name in [*IN_NUMPY, "bf16", "f8e4m3fn", "f8e5m2"]}
    save_file(tensors, folder / "m.safetensors")
    way_in.load("m.safetensors")
    assert_same_arrays(way_in.arrays(), tensors)


@pytest.mark.parametrize("misalign", [0, 1, 2, 4])
def test_unaligned_data_scalars_and_empty_tensors_load(way_in, folder, misalign):
    tensors = {"w": sample(9, 33, dtype="f64"), "scalar": sample(), "empty": sample(0, 4)}
    save_file(tensors, folder / "m.safetensors")
    edit_safetensors_header(folder / "m.safetensors", misalign=misalign)
    way_in.load("m.safetensors")
    assert_same_arrays(way_in.arrays(), tensors)


def test_a_tensor_of_several_chunks_loads(way_in, folder):
    tensors = {"w": sample(2501, 1031)}
    save_file(tensors, folder / "m.safetensors")
    way_in.load("m.safetensors")
    assert_same_arrays(way_in.arrays(), tensors)


@pytest.mark.parametrize("path", [INDEX, "", "."])
def test_an_index_or_its_folder_loads_every_shard(way_in, folder, path):
    tensors = write_shards(folder)
    save_file({"stray": sample(1)}, folder / "consolidated.safetensors")
    way_in.load(path)
    assert_same_arrays(way_in.arrays(), tensors)


def test_a_folder_without_an_index_loads_its_safetensors_files(way_in, folder):
    tensors = write_shards(folder)
    (folder / INDEX).unlink()
    (folder / "._model-00001-of-00002.safetensors").write_bytes(b"\0\5\26\7 left by macOS")
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x02")
    way_in.load("")
    assert_same_arrays(way_in.arrays(), tensors)


def test_an_index_saved_on_windows_loads(way_in, folder):
    tensors = write_shards(folder)
    (folder / INDEX).write_text((folder / INDEX).read_text(), "utf-8-sig", newline="\r\n")
    way_in.load("")
    assert_same_arrays(way_in.arrays(), tensors)


def test_an_index_cannot_have_one_file_read_again_and_again(way_in, folder):
    save_file({}, folder / "empty.safetensors")
    weight_map = {f"w{nth}": f"{'./' * nth}empty.safetensors" for nth in range(100)}
    # This sorts last, so it is missed only by a reader that gets through all the others.
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map | {"z": "z.safetensors"}}))
    assert 'empty.safetensors", which lacks it' in way_in.refusal(INDEX)


@pytest.mark.parametrize("shard", ["a\0.safetensors", "a" * 256], ids=["nul", "long"])
def test_a_shard_with_an_impossible_name_is_the_indexs_fault(way_in, folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    assert "no file could be called" in way_in.refusal(INDEX)


def test_a_missing_shard_is_named(way_in, folder):
    write_shards(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002" in way_in.refusal("", "FILE_NOT_FOUND", "NOT_FOUND")


def test_a_tensor_that_its_shard_lacks_is_named(way_in, folder):
    write_shards(folder)
    save_file({"d": sample(1)}, folder / "model-00002-of-00002.safetensors")
    assert 'tensor "c"' in way_in.refusal(INDEX)


def test_a_name_in_two_shards_is_refused(way_in, folder):
    for shard in "12":
        save_file({"w": sample(2)}, folder / f"{shard}.safetensors")
    assert 'more than one tensor "w"' in way_in.refusal("")


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3, 5]},
        {"shape": [2**62, 2**62]},
        {"dtype": "F16"},
        {"dtype": "C64"},
        {"data_offsets": [64, 16]},
        {"data_offsets": [2**64 - 49, 2**64 - 1]},
    ],
    ids=str,
)
def test_a_header_that_disagrees_with_itself_is_refused_naming_the_tensor(way_in, folder, change):
    save_file({"fine": sample(4), "odd": sample(3, 4)}, folder / "m.safetensors")
    edit_safetensors_header(folder / "m.safetensors", lambda header: header["odd"].update(change))
    assert 'tensor "odd"' in way_in.refusal("m.safetensors")


def test_a_header_past_the_formats_limit_is_refused_unread(way_in, folder):
    (folder / "m.safetensors").write_bytes((2**31).to_bytes(8, "little") + b"{}")
    assert "limit" in way_in.refusal("m.safetensors", "LIMIT_EXCEEDED")


def test_load_gives_the_metadata_and_handles_by_their_names_in_the_file(by_server, folder):
    save_file({"w": sample(2)}, folder / "m.safetensors", metadata={"format": "pt", "é": "ü"})
    reply = by_server.load("m.safetensors", prefix="model/")
    assert dict(reply.metadata) == {"format": "pt", "é": "ü"}
    assert {key: handle.name for key, handle in reply.tensors.items()} == {"w": "model/w"}


def header_of(*ranges, names="abc", dtype="U8"):
    described = (
        {"dtype": dtype, "shape": [end - start], "data_offsets": [start, end]}
        for start, end in ranges
    )
    members = (
        f'"{name}": {json.dumps(each)}' for name, each in zip(names, described, strict=False)
    )
    return "{" + ", ".join(members) + "}"


@pytest.mark.parametrize(
    ("header", "naming"),
    [
        (header_of((0, 5), (3, 8)), 'tensor "b": it overlaps the tensor "a"'),
        (header_of((0, 8), (0, 8)), "overlaps"),
        (header_of((0, 8), (4, 4)), "overlaps"),
        (header_of((0, 3), (5, 8)), 'tensor "b": there is a hole of 2 bytes'),
        (header_of((1, 8)), "hole"),
        (header_of((0, 5)), "3 trailing bytes"),
        (header_of(), "8 trailing bytes"),
        (header_of((0, 4), (4, 8), names="aa"), 'more than one tensor "a"'),
        (header_of((0, 4), (4, 8), names=["a", r"\u0061"]), 'more than one tensor "a"'),
        (header_of((0, 8))[:-1] + ', "__metadata__": {}' * 2 + "}", "more than one"),
    ],
    ids=[
        "overlap",
        "same",
        "inside",
        "hole",
        "late",
        "trailing",
        "none",
        "twice",
        "escaped",
        "notes",
    ],
)
def test_a_layout_that_the_library_refuses_is_refused(way_in, folder, header, naming):
    content = raw_safetensors(header, bytes(8))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(content)
    (folder / "m.safetensors").write_bytes(content)
    assert naming in way_in.refusal("m.safetensors")
    assert naming in way_in.refusal("m.safetensors", include=["a"])


def test_a_name_that_is_repeated_exactly_is_refused(way_in, folder):
    header = header_of((0, 8), (0, 8), names="aa")
    (folder / "m.safetensors").write_bytes(raw_safetensors(header, bytes(8)))
    assert 'more than one tensor "a"' in way_in.refusal("m.safetensors")


def test_a_filter_gets_past_an_unknown_dtype_whose_bytes_still_count(way_in, folder):
    tensors = {"known": sample(4), "other": sample(2, dtype="f64")}
    save_file(tensors, folder / "m.safetensors")
    edit_safetensors_header(folder / "m.safetensors", lambda h: h["other"].update(dtype="C64"))
    way_in.load("m.safetensors", include=["known"])
    assert_same_arrays(way_in.arrays(), {"known": tensors["known"]})
