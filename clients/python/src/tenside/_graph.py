"""Records ops, and writes them out as steps.

`Session.program` records a whole function and stores it. Outside it, each op records its few steps
in a graph of its own, which runs at once. So an op is written once, and is one call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from tenside._arrays import HostTensor, as_array, encode_array
from tenside._context import entered, recording
from tenside._errors import InvalidArgument, TraceError
from tenside._step_errors import clarify_step_error
from tenside._tensor import Tensor
from tenside.v1 import service_pb2 as pb
from tenside.v1.step_pb2 import Step

if TYPE_CHECKING:
    from tenside._session import Session

P = ParamSpec("P")
R = TypeVar("R", bound="Tensor | tuple[Tensor, ...]")


@dataclasses.dataclass
class _Node:
    op: str
    fields: dict[str, Any]
    outputs: list[Tensor]

    def step(self, name_of: Callable[[Tensor], str]) -> Step:
        op: dict[str, Any] = {self.op: _named(self.fields, name_of)}
        return Step(outputs=[name_of(output) for output in self.outputs], **op)


@dataclasses.dataclass
class Written:
    """A graph's steps, the names that its inputs got, and the stored tensors that it reads."""

    steps: list[Step]
    inputs: dict[Tensor, str]
    stored: list[Tensor]


class Graph:
    """Ops in the order of their calls. Values get their names only when it is written out."""

    def __init__(self, session: Session | None = None, *, tracing: bool = False) -> None:
        self.session = session
        self.tracing = tracing
        self.device: str | None = None
        self._nodes: list[_Node] = []
        self._inputs: dict[Tensor, str] = {}
        self._sent: dict[Tensor, HostTensor] = {}
        self._embedded: dict[tuple[Any, ...], Tensor] = {}
        self._labels: dict[Tensor, str] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Records this thread's ops. Afterwards the graph holds no tensor back from release."""
        token = recording.set(self)
        try:
            yield
        finally:
            recording.reset(token)
            self._nodes, self._inputs, self._sent, self._embedded = [], {}, {}, {}
            self._labels = {}

    def input(self, name: str) -> Tensor:
        """A value that comes with the call, named `name` unless that would hide a tensor."""
        value = Tensor._traced(self)
        self._inputs[value] = name
        return value

    def operand(self, value: object) -> Tensor:
        """A tensor as it is, and an array as a value of this graph."""
        if isinstance(value, Tensor):
            if value._graph not in (None, self):
                raise TraceError("a traced tensor was used outside the program that made it")
            return value
        elements = encode_array(as_array(value))
        if not self.tracing:
            sent = self.input(f"input{len(self._inputs)}")
            self._sent[sent] = elements
            return sent
        fields = elements.proto_fields()
        key = tuple(fields.values())
        if key not in self._embedded:
            self._embedded[key] = self.add("create", fields, 1)[0]
        return self._embedded[key]

    def add(self, op: str, fields: dict[str, Any], count: int) -> list[Tensor]:
        """Records a step with `count` outputs. `fields` has tensors where the step has names."""
        node = _Node(op, fields, [Tensor._traced(self) for _ in range(count)])
        if self.tracing:
            node.step(lambda _: "")  # An attribute of the wrong type fails at its own line.
        self._nodes.append(node)
        return node.outputs

    def label(self, value: Tensor, label: str) -> None:
        """Starts the name of a value that is no result, to say what its step is for."""
        self._labels[value] = label

    def write(self, results: Mapping[str, Tensor]) -> Written:
        """The steps that `results` need, with names that hide no tensor that they read."""
        needed = dict.fromkeys(results.values())
        nodes = []
        for node in reversed(self._nodes):
            if any(output in needed for output in node.outputs):
                nodes.append(node)
                needed.update(dict.fromkeys(_tensors(node.fields)))
        nodes.reverse()

        stored = [value for value in needed if value._graph is None]
        names = _Names(stored, self._labels)
        inputs = {value: names.give(value, name) for value, name in self._inputs.items()}
        # A result that has a name already, or whose name is in use, is named by a view at the end.
        # The first view of each pair reads its value before any of the second ones can hide it.
        reads, renames = [], []
        for name, value in results.items():
            if names.is_free(value, name):
                names.give(value, name)
            else:
                held, result = Tensor._traced(self), Tensor._traced(self)
                names.impose(result, name)
                reads.append(_Node("slice", {"input": value}, [held]))
                renames.append(_Node("slice", {"input": held}, [result]))
        return Written([node.step(names.of) for node in nodes + reads + renames], inputs, stored)

    def run(self, results: list[Tensor]) -> list[Tensor]:
        """Runs the graph in one call, and keeps `results` under generated names."""
        named = {f"result{index}": value for index, value in enumerate(results)}
        written = self.write(named)
        session = self.session or _session_of(written.stored)
        for tensor in written.stored:
            session._name_of(tensor)
        request = pb.RunRequest(
            steps=written.steps, keep=dict.fromkeys(named, ""), device=self.device
        )
        inputs = {written.inputs[value]: elements for value, elements in self._sent.items()}
        try:
            response = session._run_beside(written.stored, request, inputs)
        except InvalidArgument as error:
            raise clarify_step_error(error, lambda: written.steps) from None
        return [Tensor._generated(session, response.tensors[name]) for name in named]


def one_call(function: Callable[P, R]) -> Callable[P, R]:
    """Makes all the steps of an op one call, or part of the graph that is being recorded."""

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        if recording.get() is not None:
            return function(*args, **kwargs)
        graph = Graph()
        with graph.active():
            result: Tensor | tuple[Tensor, ...] = function(*args, **kwargs)
            if isinstance(result, Tensor):
                return cast(R, graph.run([result])[0])
            return cast(R, tuple(graph.run(list(result))))

    return op


def current() -> Graph:
    """The graph that `one_call` or a trace is recording."""
    return cast(Graph, recording.get())


def _session_of(stored: list[Tensor]) -> Session:
    """Where an op runs. Any session can read a shared tensor, so those have the last say."""
    if stored:
        return min(stored, key=lambda tensor: tensor._name.startswith("shared/"))._session
    if entered.get():
        return entered.get()[-1]
    raise InvalidArgument(
        "this op has no tensor to say which session it is for: call it inside "
        "`with client.session()` on this thread, or pass a tensor or `session=`",
        "SESSION_REQUIRED",
    )


class _Names:
    """Gives each value of a graph a name of its own."""

    def __init__(self, stored: list[Tensor], labels: Mapping[Tensor, str]) -> None:
        self._labels = labels
        self._given = {tensor: tensor._name for tensor in stored}
        self._taken = set(self._given.values())

    def is_free(self, value: Tensor, name: str) -> bool:
        return value not in self._given and name not in self._taken

    def impose(self, value: Tensor, name: str) -> None:
        self._given[value] = name
        self._taken.add(name)

    def give(self, value: Tensor, name: str) -> str:
        while name in self._taken:
            name += "_"
        self.impose(value, name)
        return name

    def of(self, value: Tensor) -> str:
        start = f"{self._labels[value]}:" if value in self._labels else "t"
        return self._given.get(value) or self.give(value, f"{start}{len(self._given)}")


def _tensors(field: object) -> Iterator[Tensor]:
    if isinstance(field, Tensor):
        yield field
    elif isinstance(field, dict | list):
        for item in field.values() if isinstance(field, dict) else field:
            yield from _tensors(item)


def _named(field: object, name_of: Callable[[Tensor], str]) -> object:
    if isinstance(field, Tensor):
        return name_of(field)
    if isinstance(field, dict):
        return {key: _named(item, name_of) for key, item in field.items()}
    if isinstance(field, list):
        return [_named(item, name_of) for item in field]
    return field
