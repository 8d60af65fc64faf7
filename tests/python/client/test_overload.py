"""Transfers wait for an overloaded server and go on. Other calls say how long to wait."""

import collections
import concurrent.futures
import time

import numpy as np
import pytest
import tenside as ts
from client.checks import normal, refused
from client.proxy import Shed, proxy_to
from serving import serve
from tenside import _retry

MIB = 1 << 20
ARRAY = normal(2 * MIB)


@pytest.fixture
def proxy(server):
    with proxy_to(server.address) as started:
        yield started


@pytest.fixture
def s(proxy):
    with ts.connect(proxy.address, timeout=120) as client, client.session() as session:
        yield session


class Shedding:
    """Sheds calls at the messages whose numbers are given for their method, and counts the rest."""

    def __init__(self, milliseconds=10, **numbers):
        self.milliseconds, self.numbers = milliseconds, numbers
        self.seen, self.bytes, self.shed_at = collections.Counter(), collections.Counter(), []

    def __call__(self, method, message):
        self.seen[method] += 1
        if self.seen[method] in self.numbers.get(method, ()):
            self.shed_at.append(time.monotonic())
            raise Shed(self.milliseconds)
        self.bytes[method] += len(message)
        return message


@pytest.mark.parametrize("checksum", [False, True])
def test_an_upload_goes_on_from_where_it_was_shed(proxy, s, checksum):
    proxy.on_request = shedding = Shedding(Upload=[1, 5, 10], GetUpload=[2, 3])
    x = s.upload(ARRAY, checksum=checksum)
    assert len(shedding.shed_at) == 5 and shedding.bytes["Upload"] < 9 * MIB
    assert np.array_equal(x.numpy(), ARRAY)


def test_a_download_goes_on_from_where_it_was_shed(proxy, s):
    x = s.upload(ARRAY)
    proxy.on_answer = shedding = Shedding(Download=[1, 5, 10])
    assert np.array_equal(x.numpy(), ARRAY)
    assert len(shedding.shed_at) == 3 and shedding.bytes["Download"] < 9 * MIB


def test_a_transfer_waits_as_long_as_it_is_asked_and_more_often_than_after_breaks(proxy, s):
    x = s.upload(ARRAY)
    proxy.on_request = shedding = Shedding(50, Download=range(1, 9))
    assert np.array_equal(x.numpy(), ARRAY)
    assert len(shedding.shed_at) == 8 and min(np.diff(shedding.shed_at)) >= 0.05


def test_progress_renews_the_patience_and_none_ends_it(proxy, s, monkeypatch):
    monkeypatch.setattr(_retry, "_MAX_WAIT_SECONDS", 0.15)
    x = s.upload(ARRAY)
    proxy.on_answer = shedding = Shedding(50, Download=range(3, 1000, 3))
    assert np.array_equal(x.numpy(), ARRAY) and len(shedding.shed_at) >= 7

    proxy.on_request = Shedding(50, Download=range(1000), Upload=range(1000))
    for transfer in (x.numpy, lambda: s.upload(ARRAY)):
        with refused(ts.ResourceExhausted, "OVERLOADED"):
            transfer()


def test_a_wait_longer_than_the_patience_is_left_to_the_caller(proxy, s):
    proxy.on_request = Shedding(60_000, Upload=[1])
    with refused(ts.ResourceExhausted, "OVERLOADED") as caught:
        s.upload(ARRAY)
    assert caught.value.retry_after == 60


def test_other_writes_are_not_retried(proxy, s):
    x = s.upload(normal(2))
    proxy.on_request = Shedding(250, Run=[1], Upload=[1])
    for write in (lambda: x + 1, lambda: s.upload(normal(2))):
        with refused(ts.ResourceExhausted, "OVERLOADED") as caught:
            write()
        assert caught.value.retry_after == 0.25


def test_an_error_that_waiting_would_not_cure_asks_for_no_wait(s):
    with refused(ts.NotFound, "NAME_NOT_FOUND") as caught:
        s["unbound"]
    assert caught.value.retry_after is None


def test_transfers_get_through_a_server_with_room_for_few_of_their_chunks():
    flags = ["--max-message-size=2MiB", "--max-transit-size=4MiB"]

    def round_trip(seed):
        array = normal(2 * MIB, seed=seed)
        with ts.connect(server.address) as client, client.session() as s:
            return np.array_equal(s.upload(array, checksum=True).numpy(), array)

    with serve(*flags) as server, concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trip, range(6)))
