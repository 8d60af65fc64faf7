"""Reads a server's state from outside."""

import os
import pathlib
import time

from google.rpc import error_details_pb2, status_pb2

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# How far resident memory may pass the memory limit.
MARGIN = 64 * MIB

# How long a test waits for what should happen at once. Only a failing test waits it out.
PATIENCE = 10


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still false after {PATIENCE} s"
        time.sleep(0.02)


def names(caller, prefix=""):
    """The version of every visible name."""
    page = caller.call("List", prefix=prefix)
    assert not page.next_page_token
    return {handle.name: handle.version for handle in [*page.tensors, *page.programs]}


def session_bytes(session):
    return session.call("GetSession").session.memory_used_bytes


def server_bytes(caller):
    return caller.call("GetServerInfo").memory_used_bytes


def session_count(caller):
    return caller.call("GetServerInfo").session_count


def cpu_seconds(server):
    fields = pathlib.Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def is_idle(server):
    before = cpu_seconds(server)
    time.sleep(0.5)
    return cpu_seconds(server) - before < 0.015


def detail(error, kind=error_details_pb2.ErrorInfo):
    """The one status detail of this kind."""
    status = status_pb2.Status.FromString(
        dict(error.trailing_metadata())["grpc-status-details-bin"]
    )
    [packed] = [packed for packed in status.details if packed.Is(kind.DESCRIPTOR)]
    return kind.FromString(packed.value)
