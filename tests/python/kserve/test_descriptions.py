"""What the service says about the server and its models."""

import time

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kserve.protocol import SERVICE, Client, declared, raw_request
from kserve.sample_models import FEATURES, register
from wire import refused


def test_the_server_is_live_and_ready_and_names_itself(client, served):
    assert client.call("ServerLive").live and client.call("ServerReady").ready
    metadata = client.call("ServerMetadata")
    assert (metadata.name, metadata.version) == ("tenside", served.call("GetServerInfo").version)
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    answer = health_pb2_grpc.HealthStub(served.channel).Check(request)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_model_is_ready_if_it_exists(client):
    assert client.call("ModelReady", name="team/scale").ready
    assert not client.call("ModelReady", name="team").ready


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        ("linear", [("features", "FP32", [-1, 4])], [("logits", "FP32", [-1, 3])]),
        ("embed", [("texts", "BYTES", [-1])], [("embeddings", "FP32", [-1, 20])]),
        ("rerank", [("query", "BYTES", [1]), ("texts", "BYTES", [-1])], [("scores", "FP32", [-1])]),
        ("echo", [("x", "UNKNOWN", [-1])], [("x", "UNKNOWN", [-1])]),
    ],
)
def test_metadata_is_the_programs_signature(client, served, model, inputs, outputs):
    metadata = client.call("ModelMetadata", name=model)
    version = served.call("GetProgram", name=f"shared/{model}").program.version
    assert (metadata.name, metadata.versions) == (model, [str(version)])
    for got, wanted in [(metadata.inputs, inputs), (metadata.outputs, outputs)]:
        assert [(each.name, each.datatype, each.shape) for each in got] == wanted


def test_a_configuration_marks_optional_inputs(client):
    config = client.call("ModelConfig", name="prompted").config
    inputs = [(each.name, each.data_type, each.dims, each.optional) for each in config.input]
    assert inputs == [("texts", 13, [-1], False), ("prompt_name", 13, [1], True)]
    assert [(each.name, each.dims) for each in config.output] == [("embeddings", [-1, 20])]


@pytest.mark.parametrize(
    ("shapes", "is_batched", "dims"),
    [
        ([("n", 4), ("n", "length")], True, [[4], [-1]]),
        ([("n", 4), ("m", 4)], False, [[-1, 4], [-1, 4]]),
        ([("n", 4), ("n",)], False, [[-1, 4], [-1]]),
        ([(2, 4), (2, 4)], False, [[2, 4], [2, 4]]),
    ],
)
def test_a_configuration_leaves_out_a_common_batch_axis(client, served, shapes, is_batched, dims):
    a, b = (declared("f32", *shape) for shape in shapes)
    register(served, "pair", [], ["a"], a=a, b=b)
    config = client.call("ModelConfig", name="pair").config
    assert config.max_batch_size == (2**31 - 1 if is_batched else 0)
    assert [each.dims for each in config.input] == dims


def test_every_shared_program_is_listed_however_many_names_there_are(alone):
    client = Client(alone.channel)
    versions = {name: register(alone, name, [], ["x"], x=None) for name in ["a", "m/0998", "z/z"]}
    # The thousandth name, which ends the first page of the server's reading, is a program's.
    names = [f"shared/m/{nth:04}" for nth in range(2100) if nth != 998]
    alone.upload("shared/zz", FEATURES)
    alone.run(arguments=dict.fromkeys(names, "shared/zz"), keep={name: name for name in names})
    wanted = [(name, str(version)) for name, version in versions.items()]
    index = client.call("RepositoryIndex", ready=True).models
    assert [(each.name, each.version) for each in index] == wanted
    assert {each.state for each in index} == {"READY"}
    statistics = client.call("ModelStatistics").model_stats
    assert [(each.name, each.version) for each in statistics] == wanted
    with refused("UNSUPPORTED", "UNIMPLEMENTED", naming="repository_name"):
        client.call("RepositoryIndex", repository_name="other")


def test_statistics_count_and_time_each_version_of_each_model(client, served):
    for name in ["counted", "idle"]:
        register(served, name, [], ["x"], x=declared("f32", "n", 4))
    started = time.time_ns()
    client.infer("counted", {"x": FEATURES})
    batches = [np.zeros((5, 4), np.float32), FEATURES.T]
    assert len(list(client.stream(raw_request("counted", {"x": x}) for x in batches))) == 2
    ended = time.time_ns()

    statistics = client.statistics("counted")
    times = statistics.inference_stats
    assert (statistics.inference_count, statistics.execution_count) == (7, 2)
    assert (times.success.count, times.queue.count, times.fail.count) == (2, 2, 1)
    parts = [times.compute_input, times.compute_infer, times.compute_output]
    assert all(part.count == 2 and part.ns > 0 for part in parts)
    assert sum(part.ns for part in parts) == times.success.ns
    assert times.success.ns < times.success.ns + times.fail.ns < ended - started
    assert started // 10**6 <= statistics.last_inference <= ended // 10**6
    assert client.statistics("idle").last_inference == 0
    register(served, "counted", [], ["x"], x=None)
    assert client.statistics("counted").execution_count == 0


@pytest.mark.parametrize("method", ["RepositoryModelLoad", "SystemSharedMemoryRegister"])
def test_other_methods_are_unimplemented(served, method):
    with refused("UNSUPPORTED", "UNIMPLEMENTED", naming="only the methods ServerLive, "):
        served.channel.unary_unary(f"/{SERVICE}/{method}")(b"")
