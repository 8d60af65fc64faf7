"""Stored programs: tracing a function into one, and calling one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from google.protobuf import json_format

from tenside._arrays import HostTensor, as_array, decode_array, encode_array
from tenside._context import is_tracing
from tenside._dtypes import from_wire
from tenside._errors import Aborted, Error, InvalidArgument, TraceError, Unimplemented
from tenside._graph import Graph
from tenside._step_errors import clarify_step_error
from tenside._tensor import Operand, Tensor
from tenside.v1 import service_pb2 as pb
from tenside.v1.step_pb2 import Step

if TYPE_CHECKING:
    from tenside._session import Session

Keep: TypeAlias = "Mapping[str, str | None] | Mapping[int, str | None] | Mapping[Any, str | None]"


@dataclasses.dataclass(frozen=True)
class StepTime:
    """How long one step of a program took on the server."""

    op: str
    outputs: tuple[str, ...]
    seconds: float


@dataclasses.dataclass(frozen=True)
class _Interface:
    """How one version of a program is called from Python."""

    handle: pb.ProgramHandle
    keywords: Sequence[str]
    pack: Callable[[list[Any]], Any]

    # Each walk through a message's list makes its strings anew.
    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.handle.parameters)

    @functools.cached_property
    def results(self) -> tuple[str, ...]:
        return tuple(self.handle.results)

    @classmethod
    def of(cls, handle: pb.ProgramHandle) -> _Interface:
        return cls(handle, tuple(handle.parameters), tuple if len(handle.results) > 1 else _only)


class Program:
    """A stored program, from `Session.program` or `Session.get_program`.

    Like a tensor, it is released when Python drops it if its name was generated, and otherwise
    follows its name.
    """

    def __init__(self, session: Session, interface: _Interface, holds: object = None) -> None:
        self._session = session
        self._interface = interface
        self._holds = holds

    @property
    def name(self) -> str:
        """What the server calls it."""
        return self._interface.handle.name

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names under which callers in any language supply its arguments."""
        return self._interface.parameters

    @property
    def results(self) -> tuple[str, ...]:
        """The names under which callers in any language fetch or keep its results."""
        return self._interface.results

    def __call__(
        self,
        /,
        *args: Operand,
        keep: Keep | None = None,
        if_version: Mapping[str, int] | None = None,
        **kwargs: Operand,
    ) -> Any:
        """Runs it on arrays or tensors, and gives arrays, packed as the function returned them.

        `keep` maps results, by name or position, to names to bind; None generates one. Those stay
        on the server, and come back as tensors.
        """
        if is_tracing():
            raise TraceError("a program cannot call another: call the function that was traced")
        while True:
            interface = self._interface
            try:
                inputs = _inputs(interface, args, kwargs)
                return self._run(interface, inputs, keep or {}, if_version or {})
            except Aborted:
                # Nothing was committed, and the cause may be that the name has a new program.
                handle = _look_up(self._session, self.name).program
                if handle.version == interface.handle.version:
                    raise
                self._follow(handle)

    def _run(
        self,
        interface: _Interface,
        inputs: Mapping[str, Tensor | HostTensor],
        keep: Keep,
        if_version: Mapping[str, int],
    ) -> Any:
        session, results, name = self._session, interface.results, interface.handle.name
        kept = {_result(results, key): chosen or "" for key, chosen in keep.items()}
        fetched = [result for result in results if result not in kept]
        versions = {**if_version, name: interface.handle.version}
        request = pb.RunRequest(program=name, fetch=fetched, keep=kept, if_version=versions)
        try:
            response = self._send(interface, request, inputs)
        except InvalidArgument as error:
            if error.reason != "FETCH_TOO_LARGE":
                raise
            # That is found before anything runs. Kept results can be downloaded at any size.
            everything = {**kept, **dict.fromkeys(fetched, "")}
            request = pb.RunRequest(program=name, keep=everything, if_version=versions)
            response = self._send(interface, request, inputs)

        values: dict[str, Any] = {}
        if request.keep:
            for result, handle in response.tensors.items():
                values[result] = Tensor._bound(session, kept.get(result), handle)
        for result in fetched:
            if result in values:
                values[result] = values[result].numpy()
            else:
                output = response.outputs[result]
                data = np.frombuffer(bytearray(output.data), np.uint8)
                values[result] = decode_array(from_wire(output.dtype), output.shape, data)
        return interface.pack([values[result] for result in results])

    def dry_run(self, /, *args: Operand, **kwargs: Operand) -> pb.RunResponse:
        """Checks and plans a run. The answer describes the results, and has `peak_bytes`."""
        keep = dict.fromkeys(self.results, "")
        request = pb.RunRequest(program=self.name, keep=keep, dry_run=True)
        return self._send(self._interface, request, _inputs(self._interface, args, kwargs))

    def time_steps(self, /, *args: Operand, **kwargs: Operand) -> list[StepTime]:
        """Runs it and drops the results. Gives the server's time for each step, in order."""
        stored = _look_up(self._session, self.name)
        self._follow(stored.program)
        request = pb.RunRequest(
            program=self.name,
            keep=dict.fromkeys(self.results, ""),
            if_version={self.name: stored.program.version},
            time_steps=True,
        )
        response = self._send(self._interface, request, _inputs(self._interface, args, kwargs))
        self._session.release(*(handle.name for handle in response.tensors.values()))
        if len(response.step_times) != len(stored.steps):
            raise Unimplemented("this server does not time steps", "UNSUPPORTED")
        return [
            StepTime(str(step.WhichOneof("op")), tuple(step.outputs), took.ToNanoseconds() / 1e9)
            for step, took in zip(stored.steps, response.step_times, strict=True)
        ]

    def _follow(self, handle: pb.ProgramHandle) -> None:
        """Takes on the version that the name has now, whose interface may differ."""
        known = self._interface
        if (handle.parameters, handle.results) == (known.handle.parameters, known.handle.results):
            self._interface = dataclasses.replace(known, handle=handle)
        else:
            self._interface = _Interface.of(handle)

    def _send(
        self,
        interface: _Interface,
        request: pb.RunRequest,
        inputs: Mapping[str, Tensor | HostTensor],
    ) -> pb.RunResponse:
        def steps() -> Sequence[Step]:
            with contextlib.suppress(Error):
                stored = _look_up(self._session, self.name)
                if stored.program.version == interface.handle.version:
                    return stored.steps
            return []

        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        try:
            return self._session._run_beside(tensors, request, inputs)
        except InvalidArgument as error:
            raise clarify_step_error(error, steps) from None

    def to_json(self, *, name: str | None = None) -> str:
        """The program as `tenside run` takes it, and as a preload file's `programs` hold it.

        This is the protobuf JSON of a `RegisterProgramRequest`, under `name` or else its own.
        """
        stored = _look_up(self._session, self.name)
        if name is None:
            name = "" if self.name.startswith("%") else self.name
        request = pb.RegisterProgramRequest(
            name=name,
            parameters=stored.program.parameters,
            steps=stored.steps,
            results=stored.program.results,
        )
        if generated := _generated_names(request.steps):
            raise InvalidArgument(
                f"the program reads {generated[0]!r}, a generated name that means nothing "
                "elsewhere: give that tensor a name before tracing",
                "INVALID_PROGRAM",
            )
        return json_format.MessageToJson(request, preserving_proto_field_name=True)

    def __repr__(self) -> str:
        parameters, results = ", ".join(self.parameters), ", ".join(self.results)
        return f"<tenside.Program {self.name!r}: ({parameters}) -> ({results})>"


def trace(
    session: Session,
    function: Callable[..., Any],
    name: str | None,
    parameters: Sequence[str] | None,
    if_version: Mapping[str, int] | None,
) -> Program:
    """Calls `function` once on stand-ins, and stores the steps that it took."""
    positional, by_keyword = (parameters, []) if parameters is not None else _required(function)
    graph = Graph(session, tracing=True)
    with graph.active():
        args = [graph.input(parameter) for parameter in positional]
        kwargs = {parameter: graph.input(parameter) for parameter in by_keyword}
        results, pack = _unpack(function(*args, **kwargs))
        written = graph.write({key: graph.operand(value) for key, value in results.items()})
    for tensor in written.stored:
        session._name_of(tensor)
    request = pb.RegisterProgramRequest(
        name=name,
        parameters=list(written.inputs.values()),
        steps=written.steps,
        results=list(results),
        if_version=if_version,
    )
    with session._changing_captured():
        handle = session._call("RegisterProgram", request).program
        if name:
            # A named program outlives this object, so the session holds what it reads.
            session._captured[name] = written.stored
    holds = None if name else (session._lease.own(handle.name), written.stored)
    return Program(session, _Interface(handle, [*positional, *by_keyword], pack), holds)


def get(session: Session, name: str) -> Program:
    """The program that any client stored under `name`."""
    return Program(session, _Interface.of(_look_up(session, name).program))


def _look_up(session: Session, name: str) -> pb.GetProgramResponse:
    stored: pb.GetProgramResponse = session._call("GetProgram", pb.GetProgramRequest(name=name))
    return stored


def _required(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The positional and the keyword-only parameters that have no default."""
    found = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in found):
        raise TraceError("a function with *args or **kwargs needs parameters=[names]")
    return (
        [p.name for p in found if p.kind is not p.KEYWORD_ONLY],
        [p.name for p in found if p.kind is p.KEYWORD_ONLY],
    )


def _unpack(returned: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]]:
    """Names the results, and says how to pack a run's results in the same way."""
    pack: Callable[[list[Any]], Any]
    if isinstance(returned, Mapping):
        results, keys = dict(returned), list(returned)
        pack = lambda values: dict(zip(keys, values, strict=True))  # noqa: E731
    elif isinstance(returned, tuple) and hasattr(kind := type(returned), "_fields"):
        results, pack = returned._asdict(), kind._make  # type: ignore[attr-defined]
    elif isinstance(returned, tuple | list):
        results, pack = {f"result{at}": value for at, value in enumerate(returned)}, tuple
    else:
        results, pack = {"result": returned}, _only
    if not results or any(
        x is None or isinstance(x, tuple | list | dict) for x in results.values()
    ):
        raise TraceError("a traced function returns a tensor, or a flat tuple or dict of tensors")
    return results, pack


def _only(values: list[Any]) -> Any:
    return values[0]


def _inputs(
    interface: _Interface, args: Sequence[Operand], kwargs: Mapping[str, Operand]
) -> dict[str, Tensor | HostTensor]:
    keywords = interface.keywords
    if len(args) > len(keywords) or set(kwargs) != set(keywords[len(args) :]):
        raise InvalidArgument(
            f"the program takes ({', '.join(keywords)}), but got {len(args)} by position and "
            f"({', '.join(kwargs)}) by name",
            "INVALID_PROGRAM",
        )
    values = [*args, *(kwargs[keyword] for keyword in keywords[len(args) :])]
    return {
        parameter: value if isinstance(value, Tensor) else encode_array(as_array(value))
        for parameter, value in zip(interface.parameters, values, strict=True)
    }


def _result(results: Sequence[str], key: object) -> str:
    if isinstance(key, str) and key in results:
        return key
    if isinstance(key, int) and -len(results) <= key < len(results):
        return results[key]
    raise InvalidArgument(
        f"keep names {key!r}, but the results are ({', '.join(results)})", "INVALID_PROGRAM"
    )


def _generated_names(field: Any) -> list[str]:
    """The generated names anywhere in a message or a repeated field."""
    if isinstance(field, str):
        return [field] if field.startswith("%") else []
    if hasattr(field, "ListFields"):
        field = [value for _, value in field.ListFields()]
    elif isinstance(field, bytes | int | float):
        return []
    return [name for item in field for name in _generated_names(item)]
