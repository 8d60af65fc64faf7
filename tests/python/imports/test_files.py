"""A model's files are found and read in the same way from a volume and from either client."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from imports.onnx_files import (
    external,
    filled,
    graph,
    linear,
    model,
    node,
    tensor,
    value,
    write,
)
from service.observing import eventually, server_bytes

WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3)
BIAS = np.array([1, 2, 3], np.float32)
FEATURES = np.arange(8, dtype=np.float32).reshape(2, 4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"


def logits(s):
    return s.get_program("shared/m")(FEATURES)["logits"]


def with_data_at(location, offset=0):
    return linear(external("w", (4, 3), location, offset), tensor("b", BIAS), 4)


def torch_archive():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("model/data.pkl", pickle.dumps({}))
    return archive.getvalue()


def nested(depth):
    inner = node("Identity", ["x"], "y")
    for _ in range(depth):
        inner = node("If", ["x"], "y", then_branch=graph([inner]))
    return model([inner], inputs=[value("x")], outputs=[value("y")])


def of_nodes(*nodes):
    return model(nodes, inputs=[value("x", 2)], outputs=[value("y", 2)])


BAD_FILES = {
    "empty": (b"", "INVALID_FILE", "is empty"),
    "truncated": (filled(1, 500, 500)[:600_000], "INVALID_FILE", "cut short at 600000 bytes"),
    "without its last field": (filled(1)[:-4], "INVALID_FILE", "cut short"),
    "pointer": (LFS_POINTER, "INVALID_FILE", "Git LFS"),
    "pickle": (pickle.dumps({"w": 1}), "INVALID_FILE", "pickle"),
    "torch": (torch_archive(), "INVALID_FILE", "PyTorch"),
    "safetensors": (safetensors.numpy.save({"w": WEIGHT}), "INVALID_FILE", "safetensors"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(16), "INVALID_FILE", "GGUF"),
    "ort": (b"\x14\0\0\0ORTM" + bytes(16), "INVALID_FILE", "ORT format"),
    "web page": (b"<!DOCTYPE html>\n<title>404</title>", "INVALID_FILE", "is text"),
    "cycle": (
        of_nodes(node("Add", ["x", "z"], "y", "first"), node("Neg", ["y"], "z")),
        "INVALID_FILE",
        'cycle through the "Add" node "first"',
    ),
    "name twice": (of_nodes(*[node("Neg", ["x"], "y")] * 2), "INVALID_FILE", "defined twice"),
    "undefined": (of_nodes(node("Neg", ["w"], "y")), "INVALID_FILE", "nothing defines"),
    "deep": (nested(33), "LIMIT_EXCEEDED", "limit of 32"),
    "unknown op": (of_nodes(node("Levitate", ["x"], "y", "up")), "UNSUPPORTED", "Levitate"),
    "missing data": (with_data_at("absent.bin"), "FILE_NOT_FOUND", '"absent.bin" is missing'),
    "short data": (with_data_at("data.bin", 4), "INVALID_FILE", "cut short at 48"),
    "pointer for data": (with_data_at("pointer.bin"), "INVALID_FILE", "Git LFS"),
    "data above": (with_data_at("../outside.bin"), "PATH_OUTSIDE_VOLUME", "outside the model's"),
    "data by a link": (with_data_at("link.bin"), "PATH_OUTSIDE_VOLUME", "outside the model's"),
}


def test_a_bad_file_is_refused_with_its_cause_and_changes_nothing(attempt, served, s, tmp_path):
    path = write(tmp_path / "m/model.onnx", filled(1))
    write(tmp_path / "outside.bin", WEIGHT.tobytes())
    write(tmp_path / "m/data.bin", WEIGHT.tobytes())
    write(tmp_path / "m/pointer.bin", LFS_POINTER)
    (tmp_path / "m/link.bin").symlink_to("../outside.bin")
    absolute = with_data_at(tmp_path / "m/data.bin"), "PATH_OUTSIDE_VOLUME", "outside the model's"
    assert attempt(path) is None
    before = s.list(), logits(s).tolist()
    used = server_bytes(served)

    for label, (contents, reason, words) in (BAD_FILES | {"absolute": absolute}).items():
        error = attempt(write(path, contents))
        assert error and f"({reason})" in error and words in error, (label, error)
    assert (s.list(), logits(s).tolist()) == before
    eventually(lambda: server_bytes(served) == used)


@pytest.mark.parametrize("named", ["m", "m/onnx/model.onnx"])
def test_external_data_is_found_beside_the_model(attempt, s, tmp_path, named):
    weights = external("w", (4, 3), "data/w", 5), external("b", (3,), "./b")
    write(tmp_path / "m/onnx/model.onnx", linear(*weights, 4))
    write(tmp_path / "m/onnx/data/w", bytes(5) + WEIGHT.tobytes() + bytes(7))
    write(tmp_path / "m/onnx/b", BIAS.tobytes())
    assert attempt(tmp_path / named) is None
    assert np.array_equal(logits(s), FEATURES @ WEIGHT + BIAS)


def test_a_model_may_have_a_file_for_each_tensor(attempt, s, tmp_path):
    names = ["features", *(f"sum{nth}" for nth in range(149)), "logits"]
    nodes = [node("Add", [names[nth], f"w{nth}"], names[nth + 1]) for nth in range(150)]
    weights = [external(f"w{nth}", (4,), f"w{nth}") for nth in range(150)]
    for nth in range(150):
        write(tmp_path / f"w{nth}", np.full(4, nth, np.float32).tobytes())
    contents = model(nodes, weights, [value("features", 2, 4)], [value("logits", 2, 4)])
    assert attempt(write(tmp_path / "sum.onnx", contents)) is None
    assert np.array_equal(logits(s), FEATURES + sum(range(150)))


def test_a_snapshot_whose_files_are_links_into_one_folder_is_read(attempt, s, tmp_path):
    (tmp_path / "snapshots/1").mkdir(parents=True)
    for name, contents in {"model.onnx": with_data_at("data"), "data": WEIGHT.tobytes()}.items():
        write(tmp_path / f"blobs/{len(contents)}", contents)
        (tmp_path / "snapshots/1" / name).symlink_to(f"../../blobs/{len(contents)}")
    assert attempt(tmp_path / "snapshots/1") is None
    assert np.array_equal(logits(s), FEATURES @ WEIGHT + BIAS)


def test_a_folder_stands_for_its_usual_file_or_its_only_one(attempt, s, tmp_path):
    write(tmp_path / "m/config.json", b"{}")
    assert "no .onnx file" in attempt(tmp_path / "m")
    for number, name in enumerate(["a.onnx", "onnx/model.onnx", "model.onnx"]):
        write(tmp_path / "m" / name, filled(number))
        assert attempt(tmp_path / "m") is None
        assert logits(s)[0, 0] == 7 * number

    for name in "ab":
        write(tmp_path / f"two/{name}.onnx", filled(1))
    assert 'name one of them: "a.onnx", "b.onnx"' in attempt(tmp_path / "two")


def test_nodes_may_come_in_any_order(s, tmp_path):
    contents = of_nodes(node("Add", ["x", "z"], "y"), node("Mul", ["x", "x"], "z"))
    imported = s.import_model(write(tmp_path / "m.onnx", contents))
    assert imported([2, 3])["y"].tolist() == [6, 12]
