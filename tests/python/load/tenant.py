"""One client of the soak: a connection of its own, and one session after another on it."""

import contextlib
import random
import time

import grpc
from google.rpc import error_details_pb2
from service.observing import detail
from tenside.v1 import service_pb2
from wire import MESSAGE_BYTES, Caller, reason_of

# No call should take this long, however heavy the load.
CALL_SECONDS = 120


def dial(address):
    options = [
        ("grpc.max_receive_message_length", 2 * MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
        # Otherwise channels to one address share a connection.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.insecure_channel(address, options)


class TimedCaller(Caller):
    """A server that hangs fails the soak, and does not hang it."""

    def call(self, method, /, **fields):
        request = getattr(service_pb2, f"{method}Request")(**fields)
        return self.method(method)(request, **self.options())

    def method(self, name):
        return getattr(self.stub, name)

    def options(self, timeout=CALL_SECONDS):
        return {"metadata": self.metadata, "timeout": timeout}


class Tenant:
    def __init__(self, number, address, channel, ledger, limit):
        self.number, self.address, self.ledger, self.limit = number, address, ledger, limit
        self.random = random.Random(number)
        self.outside = TimedCaller(channel)
        self.session = None
        # Undone when the session has been closed.
        self.leftovers = contextlib.ExitStack()
        # Sessions that were left to expire, each with the time by which it must have.
        self.lapsing = []
        self._serial = 0

    def fresh_name(self):
        """Never used again, so that a call that commits late disturbs no other."""
        self._serial += 1
        return f"work/{self.number}/{self._serial}"

    def size_between(self, least, most):
        """Spread evenly over the powers of two."""
        return int(least * (most / least) ** self.random.random())

    @contextlib.contextmanager
    def refusable(self):
        """Counts the two refusals that load may bring. Any other error is a failure."""
        try:
            yield
        except grpc.RpcError as error:
            if reason_of(error) == "OVERLOADED":
                self._back_off(error)
            elif reason_of(error) == "MEMORY_LIMIT":
                figures = {key: int(value) for key, value in detail(error).metadata.items()}
                assert figures["wanted_bytes"] + figures["used_bytes"] > figures["allowed_bytes"]
                self.ledger.count("refusals for memory")
            else:
                raise

    def insist(self, caller, method, **fields):
        """Makes a call that must get through in the end."""
        deadline = time.monotonic() + CALL_SECONDS
        while time.monotonic() < deadline:
            with self.refusable():
                return caller.call(method, **fields)
            time.sleep(0.01)
        raise AssertionError(f"{method} was refused for {CALL_SECONDS} s")

    def open_session(self, **fields):
        opened = self.insist(self.outside, "CreateSession", **fields).session
        return TimedCaller(self.outside.channel, opened.id)

    def _back_off(self, error):
        self.ledger.count("refusals for overload")
        seconds = detail(error, error_details_pb2.RetryInfo).retry_delay.ToNanoseconds() / 1e9
        assert seconds > 0
        time.sleep(seconds)
