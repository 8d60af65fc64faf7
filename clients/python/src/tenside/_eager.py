"""Runs the graph of an op that was called outside a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenside._errors import InvalidArgument
from tenside._graph import Graph
from tenside._run import run_on_device_of
from tenside._session_core import SessionCore, entered_sessions
from tenside._step_errors import clarify_step_error
from tenside._value import TableName, V, Value
from tenside.v1 import service_pb2 as pb


def run_graph(graph: Graph[V], results: Sequence[V]) -> list[V]:
    """Runs `graph` in one call, and keeps `results` on the server under generated names."""
    named_results = {f"result{index}": value for index, value in enumerate(results)}
    session, send = prepare_graph(graph, named_results)
    handles = send(keep=dict.fromkeys(named_results, "")).tensors
    return [graph.value_type._from_handle(session, handles[name]) for name in named_results]


def computed(value: V) -> V:
    """Runs the steps of a deferred tensor, and gives their result. Any other value is unchanged."""
    if value._steps is None:
        return value
    graph = Graph(type(value))
    with graph.activate():
        return run_graph(graph, [graph.as_value(value)])[0]


def prepare_graph(
    graph: Graph[V], results: Mapping[str, V], if_version: Mapping[str, int] | None = None
) -> tuple[SessionCore, Callable[..., pb.RunResponse]]:
    """Returns the graph's session, and a function that runs it with further fields of a request."""
    serialized = graph.serialize(results)
    operands = serialized.stored_tensors
    session = graph.session or _choose_session(operands)
    for tensor in operands:
        tensor._name_in(session)  # Raises if the tensor belongs to another session.
    tensors = [operand for operand in operands if not isinstance(operand, TableName)]

    def send(**fields: Any) -> pb.RunResponse:
        request = pb.RunRequest(
            steps=serialized.steps, device=graph.device, if_version=if_version, **fields
        )
        try:
            return run_on_device_of(tensors, session, request, serialized.input_data)
        except InvalidArgument as error:
            raise clarify_step_error(error, lambda _: serialized.steps) from None

    return session, send


def _choose_session(operands: list[Value]) -> SessionCore:
    """The session of the op's tensors or, if it has none, of the innermost `with` block."""
    if operands:
        # Any session can read a shared tensor, so prefer the session of one that is not shared.
        return min(operands, key=lambda tensor: tensor._name.startswith("shared/"))._session
    if entered_sessions.get():
        return entered_sessions.get()[-1]
    raise InvalidArgument(
        "this op has no tensor operand, so its session is unknown: call it inside "
        "`with client.session()` on this thread, or pass a tensor or `session=`",
        "SESSION_REQUIRED",
    )
