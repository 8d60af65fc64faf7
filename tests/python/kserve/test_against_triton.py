"""The same requests go to Tenside and to a real Triton, whose models compute the same."""

import grpc
import numpy as np
import pytest
from kserve.protocol import arrays_of, declared, raw_request, typed_request
from kserve.sample_models import FEATURES, register
from kserve.triton_tools import real_triton
from service.observing import eventually
from wire import step, strings

pytestmark = pytest.mark.verify

LINEAR = raw_request("linear", {"features": FEATURES})
TYPED = typed_request("linear", {"features": FEATURES})
TEXTS = {"x": strings(["", "é", b"\xff\0a"])}
SCALE = {"x": np.float32([1, 2]), "by": np.float32([3])}


@pytest.fixture(scope="module")
def triton(tmp_path_factory, served):
    # Triton's names have no slashes.
    call = dict(program="shared/team/scale", arguments={"x": "x", "by": "by"})
    steps = [step("call", ["scaled", "negated"], **call)]
    types = dict(x=declared("f32", "n"), by=declared("f32"))
    register(served, "scale", steps, ["scaled", "negated"], **types)
    with real_triton(tmp_path_factory.mktemp("triton")) as client:
        yield client


def comparable(response):
    """All of a response but its version, and the order of its outputs."""
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return (
        response.model_name,
        response.id,
        dict(response.parameters),
        {each.name: (each.datatype, list(each.shape), raw) for each, raw in outputs},
    )


ANSWERED = {
    "raw": LINEAR | {"id": "7"},
    "typed": TYPED,
    "raw strings": raw_request("texts", TEXTS),
    "typed strings": typed_request("texts", TEXTS),
    "a scalar": raw_request("scale", SCALE),
    "no elements": raw_request("scale", SCALE | {"x": np.float32([])}),
    "one output": raw_request("scale", SCALE, outputs=[{"name": "negated"}]),
    "an output twice": raw_request("scale", SCALE, outputs=[{"name": "negated"}] * 2),
    "over 4 MiB": raw_request("scale", SCALE | {"x": np.arange(1 << 20, dtype=np.float32)}),
}


@pytest.mark.parametrize("case", ANSWERED)
def test_answers_are_the_same(client, triton, case):
    ours, theirs = (each.call("ModelInfer", **ANSWERED[case]) for each in (client, triton))
    assert arrays_of(ours) and comparable(ours) == comparable(theirs)


def test_a_stream_has_the_same_answers_and_failures(client, triton):
    requests = [LINEAR, raw_request("absent", {}), raw_request("linear", {}), TYPED]
    requests = [each | {"id": str(nth)} for nth, each in enumerate(requests)]

    def outcomes(server):
        replies = sorted(server.stream(requests), key=lambda reply: reply.infer_response.id)
        return [bool(each.error_message) or comparable(each.infer_response) for each in replies]

    assert outcomes(client) == outcomes(triton)


@pytest.mark.parametrize("model", ["linear", "texts", "scale"])
def test_descriptions_are_the_same(client, triton, model):
    ours, theirs = (each.call("ModelMetadata", name=model) for each in (client, triton))
    assert ours.inputs == theirs.inputs
    # Only an imported model declares its results' types.
    assert ours.outputs == theirs.outputs or model != "linear"
    ours, theirs = (each.call("ModelConfig", name=model).config for each in (client, triton))
    theirs.DiscardUnknownFields()
    assert ours.input == theirs.input
    assert ours.output == theirs.output or model != "linear"
    assert bool(ours.max_batch_size) == bool(theirs.max_batch_size)


def test_statistics_count_the_same(client, triton):
    def counts(server):
        own = server.statistics("linear")
        times = own.inference_stats
        totals = [times.success, times.queue, times.compute_input, times.compute_infer]
        return np.array([own.inference_count, own.execution_count, *(t.count for t in totals)])

    for server in (client, triton):
        before = counts(server)
        for _ in range(3):
            server.call("ModelInfer", **LINEAR)
        eventually(lambda s=server, b=before: (counts(s) - b).tolist() == [6, 3, 3, 3, 3, 3])


def features(**changes):
    return LINEAR | {"inputs": [LINEAR["inputs"][0] | changes]}


def raw_texts(raw):
    return raw_request("texts", {"x": strings(["a"])}, raw_input_contents=[raw])


INVALID = "INVALID_ARGUMENT"
# A request, and the codes of Tenside and of Triton.
CODES = {
    "no such model": (LINEAR | {"model_name": "absent"}, "NOT_FOUND", "NOT_FOUND"),
    "no such version": (LINEAR | {"model_version": "2"}, "NOT_FOUND", "NOT_FOUND"),
    "a missing input": (raw_request("linear", {}), INVALID, INVALID),
    "another input": (features(name="z"), INVALID, INVALID),
    "an input twice": (TYPED | {"inputs": TYPED["inputs"] * 2}, INVALID, INVALID),
    "another output": (LINEAR | {"outputs": [{"name": "z"}]}, INVALID, INVALID),
    "another datatype": (features(datatype="INT32"), INVALID, INVALID),
    "no such datatype": (features(datatype="FLOAT"), INVALID, INVALID),
    "another shape": (features(shape=[4, 2]), INVALID, INVALID),
    "another rank": (features(shape=[8]), INVALID, INVALID),
    "too few bytes": (features(shape=[3, 4]), INVALID, INVALID),
    "too many bytes": (features(shape=[1, 4]), INVALID, INVALID),
    "raw and typed": (LINEAR | TYPED, INVALID, INVALID),
    "a string cut short": (raw_texts(b"\5\0\0\0a"), INVALID, INVALID),
    "a string too many": (raw_texts(bytes(8)), INVALID, INVALID),
    "version 1": (LINEAR | {"model_version": "1"}, "NOT_FOUND", "OK"),
    "a scalar with no axis": (
        raw_request("scale", SCALE | {"by": np.array(3, np.float32)}),
        "OK",
        INVALID,
    ),
    "an unknown setting": (
        LINEAR | {"parameters": {"colour": {"string_param": "red"}}},
        "UNIMPLEMENTED",
        "OK",
    ),
    "a sequence": (
        LINEAR | {"parameters": {"sequence_id": {"int64_param": 1}}},
        "UNIMPLEMENTED",
        "OK",
    ),
    "classification": (
        LINEAR
        | {"outputs": [{"name": "logits", "parameters": {"classification": {"int64_param": 1}}}]},
        "UNIMPLEMENTED",
        "OK",
    ),
}


def code_of(server, method, **fields):
    try:
        server.call(method, **fields)
    except grpc.RpcError as error:
        print(error.details())
        return error.code().name
    return "OK"


@pytest.mark.parametrize("case", CODES)
def test_the_codes_of_inference(client, triton, case):
    request, *wanted = CODES[case]
    assert [code_of(each, "ModelInfer", **request) for each in (client, triton)] == wanted


@pytest.mark.parametrize(
    ("method", "wanted"),
    [
        ("ModelReady", ["OK", "OK"]),
        ("ModelMetadata", ["NOT_FOUND", "NOT_FOUND"]),
        ("ModelConfig", ["NOT_FOUND", "NOT_FOUND"]),
        ("ModelStatistics", ["NOT_FOUND", INVALID]),
    ],
)
def test_the_codes_for_a_model_that_does_not_exist(client, triton, method, wanted):
    assert [code_of(each, method, name="absent") for each in (client, triton)] == wanted
