"""What the soak's clients do wrong. Each counts only once it is known to have hit the server."""

import contextlib
import functools
import itertools
import threading
import time

import grpc
from client.relay import Relay
from load.tenant import CALL_SECONDS, TimedCaller, dial
from load.work import check_download, noise, upload, upload_requests
from service.observing import KIB, MIB
from tenside.v1 import service_pb2
from wire import reason_of, step

LEASE_SECONDS = 1
# How late a busy server may be in ending a session.
LAPSE_SECONDS = 3

# One matmul of 140 TFLOP in little memory, which is always stopped long before its end.
ENDLESS = [
    step("create", "one", dtype="f32", shape=[1, 1], fill=1),
    step("broadcast_to", "rows", input="one", shape=[1024, 1 << 26]),
    step("matmul", "y", a="rows", b="rows", transpose_b=True),
]
RESULT_BYTES = 4 * MIB
# The client's timer may be first, or the server's, which gives a reason.
TIMED_OUT = ("DEADLINE_EXCEEDED", "DEADLINE_PASSED")


def outcome(call):
    """The reason that a call fails with, else its code, else None. Refusals for load are raised."""
    try:
        call()
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise
        return reason_of(error) or error.code().name
    return None


def expect(call, *allowed):
    """Gives the call's `outcome`, which must be one of these."""
    found = outcome(call)
    assert found in allowed, f"{found} in place of {allowed}"
    return found


def check_unbound(tenant, caller, name):
    page = tenant.insist(caller, "List", prefix=name)
    assert name not in [handle.name for handle in page.tensors], f"a failed call bound {name}"


@contextlib.contextmanager
def endless_call(tenant, channel=None, timeout=CALL_SECONDS):
    """Gives a new session and a call's future, once it has its memory; None if time ran out."""
    session = tenant.open_session()
    request = service_pb2.RunRequest(steps=ENDLESS, keep={"y": "y"})
    caller = TimedCaller(channel or session.channel, session.session_id)
    future = caller.stub.Run.future(request, **caller.options(timeout))
    try:
        while not future.done():
            if tenant.insist(session, "GetSession").session.memory_used_bytes >= RESULT_BYTES:
                break
            time.sleep(0.01)
        else:
            expect(future.result, *TIMED_OUT)
            future = None
        yield session, future
    finally:
        if future:
            future.cancel()
        expect(lambda: tenant.insist(session, "CloseSession"), None, "SESSION_CLOSED")


def check_stopped(tenant, session):
    """The session is open still, so only the end of its call can have freed the memory."""
    deadline = time.monotonic() + CALL_SECONDS
    while tenant.insist(session, "GetSession").session.memory_used_bytes:
        assert time.monotonic() < deadline, "a stopped call holds its memory"
        time.sleep(0.02)


def cancel(tenant):
    with endless_call(tenant) as (session, future):
        time.sleep(tenant.random.uniform(0, 0.1))
        if not future.cancel():
            raise future.exception()
        check_stopped(tenant, session)
    tenant.ledger.count("cancels")


def miss_a_deadline(tenant):
    """On a busy machine a deadline can pass before the call is seen to start, so they grow."""
    for seconds in (tenant.random.uniform(0.1, 0.5), 2, 8):
        with endless_call(tenant, timeout=seconds) as (session, future):
            if future:
                expect(future.result, *TIMED_OUT)
                check_stopped(tenant, session)
                tenant.ledger.count("missed deadlines")
                return


def close_during_a_call(tenant):
    with endless_call(tenant) as (session, future):
        tenant.insist(session, "CloseSession")
        expect(future.result, "SESSION_CLOSED")
    tenant.ledger.count("sessions closed during a call")


@contextlib.contextmanager
def fragile_connection(tenant):
    """A relay that breaks on request, with no farewell, and a caller through it."""
    with contextlib.closing(Relay(tenant.address)) as relay, dial(relay.address) as channel:
        yield relay, TimedCaller(channel, tenant.session.session_id)


def disconnect_during_a_call(tenant):
    with (
        fragile_connection(tenant) as (relay, caller),
        endless_call(tenant, caller.channel) as (session, future),
    ):
        relay.cuts["up"].append(0)
        outcome(lambda: caller.call("GetSession"))
        expect(future.result, "UNAVAILABLE")
        check_stopped(tenant, session)
    tenant.ledger.count("disconnects during a call")


def upload_offset(tenant, caller, upload_id):
    """0 if the server has no such upload: it never began, or has expired."""
    try:
        return tenant.insist(caller, "GetUpload", upload_id=upload_id).offset
    except grpc.RpcError as error:
        if reason_of(error) != "UPLOAD_NOT_FOUND":
            raise
        return 0


def disconnect_during_an_upload(tenant):
    name, data, session = tenant.fresh_name(), noise(tenant, MIB, 16 * MIB), tenant.session
    with fragile_connection(tenant) as (relay, caller):
        relay.cuts["up"].append(len(data) * 3 // 4)
        expect(lambda: upload(caller, name, data, 64 * KIB, upload_id=name), "UNAVAILABLE")
    check_unbound(tenant, session, name)
    while offset := upload_offset(tenant, session, name):
        resume = functools.partial(upload, session, name, data, MIB, upload_id=name, offset=offset)
        # The broken stream's last chunks can arrive after the offset was given.
        if expect(resume, None, "OFFSET_MISMATCH", "UPLOAD_NOT_FOUND") is None:
            check_download(session, name, data)
            tenant.ledger.count("disconnects during an upload")
            return


def disconnect_during_a_download(tenant):
    name, data = tenant.fresh_name(), noise(tenant, MIB, 16 * MIB)
    upload(tenant.session, name, data, MIB)
    with fragile_connection(tenant) as (relay, caller):
        relay.cuts["down"].append(len(data) // 2)
        expect(lambda: check_download(caller, name, data), "UNAVAILABLE")
    check_download(tenant.session, name, data, offset=len(data) // 3)
    tenant.ledger.count("disconnects during a download")


def abandon_an_upload(tenant):
    """Half is sent. The stream is then cancelled or left open, with a session or without one."""
    name, data = tenant.fresh_name(), noise(tenant, 64 * KIB, 8 * MIB)
    caller, prefix = tenant.random.choice([(tenant.session, ""), (tenant.outside, "shared/")])
    half, given_up = len(data) // 2, threading.Event()
    requests = upload_requests(prefix + name, data, 256 * KIB, stop=half, upload_id=name)
    future = caller.stub.Upload.future(
        itertools.chain(requests, iter(given_up.wait, True)), **caller.options()
    )
    tenant.leftovers.callback(given_up.set)
    tenant.leftovers.callback(future.cancel)
    while upload_offset(tenant, caller, name) < half:
        if future.done():
            expect(future.result, "UPLOAD_NOT_FOUND", "STALLED")
            return
        time.sleep(0.02)
    if tenant.random.random() < 0.5:
        future.cancel()
    check_unbound(tenant, caller, prefix + name)
    tenant.ledger.count("abandoned uploads")


def abandon_a_download(tenant):
    """Its first chunk is read, and the stream stays open until the session has ended."""
    name, value = tenant.fresh_name(), tenant.random.randrange(256)
    size = tenant.size_between(8 * MIB, 32 * MIB)
    tenant.session.call("Create", name=name, dtype="DTYPE_U8", shape=[size], int_fill=value)
    stream = tenant.session.call("Download", name=name)
    tenant.leftovers.callback(stream.cancel)
    assert next(stream).header.length == size
    assert set(next(stream).chunk[::997]) == {value}, "wrong answer: a download's first chunk"
    tenant.ledger.count("abandoned downloads")


def let_a_lease_expire(tenant):
    session = tenant.open_session(ttl={"seconds": LEASE_SECONDS})
    data = noise(tenant, 64 * KIB, 8 * MIB)
    # Under load the lease can run out before the upload is through.
    if expect(lambda: upload(session, "x", data, MIB), None, "SESSION_EXPIRED") is None:
        tenant.lapsing.append((session, time.monotonic() + LEASE_SECONDS + LAPSE_SECONDS))


def check_leases(tenant):
    while tenant.lapsing and tenant.lapsing[0][1] < time.monotonic():
        session, _ = tenant.lapsing.pop(0)
        expect(functools.partial(tenant.insist, session, "GetTensor", name="x"), "SESSION_EXPIRED")
        tenant.ledger.count("expired leases")
