"""`Program`: calls a program that is stored on the server."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from google.protobuf import json_format

from tenside._arrays import as_operand_of
from tenside._dtypes import Dtype, from_wire, is_numpy_number
from tenside._eager import computed
from tenside._errors import Aborted, Error, InvalidArgument, TraceError, Unimplemented
from tenside._graph import is_tracing
from tenside._parameter_types import format_type
from tenside._result_forms import PackResults, ResultForm, form_of, packer
from tenside._results import run_for_results
from tenside._run import PreparedRun, RunInput, as_run_input
from tenside._session_core import SessionCore
from tenside._tensor import Operand, current_graph
from tenside._value import Value
from tenside.v1 import service_pb2 as pb
from tenside.v1.step_pb2 import Step

T = TypeVar("T")

Keep: TypeAlias = "Mapping[str, str | None] | Mapping[int, str | None] | Mapping[Any, str | None]"

# The fields of a step whose strings are not names.
_TEXT_FIELDS = (".label", ".string_values", ".column", ".TableGet.columns")


@dataclasses.dataclass(frozen=True)
class StepTime:
    """How long one step of a program took on the server. `label` says where it came from."""

    op: str
    outputs: tuple[str, ...]
    seconds: float
    label: str = ""


class RunResult(NamedTuple):
    """What `Program.run` returns: what a call returns, and the version of the program that ran."""

    results: Any
    version: int


@dataclasses.dataclass(frozen=True)
class ProgramSignature:
    """How one version of a program is called from Python."""

    handle: pb.ProgramHandle
    # The parameters' names in Python. A name on the server differs if it would shadow a tensor.
    python_names: Sequence[str]
    form: ResultForm
    pack_results: PackResults

    # These are cached because protobuf creates new strings each time a repeated field is read.
    @functools.cached_property
    def name(self) -> str:
        return self.handle.name

    @functools.cached_property
    def version(self) -> int:
        return self.handle.version

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.handle.parameters)

    @functools.cached_property
    def optional_parameters(self) -> tuple[str, ...]:
        return tuple(self.handle.optional_parameters)

    @functools.cached_property
    def results(self) -> tuple[str, ...]:
        return tuple(self.handle.results)

    @functools.cached_property
    def list_dtypes(self) -> dict[str, Dtype]:
        """The declared dtypes to which Python numbers and lists are converted, by parameter."""
        types = self.handle.parameter_types
        dtypes = {name: from_wire(types[name].dtype) for name in types if types[name].dtype}
        # Converting to bool would hide a mistake, and NumPy has no block types.
        return {
            name: dtype
            for name, dtype in dtypes.items()
            if is_numpy_number(dtype) or dtype is Dtype.string
        }

    @classmethod
    def from_stored(cls, handle: pb.ProgramHandle) -> ProgramSignature:
        """The signature of a program that was not traced here."""
        form = form_of(handle)
        return cls(handle, tuple(handle.parameters), form, packer(form, handle.results))


class Program:
    """A stored program, from `program`, `import_model` or `get_program` of a client or a session.

    As with tensors, a program with a generated name is released when Python drops it. A program
    with a chosen name follows that name: each call runs what the name is bound to at the time.
    """

    def __init__(
        self, session: SessionCore, signature: ProgramSignature, keep_alive: object = None
    ) -> None:
        self._session = session
        self._signature = signature
        self._keep_alive = keep_alive

    @property
    def name(self) -> str:
        """The program's name on the server."""
        return self._signature.name

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names under which callers in any language supply its arguments."""
        return self._signature.parameters

    @property
    def optional_parameters(self) -> tuple[str, ...]:
        """The names of the strings that a call may supply besides, by keyword."""
        return self._signature.optional_parameters

    @property
    def results(self) -> tuple[str, ...]:
        """The names under which callers in any language fetch or keep its results."""
        return self._signature.results

    @property
    def types(self) -> dict[str, str]:
        """The type, such as "i64[batch, length]", of each parameter that declares one."""
        declared = self._signature.handle.parameter_types
        names = (*self.parameters, *self.optional_parameters)
        return {name: format_type(declared[name]) for name in names if name in declared}

    @property
    def result_types(self) -> dict[str, str]:
        """The type of each of a model's results. Other programs declare none."""
        handle = self._signature.handle
        declared = handle.result_types
        return {name: format_type(declared[name]) for name in handle.results if name in declared}

    @property
    def version(self) -> int:
        """The version that this object last saw. `run` gives the one that answered a given call."""
        return self._signature.version

    def __call__(
        self,
        /,
        *args: Operand,
        keep: Keep | None = None,
        if_version: Mapping[str, int] | None = None,
        **kwargs: Operand | None,
    ) -> Any:
        """Runs the program on arrays or tensors.

        Returns arrays, in the same structure that the traced function returned. The results listed
        in `keep` stay on the server instead, and are returned as tensors. `keep` maps a result's
        name or position to the name to bind it to, or to None for a generated name.

        Inside a traced function this records a `call` step, and returns traced tensors.
        """
        if not is_tracing():
            return self._session.caller.complete(self._run(args, kwargs, keep, if_version)).results
        if keep or if_version:
            raise TraceError(
                "a call inside a traced function takes neither keep nor if_version: pass them to "
                "the outer program"
            )
        return self._record_call(args, kwargs)

    def run(
        self,
        /,
        *args: Operand,
        keep: Keep | None = None,
        if_version: Mapping[str, int] | None = None,
        **kwargs: Operand | None,
    ) -> RunResult:
        """Like a call, but returns the results together with the version that computed them."""
        check_version_is_knowable()
        return self._session.caller.complete(self._run(args, kwargs, keep, if_version))

    async def _run(
        self,
        args: Sequence[Operand],
        kwargs: Mapping[str, Operand | None],
        keep: Keep | None,
        if_version: Mapping[str, int] | None,
    ) -> RunResult:
        session = self._session
        required_version = if_version.get(self.name) if if_version else None
        if required_version is not None and required_version != self.version:
            await session.caller.offload(self._refresh_signature)
        while True:
            signature = self._signature
            if session.caller.channel.must_not_block() and _has_deferred(args, kwargs):
                run = await session.caller.offload(
                    self._prepare, signature, args, kwargs, if_version
                )
            else:
                run = self._prepare(signature, args, kwargs, if_version)
            kept = self._kept_names(signature, keep) if keep else {}
            try:
                values, response = await run_for_results(session, run, signature.results, kept)
                return RunResult(signature.pack_results(values), response.program_version)
            except Aborted:
                if required_version is not None:
                    raise
                # Nothing was committed. If the name now refers to a new program, retry with that.
                stored = await session.caller.offload(_look_up, session, self.name)
                if stored.program.version == signature.version:
                    raise
                self._update_signature(stored)

    def _kept_names(self, signature: ProgramSignature, keep: Keep) -> dict[str, str]:
        for name in keep.values():
            self._session.check_can_bind(name)
        return {_result_name(signature.results, key): name or "" for key, name in keep.items()}

    def _record_call(self, args: Sequence[Operand], kwargs: Mapping[str, Operand | None]) -> Any:
        graph = current_graph()
        self._session.check_readable_from(graph.session or self._session, self.name)
        if not self.name.startswith("%"):
            self._refresh_signature()
        signature = self._signature
        arguments = _bind_arguments(signature, args, kwargs, graph.as_value)
        fields = {
            "program": self.name,
            "arguments": arguments,
            "results": signature.results,
        }
        return signature.pack_results(graph.add_node("call", fields, len(signature.results), self))

    def dry_run(self, /, *args: Operand, **kwargs: Operand | None) -> pb.RunResponse:
        """Checks and plans a run without computing. Returns result handles and `peak_bytes`.

        If a shape depends on a tensor's elements, the response has `is_partial` set, and lists the
        results that it cannot describe in `unknown_values`.
        """
        return self._run_and_discard(args, kwargs, dry_run=True)

    def time_steps(self, /, *args: Operand, **kwargs: Operand | None) -> list[StepTime]:
        """Runs the program, discards its results, and returns each step's time on the server.

        A model's steps are those of its nodes that still do work after the import. Writes to tables
        are committed.
        """
        stored = _look_up(self._session, self.name, with_nodes=True)
        self._update_signature(stored)
        response = self._run_and_discard(args, kwargs, time_steps=True)
        if len(response.step_times) != stored.program.step_count:
            raise Unimplemented("this server does not time steps", "UNSUPPORTED")
        seconds = [duration.ToNanoseconds() / 1e9 for duration in response.step_times]
        if stored.program.HasField("model"):
            return [StepTime(node.op, (), seconds[node.step], node.label) for node in stored.nodes]
        return [
            StepTime(str(step.WhichOneof("op")), tuple(step.outputs), time, step.label)
            for step, time in zip(stored.steps, seconds, strict=True)
        ]

    def check_finite(
        self, /, *args: Operand, allow_infinity: bool = False, **kwargs: Operand | None
    ) -> Any:
        """Like a call, but raises `InvalidArgument` at the first step that gives NaN or infinity.

        An infinity that an operand holds or that a step spells out, as a mask does, passes.
        Views, small floats and blocks are not checked.
        """
        stop_at = pb.STOP_AT_NAN if allow_infinity else pb.STOP_AT_NAN_OR_INFINITY
        values = self._inspect(args, kwargs, None, stop_at=stop_at)
        return self._signature.pack_results(values)

    def intermediates(
        self, names: str | Sequence[str], /, *args: Operand, **kwargs: Operand | None
    ) -> dict[str, Any]:
        """Runs the program, and returns the values inside it that have these names.

        A name is that of a parameter, a step's output or a step's label, such as "model.py:12". In
        a model it is that of a tensor, a node or a layer. "CALLEE::NAME" is a value in the last
        call of that program, and "STEP::NAME" one in the call at that step's index.

        A value in a loop is the last trip's, and one in a branch that is not taken is empty. A
        model folder loops over groups of texts or pictures, so give it one. Values that an import
        merged into a later node, or that no result of a model or a callee needs, raise `NotFound`.
        """
        wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        values = self._inspect(args, kwargs, wanted, intermediates=wanted)
        return dict(zip(wanted, values, strict=True))

    def _inspect(
        self,
        args: Sequence[Operand],
        kwargs: Mapping[str, Operand | None],
        names: Sequence[str] | None,
        **fields: Any,
    ) -> list[Any]:
        """Fetches the values with these names, or else the results. `fields` go in the request."""
        self._refresh_signature()
        run = self._prepare(self._signature, args, kwargs, None)
        run = run._replace(fields={**run.fields, **fields})
        work = run_for_results(self._session, run, self.results if names is None else names, {})
        return self._session.caller.complete(work)[0]

    def _run_and_discard(
        self, args: Sequence[Operand], kwargs: Mapping[str, Operand | None], **flags: Any
    ) -> pb.RunResponse:
        """Keeps the results under generated names, and releases them. `flags` go in the request."""
        run = self._prepare(self._signature, args, kwargs, None)
        if "dry_run" in flags:
            # It describes whichever version is there.
            run = run._replace(fields={"program": self.name})
        keep = dict.fromkeys(self.results, "")

        def work(session: SessionCore) -> pb.RunResponse:
            response = session.caller.complete(run.send(session, keep=keep, **flags))
            # A temporary session takes its names with it.
            if session is self._session and "dry_run" not in flags:
                session.release([handle.name for handle in response.tensors.values()])
            return response

        return self._session.with_session(work, pb.RunRequest(**run.fields, **flags))

    def _refresh_signature(self) -> None:
        """Switches to the version that the name is bound to now, if it is bound to a program."""
        # Unlike GetProgram, List does not send the steps.
        page = self._session.call("List", pb.ListRequest(prefix=self.name, page_size=1))
        for handle in page.programs:
            if handle.name == self.name and handle.version != self.version:
                self._update_signature(_look_up(self._session, self.name))

    def _update_signature(self, stored: pb.GetProgramResponse) -> None:
        """Switches to the version in `stored`, whose parameters and results may be different."""
        known = self._signature
        found = ProgramSignature.from_stored(stored.program)
        if _calling_convention(found) == _calling_convention(known):
            self._signature = dataclasses.replace(known, handle=found.handle)
        else:
            self._signature = found

    def _prepare(
        self,
        signature: ProgramSignature,
        args: Sequence[Operand],
        kwargs: Mapping[str, Operand | None],
        if_version: Mapping[str, int] | None,
    ) -> PreparedRun:
        def steps(callee: str | None) -> Sequence[Step]:
            """Fetches the steps to explain an error, unless the program has been replaced."""
            with contextlib.suppress(Error):
                stored = _look_up(self._session, callee or self.name)
                if callee or stored.program.version == signature.version:
                    return stored.steps
            return []

        inputs = _bind_arguments(signature, args, kwargs, as_argument)
        tensors = [value for value in inputs.values() if isinstance(value, Value)]
        versions = {signature.name: signature.version}
        if if_version:
            versions.update(if_version)
        fields = {"program": signature.name, "if_version": versions}
        return PreparedRun(fields, inputs, tensors, steps)

    def to_json(self, *, name: str | None = None) -> str:
        """Exports the program as JSON, for `tenside run` or the `programs` of a preload file.

        The format is the protobuf JSON of a `RegisterProgramRequest`. `name` defaults to the
        program's own name, unless that was generated.
        """
        stored = _look_up(self._session, self.name)
        if stored.program.HasField("model"):
            raise InvalidArgument(
                f"{self.name!r} is an imported model, which has no steps: import its file instead",
                "INVALID_PROGRAM",
            )
        if name is None:
            name = "" if self.name.startswith("%") else self.name
        request = pb.RegisterProgramRequest(
            name=name,
            parameters=stored.program.parameters,
            parameter_types=stored.program.parameter_types,
            steps=stored.steps,
            results=stored.program.results,
            result_form=stored.program.result_form,
            batch_on_gpu=stored.batch_on_gpu,
        )
        if generated := _generated_names(request.steps):
            raise InvalidArgument(
                f"the program reads {generated[0]!r}, a generated name that exists only in this "
                "session: give that tensor or program a name before tracing",
                "INVALID_PROGRAM",
            )
        return json_format.MessageToJson(request, preserving_proto_field_name=True)

    def __repr__(self) -> str:
        types = self.types
        parameters = ", ".join(
            (f"{name}: {types[name]}" if name in types else name)
            + (" = None" if name in self.optional_parameters else "")
            for name in (*self.parameters, *self.optional_parameters)
        )
        results = ", ".join(self.results)
        return f"<tenside.Program {self.name!r}: ({parameters}) -> ({results})>"


def check_version_is_knowable() -> None:
    """Raises inside a traced function, where `Program.run` has no version to give."""
    if is_tracing():
        raise TraceError(
            "a callee's version is known only at run time: write program(...) in place of "
            "program.run(...)"
        )


def get_program(session: SessionCore, name: str) -> Program:
    """Returns the program that any client stored under `name`."""
    stored = _look_up(session, name)
    return Program(session, ProgramSignature.from_stored(stored.program))


def new_program(session: SessionCore, handle: pb.ProgramHandle, name: str | None) -> Program:
    """A model that has just been imported. Without a chosen `name`, it is released when dropped."""
    keep_alive = None if name else session.lease.own(handle.name)
    return Program(session, ProgramSignature.from_stored(handle), keep_alive)


def _look_up(session: SessionCore, name: str, *, with_nodes: bool = False) -> pb.GetProgramResponse:
    request = pb.GetProgramRequest(name=name, with_nodes=with_nodes)
    stored: pb.GetProgramResponse = session.call("GetProgram", request)
    return stored


def _calling_convention(signature: ProgramSignature) -> tuple[object, ...]:
    return signature.parameters, signature.optional_parameters, signature.results, signature.form


def _has_deferred(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether `as_argument` would make a call for any of these."""
    return any(isinstance(x, Value) and x._steps is not None for x in (*args, *kwargs.values()))


def as_argument(operand: object) -> RunInput:
    """Like `as_run_input`, for a request that cannot include the steps of a deferred tensor."""
    return computed(operand) if isinstance(operand, Value) else as_run_input(operand)


def _bind_arguments(
    signature: ProgramSignature,
    args: Sequence[Operand],
    kwargs: Mapping[str, Operand | None],
    convert: Callable[[object], T],
) -> dict[str, T]:
    """Matches a call's arguments to the program's parameters, and applies `convert` to each.

    A Python number or list first takes its parameter's dtype.
    """
    if kwargs or len(args) != len(signature.parameters):
        arguments = _match_keywords(signature, args, kwargs)
    else:
        arguments = dict(zip(signature.parameters, args, strict=True))
    converted = {}
    for name, value in arguments.items():
        dtype = signature.list_dtypes.get(name)
        try:
            converted[name] = convert(value if dtype is None else as_operand_of(value, dtype))
        except InvalidArgument as error:
            named = type(error)(f"the parameter {name!r}: {error}", error.reason)
            named.metadata = error.metadata
            raise named from None
    return converted


def _match_keywords(
    signature: ProgramSignature, args: Sequence[Operand], kwargs: Mapping[str, Operand | None]
) -> dict[str, Operand | None]:
    python_names = signature.python_names
    optional = signature.optional_parameters
    by_keyword = python_names[len(args) :]
    if len(args) > len(python_names) or set(kwargs).difference(optional) != set(by_keyword):
        expected = [*python_names, *(f"{name}=None" for name in optional)]
        raise InvalidArgument(
            f"the program takes ({', '.join(expected)}), but got {len(args)} positional "
            f"arguments and the keyword arguments ({', '.join(kwargs)})",
            "INVALID_PROGRAM",
        )
    values = [*args, *(kwargs[name] for name in by_keyword)]
    arguments = dict(zip(signature.parameters, values, strict=True))
    for name in optional:
        if kwargs.get(name) is not None:
            arguments[name] = kwargs[name]
    return arguments


def _result_name(results: Sequence[str], key: object) -> str:
    """Resolves a key of `keep`, which is a result's name or position, to the result's name."""
    if isinstance(key, str) and key in results:
        return key
    if isinstance(key, int) and -len(results) <= key < len(results):
        return results[key]
    raise InvalidArgument(
        f"keep names {key!r}, but the results are ({', '.join(results)})", "INVALID_PROGRAM"
    )


def _generated_names(field: Any) -> list[str]:
    """The generated names anywhere in a message, a repeated field or a map."""
    if isinstance(field, str):
        return [field] if field.startswith("%") else []
    if hasattr(field, "ListFields"):
        field = [
            value for key, value in field.ListFields() if not key.full_name.endswith(_TEXT_FIELDS)
        ]
    elif isinstance(field, Mapping):
        field = field.values()
    elif isinstance(field, bytes | int | float):
        return []
    return [name for item in field for name in _generated_names(item)]
