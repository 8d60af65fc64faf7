import json

import gguf
import numpy as np
import pytest
from files.samples import (
    assert_same_arrays,
    gguf_string,
    gguf_tensor,
    gguf_value,
    raw_gguf,
    sample,
    write_gguf,
)
from narrow.blocks import KNOWN_TO_GGUF, ggml_type
from wire import dtype_name

LACKED = [kind.name for kind in gguf.GGML_QUANT_SIZES if kind.name.startswith(("IQ", "TQ"))]
LACKED += ["MXFP4", "NVFP4", "Q1_0"]


def blocks(kind, rows=3, columns=512):
    length, size = gguf.GGML_QUANT_SIZES[kind]
    shape = (rows, columns // length * size)
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8), kind


@pytest.mark.parametrize("alignment", [8, 16, 32, 4096])
def test_the_alignment_is_honoured_and_shapes_come_outermost_first(way_in, folder, alignment):
    dtypes = ["i8", "f16", "f32", "f64", "i16", "i32", "i64"]
    tensors = {name: sample(2, 3, 5, dtype=name) for name in dtypes}
    write_gguf(folder / "m.gguf", tensors, lambda writer: writer.add_custom_alignment(alignment))
    way_in.load("m.gguf")
    assert_same_arrays(way_in.arrays(), tensors)


def test_blocks_stay_as_they_are(way_in, folder):
    tensors = {name: blocks(ggml_type(name)) for name in KNOWN_TO_GGUF}
    write_gguf(folder / "m.gguf", tensors)
    way_in.load("")
    assert_same_arrays(way_in.arrays(), {name: data.ravel() for name, (data, _) in tensors.items()})
    for name in tensors:
        handle = way_in.handle(name)
        assert (dtype_name(handle.dtype), handle.shape) == (name, [3, 512])


@pytest.mark.parametrize("kind", LACKED)
def test_a_type_that_we_lack_is_named_and_a_filter_loads_the_rest(way_in, folder, kind):
    known = {"blk.0.norm": sample(8), "blk.1.norm": sample(8, seed=1)}
    write_gguf(folder / "m.gguf", {"blk.0.ffn": blocks(ggml_type(kind)), **known})
    message = way_in.refusal("m.gguf")
    assert 'tensor "blk.0.ffn"' in message and kind in message
    way_in.load("m.gguf", include=["blk.?.n*"])
    assert_same_arrays(way_in.arrays(), known)


def test_a_big_endian_file_is_called_that(way_in, folder):
    def swap(writer):
        writer.endianess = gguf.GGUFEndian.BIG

    write_gguf(folder / "m.gguf", {"w": sample(4)}, swap)
    assert "big-endian" in way_in.refusal("m.gguf")


def test_a_folder_of_several_quantisations_asks_for_one(way_in, folder):
    for name in ("q4", "q8"):
        write_gguf(folder / f"{name}.gguf", {"w": sample(4)})
    assert "name one" in way_in.refusal("")


@pytest.mark.parametrize("at", [8, 16, 24], ids=["tensors", "values", "key"])
def test_a_count_larger_than_the_file_is_refused(way_in, folder, at):
    write_gguf(folder / "m.gguf", {})
    content = bytearray((folder / "m.gguf").read_bytes())
    content[at : at + 8] = (2**60).to_bytes(8, "little")
    (folder / "m.gguf").write_bytes(content)
    assert "cut short" in way_in.refusal("m.gguf")


def test_metadata_comes_as_strings_or_json_as_far_as_a_reply_has_room(by_server, folder):
    def describe(writer):
        writer.add_uint32("layers", 30)
        writer.add_float32("scale", 0.5)
        writer.add_bool("tied", True)
        writer.add_array("pieces", ["a", "é", '"'])
        writer.add_string("long", "x" * (5 << 20))

    write_gguf(folder / "m.gguf", {"w": sample(4)}, describe)
    reply = by_server.load("m.gguf")
    metadata = dict(reply.metadata)
    assert metadata.pop("general.architecture") == "sample"
    want = {"layers": 30, "scale": 0.5, "tied": True, "pieces": ["a", "é", '"']}
    assert {key: json.loads(value) for key, value in metadata.items()} == want
    assert reply.omitted_metadata == ["long"]


@pytest.fixture
def split(folder):
    """A model in three parts, as the format's own library cuts it up."""
    tensors = {f"w{nth}": sample(4, seed=nth) for nth in range(5)}
    writer = gguf.GGUFWriter(folder / "my-model.gguf", "sample", split_max_tensors=2)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


@pytest.mark.parametrize("path", ["", *(f"my-model-0000{nth}-of-00003.gguf" for nth in (1, 3))])
def test_a_split_model_loads_whole_from_any_part_or_its_folder(way_in, split, path):
    way_in.load(path)
    assert_same_arrays(way_in.arrays(), split)


def test_a_split_model_has_the_metadata_of_a_whole_one(by_server, split):
    assert dict(by_server.load("").metadata) == {"general.architecture": "sample"}


def test_a_missing_or_renamed_part_is_an_error(way_in, folder, split):
    (folder / "my-model-00002-of-00003.gguf").rename(folder / "renamed.gguf")
    first = "my-model-00001-of-00003.gguf"
    assert "my-model-00002-of-00003.gguf" in way_in.refusal(first, "FILE_NOT_FOUND", "NOT_FOUND")
    assert "one of 3 parts" in way_in.refusal("renamed.gguf")


def test_parts_of_different_models_are_refused(way_in, folder, split):
    def describe(writer):
        writer.add_uint16("split.count", 3)

    write_gguf(folder / "my-model-00002-of-00003.gguf", {"w2": sample(4)}, describe)
    assert "have 4 tensors, but say that the model has 5" in way_in.refusal("")


@pytest.mark.parametrize(
    ("offsets", "naming"),
    [
        ((2, 64), 'tensor "a": its offset 2 is not a multiple of the alignment, 32'),
        ((0, 40), 'tensor "b": its offset 40 is not a multiple'),
        ((0, 32), 'tensor "b": its offset 32 overlaps'),
        ((0, 0), "overlaps"),
        ((0, 96), 'tensor "b": its offset 96 leaves a hole'),
        ((64, 0), 'tensor "a": its offset 64 leaves a hole'),
    ],
    ids=str,
)
def test_a_tensor_that_is_not_where_ggml_wants_it_is_refused(way_in, folder, offsets, naming):
    table = [gguf_tensor(b"a", [10], offsets[0]), gguf_tensor(b"b", [10], offsets[1])]
    (folder / "m.gguf").write_bytes(raw_gguf(table, data=bytes(256)))
    assert naming in way_in.refusal("m.gguf")
    assert naming in way_in.refusal("m.gguf", include=["a"])


def test_the_layout_is_checked_past_a_type_that_we_lack(way_in, folder):
    table = [gguf_tensor(b"a", [64], 0, ggml_type("IQ4_NL")), gguf_tensor(b"b", [8], 32)]
    (folder / "m.gguf").write_bytes(raw_gguf(table, data=bytes(256)))
    assert "overlaps" in way_in.refusal("m.gguf", include=["b"])


def test_a_filter_gets_past_a_type_of_the_future(way_in, folder):
    table = [gguf_tensor(b"a", [64], 0, kind=200), gguf_tensor(b"b", [8], 96)]
    (folder / "m.gguf").write_bytes(raw_gguf(table, data=bytes(96) + sample(8).tobytes()))
    assert "number 200" in way_in.refusal("m.gguf")
    way_in.load("m.gguf", include=["b"])
    assert_same_arrays(way_in.arrays(), {"b": sample(8)})


@pytest.mark.parametrize(
    "value",
    [
        gguf_value(b"general.name", gguf.GGUFValueType.STRING, gguf_string(b"x")),
        gguf_value(b"general.alignment", gguf.GGUFValueType.UINT32, b"\x20\0\0\0"),
    ],
    ids=["name", "alignment"],
)
def test_a_repeated_key_is_refused(way_in, folder, value):
    (folder / "m.gguf").write_bytes(raw_gguf([gguf_tensor(b"a", [8], 0)], [value] * 2, bytes(32)))
    assert 'more than one metadata key "general.' in way_in.refusal("m.gguf")


def test_metadata_that_is_not_utf8_gets_replacement_characters(by_server, folder):
    text = b"a\xff\xc3\xa9\xc3"
    value = gguf_value(b"piece", gguf.GGUFValueType.STRING, gguf_string(text))
    (folder / "m.gguf").write_bytes(raw_gguf([gguf_tensor(b"a", [8], 0)], [value], bytes(32)))
    assert dict(by_server.load("m.gguf").metadata) == {"piece": text.decode(errors="replace")}
