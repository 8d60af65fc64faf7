"""The grpcurl scripts pass on a sound server, and fail on an error or a wrong answer."""

import os
import subprocess

import certificates
import pytest
from client.proxy import Shed, proxy_to
from service.observing import server_bytes, session_count
from serving import ROOT, serve
from tenside.v1 import service_pb2, table_pb2

pytestmark = pytest.mark.ci

BRIEFLY = {"smoke.sh": [], "mixed.sh": ["--duration", "1", "--concurrency", "2", "--rows", "40"]}
both = pytest.mark.parametrize("script", BRIEFLY)


def run(script, address, *options, **variables):
    """The exit status and all that was printed."""
    command = [ROOT / "deploy/loadtest" / script, "--address", address, *BRIEFLY[script], *options]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def proxy(alone):
    with proxy_to(alone.server.address) as started:
        yield started


@both
def test_a_sound_server_passes_and_is_left_empty(alone, script):
    status, output = run(script, alone.server.address)
    assert status == 0, output
    assert (session_count(alone), server_bytes(alone)) == (0, 0)


def test_the_report_has_the_count_and_the_percentiles_of_each_call(proxy):
    seen = []
    proxy.on_request = lambda method, message: seen.append(method) or message
    _, output = run("mixed.sh", proxy.address)
    head, *rows = (line.split() for line in output.partition("\n\n")[0].splitlines())
    table = {call: [float(figure) for figure in figures] for call, *figures in rows}
    assert head[:4] == ["call", "calls", "failed", "p50"]
    assert {"CreateSession", "Upload", "MatMul", "Download", "Run"} <= set(table)
    assert {"LoadStream", "Run:model", "UpsertRows", "SearchRows", "DeleteRows"} <= set(table)
    assert table["SearchRows"][0] == seen.count("SearchRows") >= 4
    assert table["MatMul"][0] == seen.count("MatMul") >= 2
    for _, failed, p50, p90, p99, most in table.values():
        assert failed == 0 < p50 <= p90 <= p99 <= most


def wrong_value(method, message):
    if method != "Download":
        return message
    answer = service_pb2.DownloadResponse.FromString(message)
    if answer.values:
        answer.values[-1] += 1
    return answer.SerializeToString()


def wrong_byte(method, message):
    if method == "Download" and service_pb2.DownloadResponse.FromString(message).chunk:
        return message[:-1] + bytes([message[-1] ^ 1])
    return message


def wrong_output(method, message):
    if method != "Run":
        return message
    answer = service_pb2.RunResponse.FromString(message)
    answer.outputs["y"].values[0] += 1
    return answer.SerializeToString()


def wrong_output_of_the_model(method, message):
    if method == "Run" and service_pb2.RunResponse.FromString(message).outputs["y"].shape[1] == 3:
        return wrong_output(method, message)
    return message


def wrong_hit(method, message):
    if method != "SearchRows":
        return message
    answer = table_pb2.SearchRowsResponse.FromString(message)
    answer.keys.int_values.reverse()
    return answer.SerializeToString()


@pytest.mark.parametrize(
    ("script", "damage", "method"),
    [
        ("smoke.sh", wrong_value, "Download"),
        ("smoke.sh", wrong_output, "Run"),
        ("mixed.sh", wrong_value, "Download"),
        ("mixed.sh", wrong_byte, "Download"),
        ("mixed.sh", wrong_output, "Run"),
        ("smoke.sh", wrong_output_of_the_model, "Run"),
        ("mixed.sh", wrong_output_of_the_model, "Run:model"),
        ("smoke.sh", wrong_hit, "SearchRows"),
        ("mixed.sh", wrong_hit, "SearchRows"),
    ],
)
def test_a_wrong_answer_fails(alone, proxy, script, damage, method):
    proxy.on_answer = damage
    status, output = run(script, proxy.address)
    assert status == 1 and f"{method}: wrong answer" in output, output
    assert session_count(alone) == 0


def test_one_error_among_many_answers_fails(proxy):
    refusals = [Shed()]

    def shed_once(method, message):
        if method == "MatMul" and refusals:
            raise refusals.pop()
        return message

    proxy.on_request = shed_once
    status, output = run("mixed.sh", proxy.address, "--concurrency", "1")
    assert status == 1 and "1 x MatMul: ResourceExhausted OVERLOADED" in output, output


@both
def test_an_import_that_is_refused_fails_with_its_reason(alone, proxy, script):
    def shed_imports(method, message):
        if method == "LoadStream":
            raise Shed
        return message

    proxy.on_request = shed_imports
    status, output = run(script, proxy.address, "--timeout", "8")
    assert status == 1 and "LoadStream" in output and "OVERLOADED" in output, output
    assert session_count(alone) == 0


@both
def test_an_error_fails_with_its_reason(start, script):
    caller = start("--max-sessions=1")
    with caller.session():
        status, output = run(script, caller.server.address)
    assert status == 1 and "TOO_MANY_SESSIONS" in output, output


@both
def test_a_server_that_is_not_there_fails(tmp_path, script):
    status, output = run(script, f"unix://{tmp_path}/socket", "--timeout", "1")
    assert status == 1 and "FAILED" in output, output


def test_a_unix_socket_works(start, tmp_path):
    caller = start(listen=[f"unix://{tmp_path}/socket"])
    status, output = run("smoke.sh", caller.server.address)
    assert status == 0, output


@pytest.mark.parametrize("options", [["--duration", "1m"], ["--rows"], ["--speed", "1"]])
def test_a_bad_option_is_named(server, options):
    status, output = run("mixed.sh", server.address, *options)
    assert status == 2 and options[0] in output


@both
def test_a_token_and_grpcurls_own_flags_reach_a_guarded_server(tmp_path, script):
    token, authority = "the-token-of-a-reader", certificates.authority(tmp_path)
    (tmp_path / "tokens").write_text(f"reader read {token}\n")
    tls = ["--tls", "--", "-cacert", authority.cert]
    with serve(*authority.issue().server_flags(), f"--token-file={tmp_path}/tokens") as server:
        for status, output in (
            run(script, server.address, "--token", token, *tls, TENSIDE_TOKEN=""),
            run(script, server.address, *tls, TENSIDE_TOKEN=token),
        ):
            assert status == 0 and token not in output, output
        status, output = run(script, server.address, *tls, TENSIDE_TOKEN="")
    assert status == 1 and "Unauthenticated" in output, output
