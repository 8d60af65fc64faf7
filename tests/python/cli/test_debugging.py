"""A run stops where a NaN or an infinity first appears, and gives values from inside a program."""

import json
import types

import numpy as np
import pytest
import tenside as ts
from commands import Commands
from imports.onnx_files import field, graph, model, node, tensor, value, write
from model_folders import tiny_folders
from safetensors.numpy import load_file, save_file
from tiny_files import encoded, pixels, png
from wire import decode, encode, refused, step

X = np.float32([[1, 2], [0, -3]])
BOTH = "STOP_AT_NAN_OR_INFINITY"


@pytest.fixture
def s(server):
    with ts.connect(server.address) as client, client.session() as session:
        yield session


def run(caller, steps, stop_at=BOTH, **inputs):
    inputs = {name: encode(array) for name, array in inputs.items()}
    reply = caller.call("Run", steps=steps, inputs=inputs, fetch=["y"], stop_at=stop_at)
    return decode(reply.outputs["y"])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("place", [0, 37, 4999])
def test_the_first_step_with_one_nan_is_named_though_a_later_one_hides_it(caller, dtype, place):
    x = np.full(5000, 4, dtype)
    steps = [
        step("negative", "n", input="x"),
        step("negative", "p", input="n"),
        step("sqrt", "r", input="p"),
        step("greater", "y", a="r", b_value=0),
    ]
    assert run(caller, steps, x=x).all()
    x[place] = -9
    with refused("INVALID_DATA", naming='step 2 (sqrt): input "p" is f') as failed:
        run(caller, steps, x=x)
    assert "[5000] with magnitudes up to 9.000e0: the result" in failed.value.details()
    assert failed.value.details().endswith("with NaN")


def test_an_overflow_stops_a_run_unless_only_nan_does(caller):
    steps = [step("exp", "y", input="x")]
    with refused("INVALID_DATA", naming="f32[2] with infinity"):
        run(caller, steps, x=np.float32([1, 100]))
    assert np.isinf(run(caller, steps, "STOP_AT_NAN", x=np.float32([1, 100]))[1])
    assert np.isfinite(run(caller, steps, x=np.float64([1, 700]))).all()
    assert run(caller, steps, x=np.float32([])).shape == (0,)


def test_an_operand_that_already_has_nan_is_pointed_out(caller):
    with refused("INVALID_DATA", naming='b "w" is f32[2,2] with NaN'):
        run(caller, [step("matmul", "y", a="x", b="w")], x=X, w=X * np.float32([1, np.nan]))


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, bias: x + bias,
        lambda x, bias: ts.where(bias == 0, x, -np.inf) * 2,
        lambda x, bias: x + ts.where(bias == 0, ts.zeros_like(x), ts.full_like(x, -np.inf)),
    ],
)
def test_a_mask_passes_until_it_turns_into_nan(s, masked):
    bias = np.float32([0, -np.inf])
    program = s.program(lambda x, bias: ts.nn.softmax(masked(x, bias), dim=-1))
    assert np.array_equal(program.check_finite(X, bias), [[1, 0], [1, 0]])
    program = s.program(lambda x, bias: masked(x, bias) * 0)
    with pytest.raises(ts.InvalidArgument, match=r"multiply.*test_debugging.py.*infinity.*NaN"):
        program.check_finite(X, bias)


def test_it_looks_into_callees_and_later_stages_and_leaves_other_runs_alone(s):
    inner = s.program(lambda x: ts.log(x), "inner")
    outer = s.program(lambda x: inner(ts.nonzero(x).astype("f32")))
    for _ in range(2):
        assert np.isinf(outer(X)).any()
        with pytest.raises(ts.InvalidArgument, match=r'in "inner": step 0 \(log\)'):
            outer.check_finite(X)
    assert np.isinf(outer.check_finite(X, allow_infinity=True)).any()


def test_intermediates_come_by_name_or_label_even_if_passes_remove_them(session):
    steps = [
        step("add", "sum", a="x", b_value=1),
        step("multiply", "twice", a="sum", b_value=2),
        step("negative", "unused", input="x"),
        step("abs", "y", input="twice"),
    ]
    steps[1].label = "model.py:2"
    session.call("RegisterProgram", name="p", parameters=["x"], steps=steps, results=["y"])
    call = dict(program="p", inputs={"x": encode(X)})
    outputs = session.call("Run", **call, intermediates=["unused", "model.py:2", "sum"]).outputs
    wanted = {"y": abs(2 * X + 2), "sum": X + 1, "model.py:2": 2 * X + 2, "unused": -X}
    assert {name: decode(outputs[name]).tolist() for name in outputs} == {
        name: array.tolist() for name, array in wanted.items()
    }
    assert list(session.call("Run", **call).outputs) == ["y"]
    for name in ("absent", ""):
        with refused("NAME_NOT_FOUND", "NOT_FOUND"):
            session.call("Run", **call, intermediates=[name])
    for fields in (dict(stop_at=9), dict(stop_at=BOTH, time_steps=True)):
        with refused("INVALID_REQUEST"):
            session.call("Run", **call, **fields)


def test_an_intermediate_cannot_read_a_table_that_the_run_did_not_look_up(session):
    session.call("CreateTable", name="t", key_dtype="DTYPE_I64")
    steps = [step("table_column", "keys", table="t", column="key"), step("abs", "y", input="x")]
    session.call("RegisterProgram", name="p", parameters=["x"], steps=steps, results=["y"])
    with refused("INVALID_REQUEST", naming='the table "t"'):
        session.call("Run", program="p", inputs={"x": encode(X)}, intermediates=["keys"])


def test_a_model_names_its_node_and_gives_its_tensors(s, server, caller, tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], "product", "project"),
        node("Add", ["product", "b"], "shifted", "shift"),
        node("Sqrt", ["shifted"], "root", "planted"),
        node("Neg", ["root"], "y"),
    ]
    weights = [tensor("w", X), tensor("b", np.float32([1, 1]))]
    contents = model(nodes, weights, [value("x", "n", 2)], [value("y", "n", 2)])
    program = s.import_model(write(tmp_path / "m.onnx", contents), name="shared/planted")
    got = program.intermediates(["shifted", "shift", "root"], X)
    assert np.array_equal(got["shifted"], X @ X + 1) and np.array_equal(got["shift"], X @ X + 1)
    assert np.isnan(got["root"]).tolist() == (X @ X + 1 < 0).tolist()
    with pytest.raises(ts.NotFound, match="merged it into a later node"):
        program.intermediates("product", X)

    np.save(tmp_path / "x.npy", X)
    tenside = Commands(caller, server.address)
    words = ("run", "shared/planted", f"--input=x={tmp_path}/x.npy")
    assert '(Sqrt) at "planted"' in tenside.error(*words, "--stop-at=nan")
    outputs = json.loads(tenside.text(*words, "--intermediate=shifted"))["outputs"]
    assert outputs["shifted"]["values"] == (X @ X + 1).ravel().tolist() and "y" in outputs
    tenside.text("rm", "shared/planted")


def test_a_callees_values_come_by_its_name_or_by_the_step_that_calls_it(s, server, tmp_path):
    inner = s.program(lambda x: (x + 1) * 2, "inner")
    middle = s.program(lambda x: -inner(x), "middle")
    outer = s.program(lambda x: inner(x) + inner(x * 10) + middle(x * 100), "outer")
    label = inner.time_steps(X)[0].label
    [sum_name] = inner.time_steps(X)[0].outputs
    wanted = {
        f"0::{sum_name}": X + 1,
        f"inner::{sum_name}": 10 * X + 1,
        f"inner::{label}": 20 * X + 2,
        f"middle::inner::{sum_name}": 100 * X + 1,
        f"middle::0::{sum_name}": 100 * X + 1,
        "middle::x": 100 * X,
        "x": X,
    }
    got = outer.intermediates(list(wanted), X)
    assert {name: got[name].tolist() for name in got} == {
        name: array.tolist() for name, array in wanted.items()
    }
    for name in ("inner::", "outer::x", "inner::middle::x", "1::x"):
        with pytest.raises(ts.NotFound, match="CALLEE::NAME"):
            outer.intermediates(name, X)

    np.save(tmp_path / "x.npy", X)
    tenside = Commands(types.SimpleNamespace(session_id=s.id), server.address)
    words = ("run", "outer", f"--input=x={tmp_path}/x.npy")
    outputs = json.loads(tenside.text(*words, "--intermediate=middle::x"))["outputs"]
    assert outputs["middle::x"]["values"] == (100 * X).ravel().tolist()
    assert "hint: `tenside show" in tenside.error(*words, "--intermediate=absent")
    assert "hint: give it with --input" in tenside.error("run", "outer")


def test_a_loop_gives_its_last_trips_values_and_a_branch_those_that_it_computed(s, tmp_path):
    def branch(first, second):
        nodes = [node(first, ["half"], first.lower()), node(second, [first.lower()], second)]
        return graph(nodes, outputs=[field(1, second)])

    sides = dict(then_branch=branch("Sqrt", "Floor"), else_branch=branch("Neg", "Ceil"))
    nodes = [
        node("MatMul", ["state", "w"], "product"),
        node("Add", ["product", "b"], "half"),
        node("Greater", ["trip", "zero"], "is_later"),
        node("If", ["is_later"], "piece", **sides),
        node("Sub", ["half", "b"], "next"),
        node("Identity", ["go"], "again"),
    ]
    ends = ("trip", "go", "state"), ("again", "next", "piece")
    body = graph(nodes, (), *([field(1, name) for name in names] for names in ends))
    loop = node("Loop", ["trips", "", "x"], "y", body=body) + field(2, "pieces")
    weights = dict(w=np.eye(2, dtype="f4") / 2, b=np.float32([8, 8]), zero=np.array(0))
    inputs = [value("x", 2, 2), tiny_folders.integers("trips")]
    outputs = [field(1, "y"), field(1, "pieces")]
    contents = model([loop], [tensor(*each) for each in weights.items()], inputs, outputs)
    program = s.import_model(write(tmp_path / "m.onnx", contents))

    for trips in (0, 1, 3):
        got = program.intermediates(["half", "sqrt", "neg", "y", "pieces"], X, trips)
        half = X / 2**trips + 8
        assert got["half"].tolist() == (half.tolist() if trips else [])
        assert got["sqrt"].tolist() == (np.sqrt(half).tolist() if trips > 1 else [])
        assert got["neg"].tolist() == ((-half).tolist() if trips == 1 else [])
        assert all(np.array_equal(got[name], x) for name, x in program(X, trips).items())
    with pytest.raises(ts.NotFound, match="merged it into a later node"):
        program.intermediates("product", X, 1)
    with pytest.raises(ts.InvalidArgument, match=r'\(Sqrt\) at "sqrt"'):
        program.check_finite(X * 100, 2)


def test_a_nan_in_a_called_text_model_is_named_and_its_layers_can_be_fetched(s, tmp_path):
    folder, text = tiny_folders.embedder(tmp_path), "the ferry leaves"
    layer = "encoder.layer.1.intermediate.dense"
    embed = s.import_model(folder, "embed")
    outer = s.program(lambda texts: embed(texts)["embeddings"] * 2)
    names = ["input_ids", "encoder.layer.1.attention.output.LayerNorm", layer]
    names = [f"embed::{name}" for name in [*names, "encoder.layer.1.output.LayerNorm", "pool"]]
    ids, before, after, last, pooled = outer.intermediates(names, [text]).values()
    weights = load_file(folder / "model.safetensors")
    assert np.array_equal(ids, encoded([text])[0])
    # A layer's name means its own result, before the activation.
    assert np.allclose(after, tiny_folders.linear(weights, layer, before), atol=1e-5)
    assert np.allclose(last[0], tiny_folders.token_vectors(folder, text), atol=1e-5)
    assert np.allclose(pooled, last.mean(1), atol=1e-5)

    weights[f"{layer}.weight"][3, 4] = np.nan
    save_file(weights, folder / "model.safetensors")
    s.import_model(folder, "embed")
    with pytest.raises(ts.InvalidArgument, match=f'in "embed": .* at "{layer}": .*weight is .*NaN'):
        outer.check_finite([text])
    [after] = embed.intermediates(layer, [text]).values()
    assert np.flatnonzero(np.isnan(after).any((0, 1))).tolist() == [3]


def test_a_picture_model_gives_what_its_network_is_fed(s, tmp_path):
    settings = dict(image_processor_type="ViTImageProcessor", size=dict(height=4, width=4))
    program = s.import_model(tiny_folders.picture_model(tmp_path, **settings))
    got = program.intermediates(["pixel_values", "means"], [png(pixels(4, 4))])
    fed = pixels(4, 4).transpose(2, 0, 1)[None] / 127.5 - 1
    assert np.allclose(got["pixel_values"], fed, atol=1e-6)
    assert np.allclose(got["means"].ravel(), fed.mean((0, 2, 3)), atol=1e-6)


def test_a_memory_limit_names_the_step_that_needs_the_most(caller):
    steps = [
        step("random_normal", "x", shape=[1 << 20, 1]),
        step("matmul", "huge", a="x", b="x", transpose_b=True),
        step("slice", "row", input="huge", ranges=[dict(axis=0, stop=1)]),
        step("slice", "one", input="row", ranges=[dict(axis=1, stop=1)]),
        step("abs", "y", input="one"),
    ]
    steps[1].label = "model.py:7"
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", 'step 1 (matmul) at "model.py:7": the run'):
        caller.call("Run", steps=steps, fetch=["y"])


def test_a_stored_name_without_its_prefix_is_explained(server):
    tenside = Commands(types.SimpleNamespace(session_id=None), server.address)
    assert "starts with shared/" in tenside.error("run", "embed")
