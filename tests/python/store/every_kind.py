"""Binds a value of every kind under shared/, and says what a server answers about them."""

import numpy as np
from imports import onnx_files
from rows import Rows, column
from wire import decode, step, strings

SMALL = np.arange(64, dtype=np.float32).reshape(2, 32)


def bind_all(caller, volume):
    """`volume` is the folder of the server's volume `v`."""
    caller.upload("shared/small", SMALL)
    caller.upload("shared/large", np.arange(70_000, dtype=np.int32) % 7)
    caller.upload("shared/empty", np.zeros((0, 3), np.float16))
    backwards = [dict(axis=1, start=20, stop=2, step=-3)]
    steps = [
        step("slice", "view", input="shared/small", ranges=backwards),
        step("to_dtype", "blocks", input="shared/small", dtype="q8_0"),
        step("create", "é/texts", string_values=["tea", "", "茶"]),
    ]
    caller.run(steps, keep={each.outputs[0]: f"shared/{each.outputs[0]}" for each in steps})

    onnx_files.write(volume / "model.onnx", onnx_files.filled(2))
    caller.call("Import", volume="v", path="model.onnx", name="shared/model")
    (volume / "model.onnx").unlink()

    columns = [column("vector", "f16", 4, bits=True), column("text", "string")]
    table = Rows.create(caller, "shared/table", *columns, key="string")
    for start in range(0, 30, 3):
        keys = strings([f"k{key}" for key in range(start, start + 4)])
        table.upsert(key=keys, vector=SMALL[1, start : start + 4, None] * np.eye(4), text=keys)
    table.delete(strings(["k5", "k28"]))

    search = dict(table="shared/table", column="vector", queries="x", k=2)
    steps = [
        step("call", "logits", program="shared/model", arguments={"features": "x"}),
        step("table_search", ["keys", "scores"], **search),
    ]
    program = dict(name="shared/program", parameters=["x"], results=["logits", "keys"])
    caller.call("RegisterProgram", steps=steps, **program)


def check_all(caller):
    def fetch(name):
        return caller.fetch([], names=[f"shared/{name}"])[0]

    assert np.array_equal(fetch("small"), SMALL)
    assert np.array_equal(fetch("large"), np.arange(70_000) % 7)
    assert fetch("empty").shape == (0, 3)
    assert np.array_equal(fetch("view"), SMALL[:, 20:2:-3])
    [blocks] = caller.fetch([step("to_dtype", "y", input="x", dtype="q8_0")], {"x": SMALL})
    assert np.array_equal(fetch("blocks"), blocks)
    assert fetch("é/texts").tolist() == [b"tea", b"", "茶".encode()]

    keys, texts = Rows(caller, "shared/table").columns("key", "text")
    live = [f"k{key}".encode() for key in range(31) if key not in (5, 28)]
    assert keys.tolist() == texts.tolist() == live

    outputs = caller.run(inputs={"x": np.float32([[0, 1, 0, 0]])}, program="shared/program").outputs
    assert decode(outputs["logits"]).tolist() == [[4, 4, 4]]
    assert decode(outputs["keys"]).tolist() == [[b"k25", b"k22"]]
