"""Each server flag is also a variable, and a bad value stops the start with a message."""

import os
import re
import socket
import subprocess

import pytest
from service.observing import GIB, KIB, MIB, PATIENCE
from serving import BINARY, ROOT
from wire import connect

# A value for each flag, where GetServerInfo reports it, and what it reports.
SETTINGS = {
    "memory-limit": ("2GB", "limits.memory_limit_bytes", 2 * 10**9),
    "session-memory-limit": ("512MiB", "limits.session_memory_limit_bytes", 512 * MIB),
    "threads": ("3", "threads", 3),
    "device": ("cpu", "default_device", "cpu"),
    "replica": ("east-1", "replica", "east-1"),
    "max-instruction-set": ("portable", "instruction_set", "portable"),
    "max-message-size": ("16MiB", "limits.max_message_bytes", 16 * MIB),
    "chunk-size": ("64KiB", "limits.chunk_bytes", 64 * KIB),
    "default-fetch-size": ("1000000", "limits.default_fetch_bytes", 10**6),
    "max-steps": ("11", "limits.max_steps", 11),
    "max-name-size": ("64", "limits.max_name_bytes", 64),
    "max-names": ("12", "limits.max_names", 12),
    "max-sessions": ("13", "limits.max_sessions", 13),
    "default-ttl": ("30s", "limits.default_ttl.seconds", 30),
    "max-ttl": ("2h", "limits.max_ttl.seconds", 7200),
    "max-run-time": ("1m", "limits.max_run_time.seconds", 60),
    "upload-ttl": ("45s", "limits.upload_ttl.seconds", 45),
    "max-connections": ("14", "limits.max_connections", 14),
    "max-streams": ("15", "limits.max_streams", 15),
    "max-calls": ("16", "limits.max_calls", 16),
    "max-queue": ("17", "limits.max_queue", 17),
    "max-transit-size": ("40MiB", "limits.max_transit_bytes", 40 * MIB),
    "stall-timeout": ("20s", "limits.stall_timeout.seconds", 20),
}


def variable(flag):
    return "TENSIDE_" + flag.upper().replace("-", "_")


def assert_has_the_settings(caller):
    info = caller.call("GetServerInfo")
    for _, path, expected in SETTINGS.values():
        found = info
        for field in path.split("."):
            found = getattr(found, field)
        assert found == expected, path


def test_flags_set_what_the_server_reports(start):
    assert_has_the_settings(start(*(f"--{flag}={row[0]}" for flag, row in SETTINGS.items())))


def test_variables_set_what_the_server_reports(start):
    variables = {variable(flag): row[0] for flag, row in SETTINGS.items()}
    assert_has_the_settings(start(env=os.environ | variables))


def test_a_flag_beats_its_variable(start):
    caller = start("--memory-limit=1GiB", env=os.environ | {"TENSIDE_MEMORY_LIMIT": "2GiB"})
    limits = caller.call("GetServerInfo").limits
    assert limits.memory_limit_bytes == limits.session_memory_limit_bytes == GIB


def test_the_help_gives_a_variable_for_every_flag_and_the_default_address():
    text = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    flags = set(re.findall(r"^ +--([a-z-]+) <", text, re.MULTILINE))
    assert flags > set(SETTINGS)
    assert [flag for flag in flags if variable(flag) not in text] == []
    assert "127.0.0.1:50051" in text


def test_standard_output_has_a_line_for_each_listener_and_no_logs(start, tmp_path):
    path = f"unix://{tmp_path}/s"
    listen = ["127.0.0.1:0", path]
    server = start("--log-level=debug", listen=listen, stderr=subprocess.PIPE).server
    assert re.fullmatch(r"127\.0\.0\.1:[1-9]\d*", server.addresses[0])
    assert server.addresses[1] == path
    for address in server.addresses:
        with connect(address) as caller:
            assert caller.call("GetServerInfo").version
    server.process.terminate()
    output, logs = server.process.communicate(timeout=PATIENCE)
    assert (output, bool(logs)) == ("", True)


def failed_start(*flags, **variables):
    """What a server that must not start says."""
    environment = os.environ | {"TENSIDE_LISTEN": "127.0.0.1:0"} | variables
    result = subprocess.run(
        [BINARY, "serve", *flags], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode > 0
    assert result.stdout == ""
    assert "panicked" not in result.stderr
    return result.stderr


BAD_VALUES = [
    ("listen", "127.0.0.1:99999"),
    ("memory-limit", "lots"),
    ("memory-limit", "-1GiB"),
    ("memory-limit", "0"),
    ("session-memory-limit", "1 parsec"),
    ("threads", "0"),
    ("threads", "two"),
    ("device", "abacus"),
    ("replica", "has.dot"),
    ("replica", "größe"),
    ("log-level", "chatty"),
    ("max-instruction-set", "mmx"),
    ("max-message-size", "0"),
    ("chunk-size", "0"),
    ("max-steps", "1.5"),
    ("default-ttl", "soon"),
    ("default-ttl", "0s"),
    ("default-ttl", "25h"),
    ("shutdown-grace", "-1s"),
    ("volume", "no-path"),
]


@pytest.mark.parametrize(("flag", "value"), BAD_VALUES)
def test_a_bad_value_stops_the_start_with_a_message(flag, value):
    for message in (failed_start(f"--{flag}={value}"), failed_start(**{variable(flag): value})):
        assert flag in message or value in message


def test_an_unknown_flag_stops_the_start():
    assert "--memory-limits" in failed_start("--memory-limits=1GiB")


def test_an_address_in_use_stops_the_start_before_any_listener_is_announced():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert address in failed_start("--listen=127.0.0.1:0", f"--listen={address}")


def test_a_live_unix_socket_is_not_taken_over(start, tmp_path):
    address = f"unix://{tmp_path}/s"
    first = start("--replica=first", listen=[address])
    assert str(tmp_path) in failed_start(f"--listen={address}")
    assert first.call("GetServerInfo").replica == "first"


def test_a_file_is_not_replaced_by_a_unix_socket(tmp_path):
    path = tmp_path / "notes"
    path.write_text("precious")
    assert str(path) in failed_start(f"--listen=unix://{path}")
    assert path.read_text() == "precious"


def test_a_dead_servers_unix_socket_is_taken_over(start, tmp_path):
    address = f"unix://{tmp_path}/s"
    crashed = start(listen=[address]).server.process
    crashed.kill()
    crashed.wait()
    assert start("--replica=second", listen=[address]).call("GetServerInfo").replica == "second"


def test_the_manual_has_every_flag():
    text = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    manual = (ROOT / "docs/configuration.md").read_text()
    flags = re.findall(r"^ +(--[a-z-]+)", text, re.MULTILINE)
    assert len(flags) > len(SETTINGS) and [f for f in flags if f"`{f}`" not in manual] == []
