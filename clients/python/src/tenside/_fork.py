"""What happens around `os.fork`: background calls pause, and the child leaves connections alone."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator

# A fork waits no longer than this for a background call to a server that is silent.
_MAX_PAUSE_SECONDS = 1.0


class _Background:
    """Counts the calls that Tenside's own threads are making, and the forks that are under way."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.calls = 0
        self.forks = 0


_background = _Background()
_connections: weakref.WeakSet[object] = weakref.WeakSet()


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """For calls that the user cannot see. gRPC can prepare for a fork only while none runs."""
    with _background.changed:
        _background.changed.wait_for(lambda: not _background.forks)
        _background.calls += 1
    try:
        yield
    finally:
        with _background.changed:
            _background.calls -= 1
            _background.changed.notify_all()


def keep_alive_in_children(connection: object) -> None:
    """A child never frees this. Closing the parent's channel can hang in gRPC."""
    _connections.add(connection)


def _pause() -> None:
    with _background.changed:
        _background.forks += 1
        _background.changed.wait_for(lambda: not _background.calls, _MAX_PAUSE_SECONDS)


def _resume() -> None:
    with _background.changed:
        _background.forks -= 1
        _background.changed.notify_all()


def _start_afresh() -> None:
    global _background
    _background = _Background()
    # A reference that nothing owns outlasts even the interpreter's shutdown.
    for connection in list(_connections):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_start_afresh)
