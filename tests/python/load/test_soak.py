"""Among misbehaving clients, every answer is right, and memory stays bounded and comes back."""

import contextlib
import dataclasses
import os
import pathlib
import statistics
import time

import pytest
from client.proxy import proxy_to
from load import work
from load.crowd import CLIENTS, EVENTS, MIX, REQUIRED, crowd
from load.ledger import Ledger
from load.tenant import Tenant, dial
from service.observing import MARGIN, MIB
from tenside.v1 import service_pb2

UPLOAD_TTL_SECONDS = 20


@dataclasses.dataclass
class Sample:
    demand: int
    accounted: int
    resident: int
    sockets: int


def socket_count(server):
    count = 0
    for descriptor in pathlib.Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(descriptor).startswith("socket:")
    return count


def apply_load(watcher, server, ledger, seconds):
    """Gives samples. A short run goes on until every event has happened, or a minute has passed."""
    samples = []
    with crowd(server.address, ledger, watcher.limit) as failed:
        began = time.monotonic()
        while not failed.wait(0.1):
            accounted = server_info(watcher).memory_used_bytes
            samples.append(
                Sample(ledger.demand(), accounted, server.memory("VmRSS"), socket_count(server))
            )
            is_complete = all(ledger.counts()[event] for event in REQUIRED)
            if time.monotonic() - began > (seconds if is_complete else max(seconds, 60)):
                break
    return samples


def server_info(watcher):
    return watcher.insist(watcher.outside, "GetServerInfo", skip_devices=True)


def left_behind(watcher):
    """Sessions and bytes, once the last leases and abandoned uploads have had time to expire."""
    watcher.insist(watcher.outside, "Release", prefix="shared/")
    deadline = time.monotonic() + UPLOAD_TTL_SECONDS + 10
    while True:
        info = server_info(watcher)
        left = (info.session_count, info.memory_used_bytes)
        if left == (0, 0) or time.monotonic() > deadline:
            return left
        time.sleep(0.1)


def soak(start, seconds, limit):
    caller = start(f"--memory-limit={limit}", f"--upload-ttl={UPLOAD_TTL_SECONDS}s")
    server, ledger = caller.server, Ledger(EVENTS)
    watcher = Tenant(CLIENTS, server.address, caller.channel, Ledger(EVENTS), limit)
    work.share(caller)
    idle_sockets = socket_count(server)

    samples = apply_load(watcher, server, ledger, seconds)
    sessions_left, bytes_left = left_behind(watcher)

    counts, peak, bound = ledger.counts(), server.memory("VmHWM"), limit + MARGIN
    demand = statistics.median(sample.demand for sample in samples) / limit
    connections = statistics.median(sample.sockets for sample in samples) - idle_sockets
    accounted = max(sample.accounted for sample in samples)
    figures = {
        "connections, median": connections,
        "demand / limit, median": demand,
        "limit, MiB": limit / MIB,
        "accounted at most, MiB": accounted / MIB,
        "resident, median, MiB": statistics.median(sample.resident for sample in samples) / MIB,
        "resident at most, MiB": peak / MIB,
        "resident allowed, MiB": bound / MIB,
        "resident at the end, MiB": server.memory("VmRSS") / MIB,
        "accounted at the end, bytes": bytes_left,
    }
    print()
    for label, figure in [*counts.items(), *figures.items()]:
        print(f"{label:32}{round(figure, 1):>10}")

    assert [event for event in REQUIRED if not counts[event]] == []
    assert connections >= CLIENTS
    assert demand >= 10
    assert 0.9 * limit <= accounted <= limit
    assert (sessions_left, bytes_left) == (0, 0)
    assert peak <= bound


@pytest.mark.soak
def test_ten_minutes(start):
    seconds = float(os.environ.get("TENSIDE_TEST_SOAK_SECONDS", 600))
    soak(start, seconds, int(os.environ.get("TENSIDE_TEST_SOAK_LIMIT_MIB", 1024)) * MIB)


@pytest.mark.ci
def test_a_few_seconds(start):
    soak(start, seconds=5, limit=1024 * MIB)


def flip_a_bit(method, message):
    """In the last byte of the elements that an answer carries."""
    if method not in ("Download", "Run", "RunStream"):
        return message
    answer = getattr(service_pb2, f"{method}Response").FromString(message)
    if method == "Download":
        data = answer.chunk
    else:
        outputs = (answer.run if method == "RunStream" else answer).outputs
        data = b"".join(output.data for output in outputs.values())
    if not data:
        return message
    end = message.rindex(data) + len(data)
    return message[: end - 1] + bytes([message[end - 1] ^ 1]) + message[end:]


def hoard(tenant):
    held = work.Hoard(tenant)
    held.ask()
    held.check()


@pytest.mark.parametrize("act", [*(act for act in MIX if act.__module__ == work.__name__), hoard])
def test_the_work_notices_one_wrong_bit(alone, act):
    work.share(alone)
    with proxy_to(alone.server.address) as proxy, dial(proxy.address) as channel:
        tenant = Tenant(0, proxy.address, channel, Ledger(EVENTS), 64 * MIB)
        tenant.session = tenant.open_session()
        act(tenant)
        proxy.on_answer = flip_a_bit
        with pytest.raises(AssertionError, match="wrong answer"):
            act(tenant)
