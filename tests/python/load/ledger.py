"""What the soak's clients have done and asked for, in memory that their processes share."""

import contextlib
import multiprocessing

# gRPC does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn")


class Ledger:
    def __init__(self, events):
        self._events = list(events)
        self._counts = PROCESSES.Array("q", len(self._events))
        self._demand = PROCESSES.Value("q")

    def count(self, event):
        with self._counts.get_lock():
            self._counts[self._events.index(event)] += 1

    def counts(self):
        return dict(zip(self._events, self._counts[:], strict=True))

    def demand(self):
        return self._demand.value

    @contextlib.contextmanager
    def wanting(self, size):
        """Bytes that a client holds on the server, or keeps asking for."""
        self._add_demand(size)
        try:
            yield
        finally:
            self._add_demand(-size)

    def _add_demand(self, size):
        with self._demand.get_lock():
            self._demand.value += size
