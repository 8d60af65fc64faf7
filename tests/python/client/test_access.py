"""Tokens and TLS, as the client sends them."""

import logging
import traceback

import certificates
import grpc
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, eventually, normal, refused
from pages import blocks
from serving import serve

WRITER, READER = "the-token-of-a-writer", "the-token-of-a-reader"


@pytest.fixture(autouse=True)
def no_token_from_outside(monkeypatch):
    monkeypatch.delenv("TENSIDE_TOKEN", raising=False)


@pytest.fixture(scope="module")
def token_flag(tmp_path_factory):
    path = tmp_path_factory.mktemp("secrets") / "tokens"
    path.write_text(f"writer write {WRITER}\nreader read {READER}\n")
    return f"--token-file={path}"


@pytest.fixture(scope="module")
def address(token_flag):
    with serve(token_flag) as server:
        yield server.address


def test_the_token_goes_with_unary_calls_streams_and_background_work(address):
    with ts.connect(address, token=WRITER) as client, client.session() as s:
        array = normal(1 << 19)
        assert_same(s.upload(array) + 1, array + 1)
        eventually(lambda: client.info().memory_used_bytes < 1 << 20)


@pytest.mark.parametrize("token", [None, "", "not-a-token-of-this-server"])
def test_a_missing_or_unknown_token_fails_to_connect(address, token):
    with refused(ts.Unauthenticated, "BAD_TOKEN"):
        ts.connect(address, token=token)


def test_the_variable_is_the_default_token(address, monkeypatch):
    monkeypatch.setenv("TENSIDE_TOKEN", f"{WRITER}\n")
    ts.connect(address).close()
    for given in ("", "not-a-token-of-this-server"):
        with refused(ts.Unauthenticated, "BAD_TOKEN"):
            ts.connect(address, token=given)


def test_a_missing_role_is_permission_denied(address):
    with ts.connect(address, token=READER) as client, client.session() as s:
        x = s.upload(normal(2))
        with refused(ts.PermissionDenied, "ROLE_MISSING"):
            s["shared/x"] = x


@pytest.mark.parametrize("token", ["unknown-{}", "two\nlines-{}", "é-{}", "nul\0{}"])
def test_no_error_or_log_shows_a_token(address, token, caplog, capfd):
    secret = "the-very-secret-part"
    with caplog.at_level(logging.DEBUG), pytest.raises(ts.Error) as caught:
        ts.connect(address, token=token.format(secret))
    told = [*traceback.format_exception(caught.value), repr(vars(caught.value)), caplog.text]
    assert secret not in "".join([*told, *capfd.readouterr()])


def test_no_repr_shows_a_token(address):
    with ts.connect(address, token=WRITER) as client, client.session() as s:
        things = [client, s, s.upload([1]), s.program(lambda x: x + 1)]
        assert WRITER not in repr([things, vars(client), vars(s)])


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return certificates.authority(tmp_path_factory.mktemp("certificates"))


def trusting(authority):
    return grpc.ssl_channel_credentials(authority.cert.read_bytes())


def test_tls_needs_credentials_that_trust_the_server(authority, tmp_path):
    with serve(*authority.issue().server_flags()) as server:
        with (
            ts.connect(server.address, credentials=trusting(authority)) as client,
            client.session() as s,
        ):
            array = normal(1 << 19)
            assert np.array_equal(s.upload(array).numpy(), array)
        for credentials in (None, trusting(certificates.authority(tmp_path))):
            with refused(ts.Unavailable, ""):
                ts.connect(server.address, credentials=credentials)


def test_https_never_falls_back_to_plain_text(authority, server):
    ts.connect(f"http://{server.address}").close()
    with refused(ts.Unavailable, ""):
        ts.connect(f"https://{server.address}")
    with serve(*authority.issue().server_flags()) as secure:
        ts.connect(f"https://{secure.address}", credentials=trusting(authority)).close()
        with refused(ts.Unavailable, "", "(?i)handshake"):
            ts.connect(f"https://{secure.address}")


def test_the_command_lines_variables_turn_tls_on(authority, server, monkeypatch):
    own = authority.issue("/CN=writer", names="")
    monkeypatch.setenv("TENSIDE_CA_CERT", str(authority.cert))
    with refused(ts.Unavailable, ""):
        ts.connect(server.address)
    with serve(*authority.issue().server_flags(), f"--tls-client-ca={authority.cert}") as secure:
        monkeypatch.setenv("TENSIDE_CLIENT_CERT", str(own.cert))
        with refused(ts.InvalidArgument, "INVALID_REQUEST", "must be set together"):
            ts.connect(secure.address)
        monkeypatch.setenv("TENSIDE_CLIENT_KEY", str(own.key))
        with ts.connect(secure.address) as client:
            assert client.info().session_count == 0


def test_the_manuals_function_connects_with_mutual_tls_and_a_token(authority, token_flag, tmp_path):
    snippets = [text for _, text in blocks("docs/python.md", "python")]
    [snippet], names = [text for text in snippets if "def connect_securely" in text], {"ts": ts}
    exec(snippet, names)
    own = authority.issue("/CN=writer", names="")
    for name, path in {"ca.crt": authority.cert, "tls.crt": own.cert, "tls.key": own.key}.items():
        (tmp_path / name).symlink_to(path)
    (tmp_path / "token").write_text(f"{WRITER}\n")

    flags = [*authority.issue().server_flags(), f"--tls-client-ca={authority.cert}", token_flag]
    with serve(*flags) as server:
        with names["connect_securely"](server.address, tmp_path) as client, client.session() as s:
            assert s.upload([7], "shared/x").item() == 7
        with refused(ts.Unavailable, ""):
            ts.connect(server.address, token=WRITER, credentials=trusting(authority))
