"""Makes awaitable methods out of the blocking client's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

from tenside._bulk import is_bulky
from tenside._graph import is_tracing
from tenside._session_core import SessionCore

B = TypeVar("B")
P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

Pending: TypeAlias = Coroutine[Any, Any, T]


class Wrapper(Generic[B]):
    """The base class of the asyncio objects. Each holds the blocking object that has its logic."""

    def __init__(self, blocking: B, core: SessionCore) -> None:
        self._blocking = blocking
        self._core = core

    async def _convert_and_await(
        self, start: Callable[[], Pending[T]], operands: Iterable[object]
    ) -> T:
        """Awaits `start()`, on another thread if converting `operands` would hold the loop up."""
        caller = self._core.caller
        if is_bulky(operands):
            return await caller.offload(lambda: caller.complete(start()))
        return await start()


def on_thread(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Pending[R]]:
    """A method that runs the blocking `method` on a thread. It suits transfers and rare calls."""
    return on_thread_giving(method, lambda result: result)


def on_thread_giving(
    method: Callable[Concatenate[Any, P], R], wrap: Callable[[R], T]
) -> Callable[Concatenate[Any, P], Pending[T]]:
    """Like `on_thread`, for a method whose result needs its own asyncio object."""

    @functools.wraps(method)
    async def awaitable(self: Wrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(method, self._blocking, *args, **kwargs)
        return wrap(await self._core.caller.offload(work))

    return awaitable


def on_loop(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Pending[R]]:
    """A method that awaits the coroutine that the blocking `method` wraps, and so takes no thread.

    Inside a traced function it is `method` itself, and is not awaited.
    """
    coroutine = inspect.unwrap(method)

    @functools.wraps(method)
    def awaitable(self: Wrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if is_tracing():
            return method(self._blocking, *args, **kwargs)
        start: Any = functools.partial(coroutine, self._blocking, *args, **kwargs)
        return self._convert_and_await(start, (*args, *kwargs.values()))

    return awaitable
