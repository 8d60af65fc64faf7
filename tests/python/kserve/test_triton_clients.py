"""Triton's own clients work, unchanged, against imported models."""

import csv
import json
import pathlib

import pytest
from google.protobuf import descriptor_pb2
from kserve import triton_tools
from kserve.protocol import Client, service
from kserve.sample_models import LOGITS
from operating.conftest import TOKENS
from wire import decode, strings

pytestmark = pytest.mark.verify

AUTHORIZATION = ("authorization", f"Bearer {TOKENS['reader']}")


@pytest.fixture
def guarded(start, flags, token_file):
    caller = start(*flags, f"--token-file={token_file}")
    caller.metadata = [AUTHORIZATION]
    return caller


def declarations(parent, scope=""):
    """Each field, enum value and method of a file or a message, as the wire depends on it."""
    is_file = isinstance(parent, descriptor_pb2.FileDescriptorProto)
    for message in parent.message_type if is_file else parent.nested_type:
        name = f"{scope}.{message.name}"
        yield from ((name, f.name, f.number, f.label, f.type, f.type_name) for f in message.field)
        yield from declarations(message, name)
    for enum in parent.enum_type:
        yield from ((scope, enum.name, value.name, value.number) for value in enum.value)
    for own in parent.service if is_file else []:
        for m in own.method:
            streams = (m.client_streaming, m.server_streaming)
            yield (parent.package, own.name, m.name, m.input_type, m.output_type, streams)


def test_all_that_the_proto_declares_is_in_tritons():
    files = triton_tools.evaluate(
        "tritonclient.grpc as g",
        "[m.DESCRIPTOR.serialized_pb.hex() for m in (g.service_pb2, g.model_config_pb2)]",
    )
    parse = descriptor_pb2.FileDescriptorProto.FromString
    theirs = {each for file in files for each in declarations(parse(bytes.fromhex(file)))}
    ours = set(declarations(parse(service().file.serialized_pb)))
    assert ours and ours - theirs == set()


def test_tritonclient(guarded):
    script = pathlib.Path(__file__).with_name("with_tritonclient.py")
    status, output = triton_tools.run("python", script, guarded.server.address, TOKENS["reader"])
    assert status == 0, output
    run = guarded.run(inputs={"texts": strings(["the ferry", "é"])}, program="shared/embed")
    absent = 'there is no model "absent", since no program is named "shared/absent"'
    assert json.loads(output) == {
        "ready": [True, True, True],
        "models": ["embed", "linear", "prompted", "rerank"],
        "inputs": [{"name": "texts", "datatype": "BYTES", "shape": ["-1"]}],
        "config": [{"name": "features", "data_type": "TYPE_FP32", "dims": ["4"]}],
        "logits": LOGITS.tolist(),
        "gzip": LOGITS.tolist(),
        "large": [500_000, 3],
        "embeddings": decode(run.outputs["embeddings"]).tolist(),
        "refusals": [
            "UNAUTHENTICATED",
            "UNIMPLEMENTED",
            "UNIMPLEMENTED",
            "NOT_FOUND",
            "UNIMPLEMENTED",
        ],
        "stream": [f"{absent} (NAME_NOT_FOUND)", LOGITS.tolist()],
        "counts": [500_006, 4],
    }


def perf_analyzer(caller, model, *flags):
    """Stops after three windows, which the wide allowance always finds stable."""
    target = ["-i", "grpc", "-u", caller.server.address, "-m", model]
    windows = ["--measurement-mode=count_windows", "--measurement-request-count=20"]
    stopping = ["--stability-percentage=999", "--max-trials=5"]
    return triton_tools.run("perf_analyzer", *target, *windows, *stopping, *flags)


@pytest.mark.parametrize(
    ("model", "flags_of_load", "items"),
    [
        ("linear", "", 1),
        ("linear", "-b 8 --concurrency-range=4 --async", 8),
        ("linear", "--streaming --async --concurrency-range=2", 1),
        ("embed", "--shape=texts:4 --string-data=ferry", 1),
        ("rerank", "--shape=texts:4 --string-length=12", 1),
        ("prompted", "--input-data=texts.json", 1),
    ],
)
def test_perf_analyzer(guarded, tmp_path, monkeypatch, model, flags_of_load, items):
    monkeypatch.chdir(tmp_path)
    texts = {"content": ["the ferry", "a cat"], "shape": [2]}
    (tmp_path / "texts.json").write_text(json.dumps({"data": [{"texts": texts}]}))
    flags = ["-H", ":".join(AUTHORIZATION), "-f", "report.csv", *flags_of_load.split()]
    status, output = perf_analyzer(guarded, model, *flags)
    assert status == 0, output
    [report] = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0 and int(report["Server Compute Infer"]) > 0
    statistics = Client(guarded.channel, guarded.metadata).statistics(model)
    assert statistics.inference_stats.fail.count == 0
    assert statistics.inference_count == items * statistics.execution_count >= 60


def test_perf_analyzer_is_refused_without_a_token(guarded):
    status, output = perf_analyzer(guarded, "linear")
    assert status != 0 and "token" in output
