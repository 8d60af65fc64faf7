"""Makes `os.fork` safe: pauses background calls, and stops the child from closing connections."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator

# The longest that a fork waits for background calls to finish, in case a server is unresponsive.
_MAX_PAUSE_SECONDS = 1.0


class _ForkState:
    """Counts the background calls and the forks that are in progress."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.calls = 0
        self.forks = 0


_state = _ForkState()
_connections: weakref.WeakSet[object] = weakref.WeakSet()


@contextlib.contextmanager
def background_call() -> Iterator[None]:
    """Wraps a call from one of the client's own threads, so that it does not overlap a fork.

    gRPC can prepare for a fork only while no call is running, and users cannot pause these threads.
    """
    with _state.changed:
        _state.changed.wait_for(lambda: not _state.forks)
        _state.calls += 1
    try:
        yield
    finally:
        with _state.changed:
            _state.calls -= 1
            _state.changed.notify_all()


def keep_alive_in_children(connection: object) -> None:
    """Stops forked children from freeing `connection`: closing it there can hang in gRPC."""
    _connections.add(connection)


def _pause_background_calls() -> None:
    with _state.changed:
        _state.forks += 1
        _state.changed.wait_for(lambda: not _state.calls, _MAX_PAUSE_SECONDS)


def _resume_background_calls() -> None:
    with _state.changed:
        _state.forks -= 1
        _state.changed.notify_all()


def _reset_in_child() -> None:
    global _state
    _state = _ForkState()
    # Leak a reference to each connection, so that not even interpreter shutdown frees it.
    for connection in list(_connections):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_background_calls,
        after_in_parent=_resume_background_calls,
        after_in_child=_reset_in_child,
    )
