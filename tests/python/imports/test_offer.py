"""The Python client shows the server only a model, its external data and its folder's settings."""

import contextlib

import pytest
from imports.onnx_files import external, write
from tenside._import_offer import ImportOffer
from tenside.v1.service_pb2 import FileRead, PathInfo


@pytest.mark.parametrize(("named", "prefix"), [("m", "m/onnx/"), ("m/onnx/a.onnx", "")])
def test_only_the_model_and_the_data_that_it_names_are_offered(tmp_path, named, prefix):
    long = "d" * 200
    locations = ["data", long, ".hidden", "link", "../outside"]
    # The first location lies across the end of the first piece that is searched.
    contents = bytes((1 << 20) - 20) + b"".join(external("w", (1,), each) for each in locations)
    for name in ["a.onnx", "b.onnx", "data", long, "notes", ".hidden", "../outside"]:
        write(tmp_path / "m/onnx" / name, contents)
    (tmp_path / "m/onnx/link").symlink_to("../outside")

    with contextlib.closing(ImportOffer(tmp_path / named)) as offer:
        asked = ["notes", "a.onnx", "b.onnx", "notes", *locations]
        kinds = {name: offer.look_up((prefix + name).encode()).kind for name in asked}
        absolute = offer.look_up(bytes(tmp_path / "m/onnx/data")).kind
    offered = [name for name, kind in kinds.items() if kind != PathInfo.KIND_WITHHELD]
    assert (offered, absolute) == (["a.onnx", "data", long], PathInfo.KIND_WITHHELD)


def test_a_folder_offers_its_settings_and_weights_and_a_file_only_itself(tmp_path):
    offered = ["m/1_Pooling", "m/1_Pooling/config.json", "m/model.safetensors", "m/tokenizer.json"]
    withheld = [
        "config.json",
        "m/.cache/config.json",
        "m/1_Pooling/deep",
        "m/1_Pooling/deep/config.json",
        "m/my_config.json",
        "m/pytorch_model.bin",
        "m/../config.json",
    ]
    for name in [*offered, *withheld]:
        if "." in name:
            write(tmp_path / name, b"{}")

    def on_offer(offer):
        kinds = {name: offer.look_up(name.encode()).kind for name in [*offered, *withheld]}
        return [name for name, kind in kinds.items() if kind != PathInfo.KIND_WITHHELD]

    with contextlib.closing(ImportOffer(tmp_path / "m")) as offer:
        assert on_offer(offer) == offered
        assert offer.look_up(b"m/modules.json").kind == PathInfo.KIND_MISSING
    with contextlib.closing(ImportOffer(tmp_path / "m/tokenizer.json")) as offer:
        assert offer.look_up(b"tokenizer.json").kind == PathInfo.KIND_FILE
        assert on_offer(offer) == []


def test_settings_and_the_model_stay_readable_after_many_files_of_data(tmp_path):
    locations = [f"data{index}" for index in range(150)]
    write(tmp_path / "m/model.onnx", b"".join(external("w", (1,), each) for each in locations))
    for name in ["config.json", *locations]:
        write(tmp_path / "m" / name, b"{}")

    with contextlib.closing(ImportOffer(tmp_path / "m")) as offer:
        for name in ["config.json", "model.onnx", *locations]:
            assert offer.look_up(f"m/{name}".encode()).kind == PathInfo.KIND_FILE
        for path in (b"m/config.json", b"m/model.onnx"):
            assert len(offer.read(FileRead(path=path, ranges=[{"length": 2}]))) == 2
