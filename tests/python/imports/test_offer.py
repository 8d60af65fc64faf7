"""The Python client shows the server only the model, and the external data that the model names."""

import contextlib

import pytest
from imports.onnx_files import external, write
from tenside._onnx_offer import OnnxOffer
from tenside.v1.service_pb2 import PathInfo


@pytest.mark.parametrize(("named", "prefix"), [("m", "m/onnx/"), ("m/onnx/a.onnx", "")])
def test_only_the_model_and_the_data_that_it_names_are_offered(tmp_path, named, prefix):
    long = "d" * 200
    locations = ["data", long, ".hidden", "link", "../outside"]
    # The first location lies across the end of the first piece that is searched.
    contents = bytes((1 << 20) - 20) + b"".join(external("w", (1,), each) for each in locations)
    for name in ["a.onnx", "b.onnx", "data", long, "notes", ".hidden", "../outside"]:
        write(tmp_path / "m/onnx" / name, contents)
    (tmp_path / "m/onnx/link").symlink_to("../outside")

    with contextlib.closing(OnnxOffer(tmp_path / named)) as offer:
        asked = ["notes", "a.onnx", "b.onnx", "notes", *locations]
        kinds = {name: offer.look_up((prefix + name).encode()).kind for name in asked}
        absolute = offer.look_up(bytes(tmp_path / "m/onnx/data")).kind
    offered = [name for name, kind in kinds.items() if kind != PathInfo.KIND_WITHHELD]
    assert (offered, absolute) == (["a.onnx", "data", long], PathInfo.KIND_WITHHELD)
