"""An imported model is a stored program: it runs, is called, and is described as others are."""

import gc

import numpy as np
import pytest
import tenside as ts
from imports.onnx_files import chain, filled, write
from service.observing import eventually
from wire import refused

ONES = np.ones((2, 4), np.float32)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.onnx", filled(2))


def test_a_model_takes_arrays_or_tensors_by_name_or_position_and_gives_a_dict(s, path):
    imported = s.import_model(str(path), name="shared/m")
    for model in (imported, s.get_program("shared/m")):
        for results in (model(ONES), model(features=ONES), model(s.upload(ONES))):
            assert {name: x.tolist() for name, x in results.items()} == {"logits": [[10] * 3] * 2}
    assert imported(ONES, keep={"logits": "kept"})["logits"].name == "kept"
    assert imported.types == {"features": "f32[batch, 4]"}
    assert imported.result_types == {"logits": "f32[batch, 3]"}
    with pytest.raises(ts.InvalidArgument, match="features"):
        imported(np.ones((2, 5), np.float32))


def test_the_wire_gives_a_signature_and_no_steps(served, path):
    handle = served.call("Import", volume="v", path="", name="shared/m").program
    assert (handle.parameters, handle.results, handle.step_count) == (["features"], ["logits"], 2)
    assert (handle.model.device, handle.model.weight_bytes) == ("cpu", 60)
    stored = served.call("GetProgram", name="shared/m")
    assert (stored.program, stored.steps) == (handle, [])
    assert served.call("List").programs == [handle]
    assert (
        served.run(program="shared/m", inputs={"features": ONES}).program_version == handle.version
    )


def test_a_check_gives_the_signature_and_binds_nothing(served, path):
    handle = served.call("Import", volume="v", path="", name="shared/m", check_only=True).program
    assert (handle.name, handle.version, list(handle.result_types)) == ("", 0, ["logits"])
    assert not served.call("List").programs


def test_a_request_is_checked_before_the_file_is_read(served):
    request = dict(volume="v", path="absent.onnx", name="shared/m")
    for fields, reason, code in [
        (dict(name="m"), "SESSION_REQUIRED", "INVALID_ARGUMENT"),
        (dict(dtype="DTYPE_I8"), "INVALID_DTYPE", "INVALID_ARGUMENT"),
        (dict(device="abacus"), "INVALID_DEVICE", "INVALID_ARGUMENT"),
        (dict(if_version={"shared/m": 1}), "VERSION_MISMATCH", "ABORTED"),
        (dict(volume="w"), "VOLUME_NOT_FOUND", "NOT_FOUND"),
        (dict(path="../m.onnx"), "PATH_OUTSIDE_VOLUME", "PERMISSION_DENIED"),
        ({}, "FILE_NOT_FOUND", "NOT_FOUND"),
    ]:
        with refused(reason, code):
            served.call("Import", **request | fields)


def test_a_traced_function_calls_a_model_and_follows_its_name(s, path):
    model = s.import_model(path, name="m")
    total = s.program(lambda x: ts.sum(model(features=x)["logits"]) + model(x * 2)["logits"][0, 0])
    assert total(ONES) == 60 + 18
    write(path, filled(1))
    s.import_model("model.onnx", name="m", volume="v")
    assert total(ONES) == 30 + 9


def test_a_model_is_timed_and_planned_by_its_own_nodes(s, path):
    model = s.import_model(path)
    times = model.time_steps(ONES)
    assert times[0].op == "MatMul" and {time.label for time in times} <= {"project", "shift"}
    assert sum(time.seconds for time in times) > 0
    assert model.dry_run(ONES).tensors["logits"].shape == [2, 3]
    caller = s.program(lambda x: model(x)["logits"])
    assert [time.op for time in caller.time_steps(ONES)] == ["call"]
    with pytest.raises(ts.InvalidArgument, match="has no steps"):
        model.to_json()


def test_a_models_nodes_do_not_count_against_the_limit_on_steps(start, tmp_path):
    with ts.connect(start("--max-steps=8").server.address) as client, client.session() as s:
        model = s.import_model(write(tmp_path / "m.onnx", chain(101)))
        assert model([1, 2])["y"].tolist() == [-1, -2]
        assert s.program(lambda x: model(model(x)["y"])["y"])(ONES[0]).tolist() == [1] * 4


def test_the_models_that_a_run_calls_have_one_limit_on_their_nodes(client, s, tmp_path):
    model = s.import_model(write(tmp_path / "m.onnx", chain(2001)))
    limit = client.info().limits.max_model_nodes
    many = s.program(lambda x: tuple(model(x + nth)["y"] for nth in range(limit // 2000)))
    with pytest.raises(ts.InvalidArgument, match=f"limit of {limit} nodes"):
        many(ONES[0])


def test_a_model_with_a_generated_name_is_released_when_it_is_dropped(s, path):
    model = s.import_model(path)
    assert [handle.name for handle in s.list()] == [model.name]
    del model
    gc.collect()
    eventually(lambda: not s.list())


def test_a_name_that_becomes_a_model_gives_a_dict(s, tmp_path):
    program = s.program(lambda x: {"y": x}, name="m")
    looked_up = s.get_program("m")
    s.import_model(write(tmp_path / "m.onnx", chain(1)), name="m")
    assert looked_up(ONES[0])["y"].tolist() == program(ONES[0])["y"].tolist() == [-1] * 4


def test_only_a_path_or_a_module_is_a_model(s, path):
    with pytest.raises(ts.InvalidArgument, match="not a bytes"):
        s.import_model(path.read_bytes())
    with pytest.raises(ts.InvalidArgument, match="only for a torch module"):
        s.import_model(path, example=(ONES,))
    with pytest.raises(FileNotFoundError, match="hf download"):
        s.import_model(path.with_name("absent.onnx"))


@pytest.mark.ci
@pytest.mark.parametrize("options", [None, {"dynamo": False}], ids=["newer", "older"])
def test_a_torch_module_is_exported_in_evaluation_mode_for_any_batch(s, options):
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(), torch.nn.ReLU())
    x = torch.randn(5, 4)
    with pytest.raises(ts.InvalidArgument, match="needs `example`"):
        s.import_model(module)
    for example in [(x[:2],), x[:1], {"input": x[:2]}]:
        head = s.import_model(module.train(), name="head", example=example, export_options=options)
        assert module[1].training
        [result] = head(input=x).values()
        np.testing.assert_allclose(result, module.eval()(x).detach(), atol=1e-6)
