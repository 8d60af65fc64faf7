"""TLS and mutual TLS, whose files may change while the server runs."""

import contextlib
import shutil

import grpc
import numpy as np
import pytest
from certificates import authority
from commands import Commands
from operating.test_tokens import failure_to_start, holding
from service.observing import eventually
from wire import Caller, connect, refused


@contextlib.contextmanager
def secured(address, ca, client=None):
    own = [path.read_bytes() for path in (client.key, client.cert)] if client else []
    credentials = grpc.ssl_channel_credentials(ca.cert.read_bytes(), *own)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(address, credentials, options) as channel:
        yield Caller(channel)


def gets_in(connecting):
    with connecting as caller:
        try:
            return bool(caller.call("GetServerInfo"))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False


def test_tcp_takes_only_tls_and_a_unix_socket_stays_plain(start, ca, tmp_path):
    listen = ["127.0.0.1:0", f"unix://{tmp_path}/s"]
    tcp, unix = start(*ca.issue().server_flags(), listen=listen).server.addresses
    assert not gets_in(connect(tcp)) and gets_in(connect(unix))
    x = np.random.default_rng(0).random(1 << 20)
    with secured(tcp, ca) as caller, caller.session() as session:
        session.upload("x", x)
        np.testing.assert_array_equal(session.download("x"), x)


def test_mutual_tls_needs_a_certificate_from_the_authority(start, ca, tmp_path):
    address = start(*ca.issue().server_flags(), f"--tls-client-ca={ca.cert}").server.address
    assert gets_in(secured(address, ca, ca.issue()))
    assert not gets_in(secured(address, ca))
    assert not gets_in(secured(address, ca, authority(tmp_path).issue()))


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (("/CN=a", None), ("/CN=b", None)),
        (("/", "URI:spiffe://cluster/a"), ("/", "URI:spiffe://cluster/b")),
        (("/O=team", "DNS:a"), ("/O=team", "DNS:b")),
    ],
)
def test_a_session_outlives_its_certificates_renewal_and_is_no_one_elses(start, ca, own, other):
    address = start(*ca.issue().server_flags(), f"--tls-client-ca={ca.cert}").server.address
    with secured(address, ca, ca.issue(*own)) as caller:
        id = caller.call("CreateSession").session.id
    with secured(address, ca, ca.issue(*own)) as renewed:
        Caller(renewed.channel, id).call("GetSession")
    with (
        secured(address, ca, ca.issue(*other)) as stranger,
        refused("SESSION_NOT_YOURS", "PERMISSION_DENIED"),
    ):
        Caller(stranger.channel, id).call("GetSession")


def test_with_tokens_too_a_call_needs_both(start, ca, token_file):
    flags = [*ca.issue().server_flags(), f"--tls-client-ca={ca.cert}", f"--token-file={token_file}"]
    with secured(start(*flags).server.address, ca, ca.issue()) as caller:
        holding(caller, "reader").call("List")
        with refused("BAD_TOKEN", "UNAUTHENTICATED"):
            caller.call("List")


def test_certificates_change_without_a_restart_or_a_broken_connection(start, ca, tmp_path):
    served, trusted, new_ca = ca.issue(), tmp_path / "clients.pem", authority(tmp_path)
    shutil.copy(ca.cert, trusted)
    with open(tmp_path / "log", "w") as log:
        flags = [*served.server_flags(), f"--tls-client-ca={trusted}"]
        address = start(*flags, stderr=log).server.address
    old_client, new_client, renewed = ca.issue(), new_ca.issue(), new_ca.issue()
    with secured(address, ca, old_client) as caller, caller.session() as session:
        # Halfway through the change, the key does not fit and the old pair still serves.
        shutil.copy(renewed.cert, served.cert)
        eventually(
            lambda: (
                gets_in(secured(address, ca, old_client))
                and "cannot reload" in (tmp_path / "log").read_text()
            )
        )
        shutil.copy(new_ca.cert, trusted)
        shutil.copy(renewed.key, served.key)
        eventually(lambda: gets_in(secured(address, new_ca, new_client)))
        assert not gets_in(secured(address, new_ca, old_client))
        session.call("GetSession")


def test_pem_files_saved_on_windows_work(start, ca):
    served = ca.issue()
    for path in (served.cert, served.key):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert gets_in(secured(start(*served.server_flags()).server.address, ca))


def test_bad_files_stop_the_start_and_name_the_cause(ca):
    good = ca.issue()
    for cert, key, cause in [
        (good.key, good.key, "--tls-cert has no PEM certificate"),
        (good.cert, good.cert, "--tls-key has no PEM private key"),
        (good.cert, ca.key, "--tls-key cannot be used with --tls-cert"),
        (good.cert, "/missing", '"/missing"'),
    ]:
        flags = ["--listen=127.0.0.1:0", f"--tls-cert={cert}", f"--tls-key={key}"]
        assert cause in failure_to_start(*flags)


def test_the_command_line_checks_the_server_and_shows_its_own(start, ca, tmp_path):
    caller = start(*ca.issue().server_flags(), f"--tls-client-ca={ca.cert}")
    tenside, client = Commands(caller, caller.server.address), ca.issue()
    own = [f"--client-cert={client.cert}", f"--client-key={client.key}"]
    assert "version" in tenside.text("info", f"--ca-cert={ca.cert}", *own)
    assert "certificate" in tenside.error("info", f"--ca-cert={authority(tmp_path).cert}", *own)
    tenside.error("info", f"--ca-cert={ca.cert}")
