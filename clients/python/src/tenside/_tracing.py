"""Traces a Python function into a program, and stores that on the server."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenside._errors import TraceError
from tenside._graph import Graph
from tenside._program import PackResults, Program, ProgramSignature, pack_single_result
from tenside._session_core import SessionCore
from tenside._tensor import Tensor
from tenside.v1 import service_pb2 as pb


def trace_program(
    session: SessionCore,
    function: Callable[..., Any],
    name: str | None,
    parameters: Sequence[str] | None,
    if_version: Mapping[str, int] | None,
) -> Program:
    """Calls `function` once on symbolic tensors, and stores the steps that it records."""
    if parameters is None:
        positional, keyword_only = _required_parameters(function)
    else:
        positional = list(parameters)
        keyword_only = []
    graph = Graph(Tensor, session, tracing=True)
    with graph.activate():
        args = [graph.add_input(parameter) for parameter in positional]
        kwargs = {parameter: graph.add_input(parameter) for parameter in keyword_only}
        results, pack_results = _name_results(function(*args, **kwargs))
        serialized = graph.serialize({key: graph.as_value(x) for key, x in results.items()})
    captured = serialized.stored_tensors
    for tensor in captured:
        tensor._name_in(session)  # Raises if the tensor belongs to another session.
    request = pb.RegisterProgramRequest(
        name=name,
        parameters=serialized.input_names,
        steps=serialized.steps,
        results=list(results),
        if_version=if_version,
    )
    handle = session.register_program(request, captured)
    signature = ProgramSignature(handle, [*positional, *keyword_only], pack_results)
    # A program with a generated name is released when Python drops it, and so are its tensors.
    keep_alive = None if name else (session.lease.own(handle.name), captured)
    return Program(session, signature, keep_alive)


def _required_parameters(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The names of the positional and of the keyword-only parameters that have no default."""
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in required):
        raise TraceError("a function with *args or **kwargs needs parameters=[names]")
    return (
        [p.name for p in required if p.kind is not p.KEYWORD_ONLY],
        [p.name for p in required if p.kind is p.KEYWORD_ONLY],
    )


def _name_results(returned: Any) -> tuple[dict[str, Any], PackResults]:
    """Returns the results by name, and a function that packs a run's results the same way."""
    pack: PackResults
    if isinstance(returned, Mapping):
        results = dict(returned)
        keys = list(returned)
        pack = lambda values: dict(zip(keys, values, strict=True))  # noqa: E731
    elif isinstance(returned, tuple) and hasattr(named_tuple := type(returned), "_fields"):
        results = returned._asdict()  # type: ignore[attr-defined]
        pack = named_tuple._make  # type: ignore[attr-defined]
    elif isinstance(returned, tuple | list):
        results = {f"result{index}": value for index, value in enumerate(returned)}
        pack = tuple
    else:
        results = {"result": returned}
        pack = pack_single_result
    if not results or any(
        x is None or isinstance(x, tuple | list | dict) for x in results.values()
    ):
        raise TraceError(
            "a traced function must return a tensor, or a flat tuple or dict of tensors"
        )
    return results, pack
