"""What an op finds around it: the graph being recorded, and the sessions in `with` blocks."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenside._graph import Graph
    from tenside._session import Session

recording: ContextVar[Graph | None] = ContextVar("tenside.recording", default=None)
entered: ContextVar[tuple[Session, ...]] = ContextVar("tenside.entered", default=())


def is_tracing() -> bool:
    """Whether this thread is inside `Session.program`."""
    graph = recording.get()
    return graph is not None and graph.tracing
