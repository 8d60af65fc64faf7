"""With tokens, each identity may take only its share of the server's limits."""

import grpc
import pytest
from operating.conftest import TOKENS
from operating.monitoring import MONITOR, Monitor
from operating.tenants import calling, matmul, start_run
from service.in_flight import OpenRunStream, start_long_matmul
from service.observing import MIB, PATIENCE, eventually
from wire import reason_of, refused


@pytest.fixture
def serve(start, token_file):
    return lambda *flags: start(f"--token-file={token_file}", *flags).server


def create(caller, name, mebibytes):
    caller.call("Create", name=name, dtype="DTYPE_U8", shape=[mebibytes * MIB], fill=1)


def can_create(caller, name, mebibytes):
    try:
        create(caller, name, mebibytes)
    except grpc.RpcError as error:
        assert reason_of(error) == "MEMORY_LIMIT"
        return False
    return True


def test_an_identity_leaves_sessions_for_others_and_gets_back_those_that_end(serve, stack):
    server = serve("--max-sessions=4")
    greedy = [calling(stack, server, token) for token in ("writer", "writer, renewed", "writer")]
    with refused("TOO_MANY_SESSIONS", "RESOURCE_EXHAUSTED", "its share of 3 sessions"):
        calling(stack, server, "writer")
    calling(stack, server, "reader")
    greedy[0].call("CloseSession")
    calling(stack, server, "writer")


def test_an_identitys_sessions_together_leave_memory_for_others(serve, stack):
    server = serve("--memory-limit=128MiB")
    first, second = (calling(stack, server, "reader") for _ in range(2))
    create(first, "x", 60)
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", "the identity uses"):
        create(second, "x", 40)
    create(calling(stack, server, "writer"), "x", 40)


def test_what_is_shared_counts_against_no_identity(serve, stack):
    writer = calling(stack, serve("--memory-limit=128MiB"), "writer")
    create(writer, "x", 60)
    writer.run(keep={"x": "shared/x"}, release=["x"])
    create(writer, "x", 40)


def test_a_connection_past_an_identitys_share_is_refused_and_closed(serve, stack):
    server = serve("--max-connections=4", MONITOR)
    monitor = Monitor(server)
    greedy = [calling(stack, server, "reader") for _ in range(3)]
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", "its share of 3 connections"):
        calling(stack, server, "reader")
    eventually(lambda: monitor.metrics()["connections"] == 3)
    other = calling(stack, server, "writer")
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", "its share of 3 connections"):
        calling(stack, server, "reader", channel=other.channel)
    greedy[0].channel.close()
    eventually(lambda: monitor.metrics()["connections"] == 3)
    calling(stack, server, "reader", channel=other.channel)


def test_an_identitys_streams_leave_calls_for_others(serve, stack):
    server = serve("--max-calls=4")
    greedy = calling(stack, server, "reader")
    streams = [OpenRunStream(greedy).send() for _ in range(3)]
    assert all(stream.receive() for stream in streams)
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", "its share of 3 calls"):
        greedy.call("List")
    calling(stack, server, "writer", has_session=False).call("List")


def test_an_identity_leaves_places_in_the_queue(serve, stack):
    greedy = calling(stack, serve("--max-queue=4", "--threads=1"), "reader")
    running = start_long_matmul(greedy)
    queued = [start_run(greedy, matmul(4096)) for _ in range(3)]
    eventually(lambda: any(call.done() for call in queued))
    [shed] = [call for call in queued if call.done()]
    with refused("OVERLOADED", "RESOURCE_EXHAUSTED", "its share of 3 long programs"):
        shed.result(PATIENCE)
    assert not running.done()


def test_an_identity_that_is_alone_may_take_everything(serve, stack, token_file):
    token_file.write_text(f"me write {TOKENS['writer']}\nme read {TOKENS['reader']}")
    server = serve("--max-sessions=4", "--max-connections=4", "--memory-limit=128MiB")
    callers = [calling(stack, server, "reader") for _ in range(4)]
    create(callers[0], "x", 110)


def test_the_operator_sets_shares_and_changes_them_without_a_restart(serve, stack, token_file):
    lines = f"a read {TOKENS['reader']} {{}}\nb write {TOKENS['writer']}"
    token_file.write_text(lines.format("share=10% sessions=50% weight=2"))
    server = serve("--max-sessions=4", "--memory-limit=128MiB")
    caller, _ = (calling(stack, server, "reader") for _ in range(2))
    with refused("TOO_MANY_SESSIONS", "RESOURCE_EXHAUSTED", "its share of 2 sessions"):
        calling(stack, server, "reader")
    assert can_create(caller, "x", 12) and not can_create(caller, "y", 1)
    token_file.write_text(lines.format("share=100%"))
    eventually(lambda: can_create(caller, "y", 100))
    calling(stack, server, "reader")
