"""With a token file, every call needs a token, whose role and identity decide what it may do."""

import subprocess

import grpc
import numpy as np
import pytest
from commands import Commands
from grpc_health.v1 import health_pb2, health_pb2_grpc
from operating.conftest import TOKENS
from service.in_flight import OpenRunStream, OpenUpload
from service.observing import PATIENCE, eventually, names
from serving import BINARY
from tenside.v1 import service_pb2
from wire import Caller, refused, step

METHODS = service_pb2.DESCRIPTOR.services_by_name["TensorService"].methods


def holding(caller, token, session_id=None):
    other = Caller(caller.channel, session_id)
    other.metadata.append(("authorization", f"Bearer {TOKENS.get(token, token)}"))
    return other


def is_known(caller, token):
    try:
        return bool(holding(caller, token).call("GetServerInfo"))
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAUTHENTICATED
        return False


def failure_to_start(*flags):
    command = [BINARY, "serve", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


@pytest.fixture
def guarded(start, token_file, tmp_path):
    return start(f"--token-file={token_file}", f"--volume=v={tmp_path},rw")


def test_every_call_needs_a_known_token_and_health_needs_none(guarded):
    for header in [None, "Bearer " + "x" * 16, "Basic " + TOKENS["writer"], TOKENS["writer"]]:
        metadata = [("authorization", header)] if header else []
        for method in METHODS:
            call = guarded.channel.stream_stream(f"/tenside.v1.TensorService/{method.name}")
            with refused("BAD_TOKEN", "UNAUTHENTICATED"):
                list(call(iter([b""]), metadata=metadata))
    assert not is_known(guarded, TOKENS["writer"][:-1]) and is_known(guarded, "writer")
    health_pb2_grpc.HealthStub(guarded.channel).Check(health_pb2.HealthCheckRequest())


def test_a_service_that_the_server_lacks_needs_a_token_too(guarded):
    call = guarded.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    with refused("BAD_TOKEN", "UNAUTHENTICATED"):
        call(b"")
    with refused(None, "UNIMPLEMENTED"):
        call(b"", metadata=holding(guarded, "reader").metadata)


def test_a_reader_computes_in_its_session_and_changes_nothing_shared(guarded):
    writer, reader = holding(guarded, "writer"), holding(guarded, "reader")
    writer.upload("shared/w", np.ones(3))
    writer.call("Save", volume="v", path="w.npy", prefix="shared/")
    before = names(writer)
    session = holding(guarded, "reader", reader.call("CreateSession").session.id)
    session.call("Load", volume="v", path="w.npy")
    assert session.fetch([step("add", "y", a="w", b="shared/w")])[0].tolist() == [2, 2, 2]
    for caller in (reader, session):
        for change in [
            lambda c: c.upload("shared/w", np.zeros(3)),
            lambda c: c.call("Transpose", name="shared/t", input="shared/w", axes=[0]),
            lambda c: c.run(keep={"shared/w": "shared/renamed"}),
            lambda c: c.run(release=["shared/w"]),
            lambda c: c.run(discard=["shared/w"]),
            lambda c: c.call("Release", names=["shared/w"]),
            lambda c: c.call("Release", prefix="shared/"),
            lambda c: c.call("RegisterProgram", name="shared/p", results=["shared/w"]),
            lambda c: c.call("Load", volume="v", path="w.npy", prefix="shared/"),
            lambda c: c.call("Save", volume="v", path="w.npy", prefix="shared/"),
        ]:
            with refused("ROLE_MISSING", "PERMISSION_DENIED"):
                change(caller)
    for prefix in ("s", ""):
        session.call("Release", prefix=prefix)
    assert names(writer) == before


def test_a_session_belongs_to_its_identity_under_any_of_its_tokens(guarded):
    id = holding(guarded, "writer").call("CreateSession").session.id
    holding(guarded, "writer", id).upload("x", np.ones(1))
    for method, fields in [("GetTensor", {"name": "x"}), ("List", {}), ("CloseSession", {})]:
        with refused("SESSION_NOT_YOURS", "PERMISSION_DENIED"):
            holding(guarded, "reader", id).call(method, **fields)
    assert holding(guarded, "writer, renewed", id).download("x") == [1]


def test_an_upload_without_a_session_belongs_to_its_identity(guarded):
    writer = holding(guarded, "writer")
    OpenUpload(writer, "shared/x", 1, upload_id="u").send(chunk=b"1").finish()
    assert writer.call("GetUpload", upload_id="u").offset == 1
    with refused("UPLOAD_NOT_FOUND", "NOT_FOUND"):
        holding(guarded, "reader").call("GetUpload", upload_id="u")


def test_tokens_change_without_a_restart_even_for_an_open_stream(guarded, token_file):
    stream = OpenRunStream(holding(guarded, "writer"))
    stream.send().receive()
    token_file.write_text(f"newcomer read {'n' * 16}")
    eventually(lambda: is_known(guarded, "n" * 16))
    assert not is_known(guarded, "writer")
    with refused("BAD_TOKEN", "UNAUTHENTICATED"):
        stream.send().receive()


def test_a_bad_new_file_keeps_the_old_tokens(start, token_file, tmp_path):
    with open(tmp_path / "log", "w") as log:
        caller = start(f"--token-file={token_file}", stderr=log)
    token_file.write_text("half-written-secret")
    eventually(lambda: is_known(caller, "writer") and "line 1" in (tmp_path / "log").read_text())
    assert is_known(caller, "writer") and "secret" not in (tmp_path / "log").read_text()


def test_a_file_as_people_type_it_works(start, token_file):
    text = f"# Who may call\r\n\r\n  équipe\tWrite   {'a' * 16}  # since May\r\nb read {'b' * 16}"
    token_file.write_bytes(text.encode("utf-8-sig"))
    caller = start(f"--token-file={token_file}")
    holding(caller, "a" * 16).upload("shared/x", np.ones(1))
    assert is_known(caller, "b" * 16)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"secretsecretsecret", "line 1: it must have three words"),
        (b"\nsecretsecretsecret me read", "line 2: its second word"),
        (b"me read secret", "16 or more"),
        (b'me read "secretsecretsecret"', "without quotes"),
        (b"a read secretsecretsecret\nb write secretsecretsecret", "line 2: an earlier line"),
        (b"a read secretsecretsecret1\rb write secretsecretsecret2\r", "line 1: it has CR-only"),
        (b"# Who may call\rme read secretsecretsecret\r", "line 1: it has CR-only"),
        (
            b"\na read secretsecretsecret1 # why\rb read secretsecretsecret2",
            "line 2: it has CR-only",
        ),
        ("me read secretsecretsecret".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(token_file, content, cause):
    token_file.write_bytes(content)
    message = failure_to_start("--listen=127.0.0.1:0", f"--token-file={token_file}")
    assert cause in message and "secret" not in message.replace(str(token_file), "")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"])
def test_listening_beyond_loopback_needs_authentication_or_a_flag(address, ca, token_file):
    for flags in ([], ca.issue().server_flags()):
        assert "--allow-unauthenticated" in failure_to_start(f"--listen={address}", *flags)
    # The missing file stops the start after that check, and before anything is bound.
    for flags in (
        ["--allow-unauthenticated"],
        [f"--token-file={token_file}"],
        [*ca.issue().server_flags(), f"--tls-client-ca={ca.cert}"],
    ):
        assert "--preload" in failure_to_start(f"--listen={address}", *flags, "--preload=/missing")


def test_the_command_line_sends_its_token(guarded):
    tenside = Commands(guarded, guarded.server.address)
    assert "BAD_TOKEN" in tenside.error("info")
    variables = {"TENSIDE_TOKEN": TOKENS["reader"] + "\n"}
    assert "version" in tenside.text("info", env=variables)
    assert "call" in tenside.text("bench", "--duration=1ms", "--size=4", env=variables)
    assert tenside.text("health") == "serving\n"
