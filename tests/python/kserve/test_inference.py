"""ModelInfer and ModelStreamInfer give what Run gives, and ignore nothing in a request."""

import concurrent.futures

import grpc
import numpy as np
import pytest
from kserve.protocol import DATATYPES, DTYPES, Client, arrays_of, raw_request, typed_request
from kserve.sample_models import FEATURES, LOGITS, register
from model_folders.tiny_folders import TEXTS
from rows import Rows
from wire import decode, refused, step, strings

LINEAR = raw_request("linear", {"features": FEATURES})
SCALE = {"x": np.float32([1, 2]), "by": np.array(3, np.float32)}


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return strings([["", "é"], [b"\xff\0", b"\4\0\0\0"]])
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 0], [1, np.iinfo(dtype).max]], dtype)
    return np.array([[-np.inf, 0], [0.1, 3]]).astype(dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_comes_back_as_it_went(client, datatype):
    whole = extremes(datatype)
    forms = [raw_request, typed_request] if DATATYPES[datatype][1] else [raw_request]
    for form in forms:
        for array in [whole, whole[:0], whole[1, 1, ...]]:
            got = arrays_of(client.call("ModelInfer", **form("echo", {"x": array})))["x"]
            assert (got.dtype, got.shape) == (array.dtype, array.shape)
            assert got.tolist() == array.tolist()


def test_a_response_names_its_model_version_and_request(client, served):
    response = client.call("ModelInfer", **LINEAR, id="7")
    version = served.call("GetProgram", name="shared/linear").program.version
    assert (response.model_name, response.model_version) == ("linear", str(version))
    assert response.id == "7"
    assert np.array_equal(arrays_of(response)["logits"], LOGITS)


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("embed", {}),
        ("prompted", {}),
        ("prompted", {"prompt_name": strings(["query"])}),
        ("rerank", {"query": strings("the ferry")}),
        ("rerank", {"query": strings(["the ferry"])}),
    ],
)
def test_a_text_model_gives_the_bits_of_a_run(client, served, model, others):
    inputs = {"texts": strings(TEXTS), **others}
    [(name, wanted)] = served.run(inputs=inputs, program=f"shared/{model}").outputs.items()
    assert np.array_equal(client.infer(model, inputs)[name], decode(wanted))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scalar_may_have_one_axis(client, shape):
    inputs = SCALE | {"by": np.full(shape, 3, np.float32)}
    assert client.infer("team/scale", inputs)["scaled"].tolist() == [3, 6]


def test_outputs_come_once_each_in_the_order_of_the_request_or_the_program(client):
    for asked, wanted in [
        ([], ["scaled", "negated"]),
        (["negated"], ["negated"]),
        (["negated", "scaled", "negated"], ["negated", "scaled"]),
        (["scaled", "negated"], ["scaled", "negated"]),
    ]:
        request = raw_request("team/scale", SCALE, outputs=[{"name": name} for name in asked])
        assert [each.name for each in client.call("ModelInfer", **request).outputs] == wanted


def test_only_results_are_outputs_and_only_shared_programs_are_models(client, served):
    served.upload("shared/weights", FEATURES)
    for name in ["shared/weights", "features"]:
        with refused("INVALID_REQUEST", naming=f'no output "{name}", only ["logits"]'):
            client.call("ModelInfer", **LINEAR, outputs=[{"name": name}])
    with served.session() as session:
        session.call("RegisterProgram", name="mine", parameters=["x"], results=["x"])
        for name in ["weights", "mine", "shared/linear"]:
            with refused("NAME_NOT_FOUND", "NOT_FOUND", naming=f'is named "shared/{name}"'):
                Client(session.channel, session.metadata).infer(name, {"x": FEATURES})


def test_a_model_that_only_writes_to_a_table_answers_with_no_outputs(client, served):
    table = Rows.create(served, "shared/keys")
    upsert = step("table_upsert", [], table="shared/keys", columns={"key": "key"})
    register(served, "add", [upsert], [], key=None)
    assert client.infer("add", {"key": np.int64([4, 5])}) == {}
    assert served.call("GetTable", name=table.name).table.row_count == 2


def test_a_version_must_be_the_current_one(client, served):
    old, new = (str(register(served, "swapped", [], ["x"], x=None)) for _ in range(2))
    assert client.infer("swapped", {"x": FEATURES}, model_version=new)
    for version in [old, "1", "latest"]:
        with refused("NAME_NOT_FOUND", "NOT_FOUND", naming=f'version {new}, not "{version}"'):
            client.infer("swapped", {"x": FEATURES}, model_version=version)
        assert not client.call("ModelReady", name="swapped", version=version).ready
        for method in ["ModelMetadata", "ModelConfig", "ModelStatistics"]:
            with refused("NAME_NOT_FOUND", "NOT_FOUND"):
                client.call(method, name="swapped", version=version)


def test_while_a_model_is_replaced_a_response_names_the_version_that_ran(client, served):
    def replace(number):
        steps = [step("add", "y", a="x", b_value=number)]
        return str(register(served, "changing", steps, ["y"], x=None))

    def infer(version):
        request = raw_request("changing", {"x": np.float32([0])}, model_version=version)
        return client.call("ModelInfer", **request)

    numbers = {replace(0): 0}
    answers = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(lambda: {replace(number): number for number in range(1, 200)})
        while not (answers and replacing.done()):
            answers.append(infer(""))
            try:
                answers.append(infer(answers[-1].model_version))
                assert answers[-1].model_version == answers[-2].model_version
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.NOT_FOUND
    numbers |= replacing.result()
    assert all(arrays_of(each)["y"] == [numbers[each.model_version]] for each in answers)


def with_setting(place, key, **value):
    parameters = {"parameters": {key: value}}
    if place == "inputs":
        return LINEAR | {"inputs": [LINEAR["inputs"][0] | parameters]}
    if place == "outputs":
        return LINEAR | {"outputs": [{"name": "logits"} | parameters]}
    return LINEAR | parameters


@pytest.mark.parametrize(
    ("place", "key", "value"),
    [
        ("request", "sequence_id", {"int64_param": 4}),
        ("request", "sequence_id", {"string_param": "a"}),
        ("request", "sequence_start", {"bool_param": True}),
        ("request", "priority", {"uint64_param": 1}),
        ("request", "timeout", {"int64_param": 1000}),
        ("request", "temperature", {"int64_param": 0}),
        ("inputs", "shared_memory_region", {"string_param": "region"}),
        ("outputs", "shared_memory_region", {"string_param": "region"}),
        ("outputs", "classification", {"int64_param": 2}),
    ],
)
def test_a_setting_is_never_ignored(client, place, key, value):
    with refused("UNSUPPORTED", "UNIMPLEMENTED", naming=f'"{key}" is not supported'):
        client.call("ModelInfer", **with_setting(place, key, **value))


def test_a_setting_that_asks_for_nothing_is_taken(client):
    for request in [
        with_setting("request", "sequence_id", int64_param=0),
        with_setting("request", "sequence_end", bool_param=False),
        with_setting("request", "triton_enable_empty_final_response", bool_param=True),
        with_setting("outputs", "classification", int64_param=0),
    ]:
        assert np.array_equal(arrays_of(client.call("ModelInfer", **request))["logits"], LOGITS)


@pytest.mark.parametrize(
    ("datatype", "shape", "given", "reason", "naming"),
    [
        ("FLOAT", [1], [bytes(4)], "INVALID_DTYPE", '"FLOAT" is not one of BOOL, UINT8'),
        ("FP32", [-1], [bytes(4)], "INVALID_SHAPE", "negative"),
        ("FP32", [2], [bytes(4)], "INVALID_DATA", "takes 8 bytes, not 4"),
        ("FP32", [1], [bytes(4)] * 2, "INVALID_REQUEST", "1 inputs and 2"),
        ("FP32", [], {}, "INVALID_DATA", "`fp32_contents` has 0"),
        ("FP32", [1], {"fp64_contents": [1]}, "INVALID_DATA", "only in `fp32_contents`"),
        ("INT32", [1], {"int_contents": [1], "uint_contents": [1]}, "INVALID_DATA", "only in"),
        ("FP16", [1], {"fp32_contents": [1]}, "INVALID_DATA", "only in `raw_input_contents`"),
        ("INT8", [1], {"int_contents": [128]}, "INVALID_DATA", "i8 cannot hold 128"),
        ("UINT16", [1], {"uint_contents": [1 << 16]}, "INVALID_DATA", "u16 cannot hold"),
        ("BYTES", [], {"bytes_contents": [b"a", b"b"]}, "INVALID_DATA", "takes 1 elements"),
        ("BYTES", [1], [b"plain text"], "INVALID_DATA", "starts with its length"),
        ("BYTES", [1], [bytes(8)], "INVALID_DATA", "4 bytes follow"),
        ("BYTES", [1 << 50], [bytes(8)], "INVALID_DATA", "too few"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause(client, datatype, shape, given, reason, naming):
    tensor = dict(name="x", datatype=datatype, shape=shape)
    if isinstance(given, dict):
        fields = dict(inputs=[tensor | {"contents": given}])
    else:
        fields = dict(inputs=[tensor], raw_input_contents=given)
    with refused(reason, naming=naming):
        client.call("ModelInfer", model_name="echo", **fields)


def test_inputs_must_be_the_models_own_once_each(client):
    typed = typed_request("linear", {"features": FEATURES})
    for request, reason, naming in [
        (raw_request("linear", {}), "INVALID_PROGRAM", 'the input "features" is missing'),
        (raw_request("echo", {"x": FEATURES, "z": FEATURES}), "INVALID_PROGRAM", '"z"'),
        (raw_request("linear", {"features": FEATURES.T}), "INVALID_SHAPE", '"features" takes'),
        (typed | {"inputs": typed["inputs"] * 2}, "INVALID_REQUEST", "given twice"),
        (LINEAR | typed, "INVALID_REQUEST", "not both"),
        (LINEAR | {"id": "a" * 4097}, "LIMIT_EXCEEDED", "id"),
    ]:
        with refused(reason, naming=naming):
            client.call("ModelInfer", **request)


def test_a_result_that_the_protocol_cannot_carry_is_refused(client, served):
    register(served, "narrow", [step("to_dtype", "y", input="x", dtype="f8e5m2")], ["y"], x=None)
    with refused("UNSUPPORTED", "UNIMPLEMENTED", naming='output "y": KServe has no datatype'):
        client.infer("narrow", {"x": FEATURES})


@pytest.mark.parametrize("form", [raw_request, typed_request])
def test_a_request_and_its_reply_may_pass_4_mib(client, form):
    for array in [
        np.arange(2 << 20, dtype=np.float32),
        strings([bytes(3 << 20), b"a" * (3 << 20)]),
    ]:
        got = arrays_of(client.call("ModelInfer", **form("echo", {"x": array})))["x"]
        assert np.array_equal(got, array)


def test_a_stream_answers_in_order_and_goes_on_after_a_failure(client):
    requests = [LINEAR, raw_request("absent", {}), raw_request("team/scale", SCALE)]
    replies = list(client.stream(each | {"id": str(nth)} for nth, each in enumerate(requests)))
    first, _, last = responses = [reply.infer_response for reply in replies]
    assert [response.id for response in responses] == ["0", "1", "2"]
    assert all(each.parameters["triton_final_response"].bool_param for each in responses)
    assert [bool(reply.error_message) for reply in replies] == [False, True, False]
    assert replies[1].error_message.endswith('"shared/absent" (NAME_NOT_FOUND)')
    assert np.array_equal(arrays_of(first)["logits"], LOGITS)
    assert arrays_of(last)["negated"].tolist() == [-1, -2]
