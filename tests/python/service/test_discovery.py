"""A server says what it is: GetServerInfo, health and reflection."""

import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from serving import BINARY
from tenside.v1 import step_pb2, tensor_pb2

SERVICE = "tenside.v1.TensorService"


def test_server_info_has_the_version_and_every_op_and_dtype_on_the_cpu(caller):
    info = caller.call("GetServerInfo")
    assert subprocess.check_output([BINARY, "--version"], text=True).split()[1] == info.version
    assert info.api_revision >= 1
    assert info.instruction_set in {"avx512", "avx2", "neon", "portable"}
    [cpu] = [device for device in info.devices if device.name == "cpu"]
    assert set(cpu.ops) == {op.name for op in step_pb2.Step.DESCRIPTOR.oneofs_by_name["op"].fields}
    assert set(cpu.dtypes) == set(tensor_pb2.Dtype.values()) - {tensor_pb2.DTYPE_UNSPECIFIED}


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_is_serving(caller, service):
    request = health_pb2.HealthCheckRequest(service=service)
    answer = health_pb2_grpc.HealthStub(caller.channel).Check(request)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_health_does_not_know_other_services(caller):
    with pytest.raises(grpc.RpcError) as caught:
        health_pb2_grpc.HealthStub(caller.channel).Check(health_pb2.HealthCheckRequest(service="x"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.fixture(params=["v1", "v1alpha"])
def reflect(request, caller):
    # The two versions' messages differ only in their package.
    call = caller.channel.stream_stream(
        f"/grpc.reflection.{request.param}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    return lambda **fields: next(call(iter([reflection_pb2.ServerReflectionRequest(**fields)])))


def first_file(answer):
    encoded = answer.file_descriptor_response.file_descriptor_proto[0]
    return descriptor_pb2.FileDescriptorProto.FromString(encoded)


def test_reflection_lists_the_services(reflect):
    listed = {service.name for service in reflect(list_services="").list_services_response.service}
    assert {SERVICE, "grpc.health.v1.Health"} <= listed


def test_reflection_serves_the_protos_with_their_comments_and_imports(reflect):
    file = first_file(reflect(file_containing_symbol=SERVICE))
    assert [service.name for service in file.service] == ["TensorService"]
    assert (
        file.options.go_package and file.options.java_package and file.options.java_multiple_files
    )
    assert any("tenside-session" in at.leading_comments for at in file.source_code_info.location)
    for name in file.dependency:
        assert first_file(reflect(file_by_filename=name)).name == name


@pytest.mark.parametrize("symbol", ["google.rpc.ErrorInfo", "google.rpc.RetryInfo"])
def test_reflection_describes_error_details_so_that_tools_can_print_them(reflect, symbol):
    file = first_file(reflect(file_containing_symbol=symbol))
    assert symbol in {f"{file.package}.{message.name}" for message in file.message_type}
