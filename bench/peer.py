"""Times a library in a process of its own, where no other library's threads or heap meet it."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import ParamSpec, TypeVar

from bench.turns import TURN_SECONDS, Turn, wait_until_asleep

P = ParamSpec("P")
T = TypeVar("T")

Work = Callable[[], object]

# In the peer's process: what its turns time.
_work: Work


class Peer:
    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process
        self._pid = self.call(os.getpid)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._process.submit(function, *args, **kwargs).result()

    def prepare(self, setup: Callable[P, Work], /, *args: P.args, **kwargs: P.kwargs) -> Turn:
        """Has the peer call `setup`, which checks an answer and gives the work to time.

        The work replaces what was prepared before.
        """
        self.call(_prepare, functools.partial(setup, *args, **kwargs))
        wait_until_asleep(self._pid)
        return self._turn

    def result(self) -> object:
        """Does the prepared work once, and gives what it returns."""
        result = self.call(_do_work)
        wait_until_asleep(self._pid)
        return result

    def _turn(self) -> float:
        seconds = self.call(_time_work)
        wait_until_asleep(self._pid)
        return seconds


@contextlib.contextmanager
def start_peer() -> Iterator[Peer]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield Peer(process)


def reuse_freed_memory() -> None:
    """Makes this process's `malloc` keep large blocks, as Tenside's pool does. An op that cannot
    write into a given result then pays for no page faults either."""
    m_trim_threshold, m_mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(m_trim_threshold, 2**31 - 1) and mallopt(m_mmap_max, 0)):
        raise RuntimeError("malloc cannot be told to keep freed memory")


def _prepare(setup: Callable[[], Work]) -> None:
    global _work
    _work = setup()


def _do_work() -> object:
    return _work()


def _time_work() -> float:
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        result = _work()
        seconds.append(time.perf_counter() - start)
        del result  # Freeing it is not part of the work.
    return statistics.median(seconds)
