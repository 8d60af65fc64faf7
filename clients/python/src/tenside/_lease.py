"""Keeps a session alive, and releases the generated names that Python has dropped."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from typing import Any

from tenside import _fork
from tenside._connection import Caller
from tenside._errors import Error, NotFound
from tenside.v1 import service_pb2 as pb

# The longest that garbage waits for a call to carry it.
_IDLE_SECONDS = 0.25
# So that a silent server cannot hold the background thread, and the lock with it, for good.
_BACKGROUND_TIMEOUT = 10.0


class Claim:
    """Ownership of a generated name, which becomes garbage when the last reference goes."""

    __slots__ = ("_garbage", "_name")

    def __init__(self, garbage: collections.deque[str], name: str) -> None:
        self._garbage = garbage
        self._name = name

    def __del__(self) -> None:
        # This can run on any thread, between any two lines, so it takes no lock.
        self._garbage.append(self._name)


class Lease:
    """A session's background work. It stops with `stop`, or when nothing refers to `holder`."""

    def __init__(self, holder: object, caller: Caller, ttl: float, batch: int) -> None:
        self._caller = caller
        self._batch = batch
        self._garbage: collections.deque[str] = collections.deque()
        # Held while garbage is on its way, so that no call overtakes it and finds the memory taken.
        self._releasing = threading.RLock()
        self._stopped = threading.Event()
        threading.Thread(
            target=self._tend, args=(weakref.ref(holder), ttl), name="tenside-lease", daemon=True
        ).start()

    def claim(self, name: str) -> Claim:
        """Takes ownership of a generated name."""
        return Claim(self._garbage, name)

    def run(self, request: pb.RunRequest) -> pb.RunResponse:
        """Sends `request` with the garbage, and takes that back if the call fails."""
        self._caller.channel.check_not_inherited()
        names: list[str] = []
        with self._releasing:
            if self._garbage:
                self.sweep(leave=self._batch)
                names = self._take()
                request.discard.extend(names)
        try:
            response: pb.RunResponse = self._caller.call("Run", request)
            return response
        except BaseException:
            self._garbage.extend(names)
            raise

    def sweep(self, leave: int = 0, **options: Any) -> None:
        """Releases the garbage now, ahead of a call that has no `discard`."""
        self._caller.channel.check_not_inherited()
        with self._releasing:
            while len(self._garbage) > leave:
                names = self._take()
                try:
                    self._caller.call("Release", pb.ReleaseRequest(names=names), **options)
                except BaseException:
                    self._garbage.extend(names)
                    raise

    def stop(self) -> None:
        """Lets the lease run out."""
        self._stopped.set()

    def _take(self) -> list[str]:
        return [self._garbage.popleft() for _ in range(min(len(self._garbage), self._batch))]

    def _tend(self, holder: weakref.ref[object], ttl: float) -> None:
        renewed = time.monotonic()
        while not self._stopped.wait(min(_IDLE_SECONDS, ttl / 6)) and holder() is not None:
            try:
                with _fork.between_forks():
                    self.sweep(timeout=_BACKGROUND_TIMEOUT)
                    if (now := time.monotonic()) - renewed >= ttl / 4:
                        self._caller.call(
                            "GetSession", pb.GetSessionRequest(), timeout=_BACKGROUND_TIMEOUT
                        )
                        renewed = now
            except NotFound:
                # The session is gone. The holder's next call says why.
                return
            except Error:
                continue
