"""`Graph`: records ops, and serializes them as protobuf steps.

Every op records its steps in the active graph. `Session.program` records a whole function in one
graph and stores it. Outside a trace, each op gets a graph of its own, which is run immediately. So
one implementation of an op serves both eager calls and tracing.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, cast

from tenside._arrays import HostNumbers, HostTensor, as_array, encode_array
from tenside._errors import TraceError
from tenside._labels import caller_label
from tenside._placeholders import TracedSize, refuse_formatted_placeholders
from tenside._session_core import SessionCore
from tenside._strings import HostStrings
from tenside._value import DeferredSteps, TableName, V, Value
from tenside.v1.step_pb2 import Step
from tenside.v1.tensor_pb2 import TensorType

# The ops that are kept though nothing reads their outputs. A callee may write to a table, or be
# replaced by one that does.
_OPS_THAT_MAY_WRITE = ("table_upsert", "table_delete", "call")


@dataclasses.dataclass
class Node:
    """One recorded step. `fields` holds values where the protobuf message will hold their names."""

    op: str
    fields: dict[str, Any]
    outputs: Sequence[Value]
    label: str
    # The program that a `call` step runs, or the tokenizer that the step uses.
    callee: object = None

    def to_step(self, name_of: Callable[[Value], str]) -> Step:
        op: dict[str, Any] = {self.op: _with_names(self.fields, name_of)}
        return Step(outputs=[name_of(output) for output in self.outputs], label=self.label, **op)


@dataclasses.dataclass
class SerializedGraph:
    """A graph in the form that a Run or RegisterProgram request needs."""

    steps: list[Step]
    # The names of the graph's inputs, in the order in which they were added.
    input_names: list[str]
    # The arrays to send with an eager call, by input name.
    input_data: dict[str, HostTensor]
    # The tensors and the tables on the server that the steps name.
    stored_tensors: list[Value]
    # The programs and tokenizers that the steps name.
    callees: list[object]


class Graph(Generic[V]):
    """A list of ops in the order of their calls. Values are named only when it is serialized.

    `value_type` is the class of the symbolic values that the graph creates. `session` and `device`
    say where an eager graph runs; if they are None, its operands decide.
    """

    def __init__(
        self, value_type: type[V], session: SessionCore | None = None, *, tracing: bool = False
    ) -> None:
        self.value_type = value_type
        self.session = session
        self.tracing = tracing
        self.device: str | None = None
        self.clear()

    def clear(self) -> None:
        """Forgets all that was recorded, which may keep tensors from being released."""
        self.nodes: list[Node] = []
        self._input_names: dict[Value, str] = {}
        self.input_data: dict[Value, HostTensor] = {}
        self._constants: dict[tuple[Any, ...], V] = {}
        self._name_prefixes: dict[Value, str] = {}
        # The values that stand for deferred tensors, with their tables.
        self.included: dict[Value, TableName] = {}
        # Every value that came in with the steps of those tensors.
        self._borrowed: set[Value] = set()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Makes this the graph in which this thread's ops are recorded.

        On exit the graph is emptied, so that it does not keep any tensor from being released.
        """
        token = active_graph.set(self)
        try:
            yield
        finally:
            active_graph.reset(token)
            self.clear()

    def add_input(self, name: str, declared_type: TensorType | None = None) -> V:
        """Adds an input. It is called `name`, unless that would shadow a tensor that is read."""
        value = self.value_type._symbolic(self, declared_type)
        self._input_names[value] = name
        return value

    def as_value(self, operand: object) -> V:
        """Returns a tensor unchanged, and adds an array, a list, a number or a string.

        That becomes an input of an eager graph, and an embedded constant of a traced one. A traced
        size gives the scalar that holds it, and a deferred tensor the output of its steps.
        """
        if isinstance(operand, TracedSize):
            operand = operand.value
        if isinstance(operand, Value):
            if operand._steps is not None:
                return cast(V, self._include(operand._steps))
            if operand._graph not in (None, self) and operand not in self.included:
                raise TraceError("a traced tensor was used outside the program that made it")
            return cast(V, operand)
        data = encode_array(as_array(operand))
        if not self.tracing:
            value = self.add_input(f"input{len(self._input_names)}")
            self.input_data[value] = data
            return value
        if isinstance(data, HostStrings):
            refuse_formatted_placeholders(data.items)
        fields = _constant_fields(data)
        key = tuple(fields.values())
        if key not in self._constants:
            self._constants[key] = self.add_node("create", fields, 1)[0]
        return self._constants[key]

    def _include(self, steps: DeferredSteps) -> Value:
        """Adds those of the steps that another deferred tensor has not brought already."""
        label = self._label()
        for value, data in steps.input_data.items():
            if value in self._borrowed:
                continue
            self._borrowed.add(value)
            if self.tracing:
                self.nodes.append(Node("create", _constant_fields(data), [value], label))
            else:
                self._input_names[value] = f"input{len(self._input_names)}"
                self.input_data[value] = data
        for node in steps.nodes:
            if node.outputs[0] not in self._borrowed:
                self._borrowed.update(node.outputs)
                self.nodes.append(dataclasses.replace(node, label=label) if label else node)
        self._name_prefixes.update(steps.name_prefixes)
        self.included[steps.output] = steps.table
        return steps.output

    def own_nodes(self) -> list[Node]:
        """The nodes that did not come in with a deferred tensor."""
        return [node for node in self.nodes if self._borrowed.isdisjoint(node.outputs)]

    def extract(self, output: Value, table: TableName) -> DeferredSteps:
        """The steps of an eager graph, for later runs. Arrays are copied, since they may change."""
        input_data = {
            value: data._replace(data=data.data.copy())
            if isinstance(data, HostNumbers) and value not in self._borrowed
            else data
            for value, data in self.input_data.items()
        }
        prefixes = dict(self._name_prefixes)
        return DeferredSteps(table, tuple(self.nodes), input_data, prefixes, output)

    def add_node(
        self, op: str, fields: dict[str, Any], output_count: int, callee: object = None
    ) -> list[V]:
        """Records a step and returns its outputs. `fields` has values where the step has names."""
        outputs = [self.value_type._symbolic(self) for _ in range(output_count)]
        node = Node(op, fields, outputs, self._label(), callee)
        if self.tracing:
            # Build the step once now, so that a bad attribute raises at the line that passed it.
            node.to_step(lambda _: "")
        self.nodes.append(node)
        return outputs

    def _label(self) -> str:
        """An eager step needs no label, since its error is raised at the line that made it."""
        return caller_label() if self.tracing else ""

    def set_name_prefix(self, value: Value, prefix: str) -> None:
        """Makes an intermediate value's name start with `prefix`, for use in error messages."""
        self._name_prefixes[value] = prefix

    def serialize(self, results: Mapping[str, Value]) -> SerializedGraph:
        """Returns the writes, and what they and `results` need. No name shadows a tensor in use."""
        needed = dict.fromkeys(results.values())
        nodes = []
        for node in reversed(self.nodes):
            if node.op in _OPS_THAT_MAY_WRITE or any(output in needed for output in node.outputs):
                nodes.append(node)
                needed.update(dict.fromkeys(values_in(node.fields)))
        nodes.reverse()

        stored_tensors = [value for value in needed if value._graph is None]
        names = _NameTable(stored_tensors, self._name_prefixes)
        input_names = [names.assign_unique(x, name) for x, name in self._input_names.items()]
        # A result cannot take its name directly if its value is already named or the name is taken.
        # It then goes through two views (slices without ranges) at the end: to a temporary, and to
        # its name. All temporaries come first, so no value is shadowed before it has been read.
        to_temporaries = []
        to_results = []
        for name, value in results.items():
            if names.can_assign(value, name):
                names.assign(value, name)
            else:
                temporary = Value._symbolic(self)
                result = Value._symbolic(self)
                names.assign(result, name)
                to_temporaries.append(Node("slice", {"input": value}, [temporary], self._label()))
                to_results.append(Node("slice", {"input": temporary}, [result], self._label()))
        steps = [node.to_step(names.name_of) for node in nodes + to_temporaries + to_results]
        input_data = {names.name_of(value): data for value, data in self.input_data.items()}
        callees = [node.callee for node in nodes if node.callee is not None]
        return SerializedGraph(steps, input_names, input_data, stored_tensors, callees)


# The graph in which this thread's ops are being recorded, if any.
active_graph: ContextVar[Graph[Any] | None] = ContextVar("tenside.active_graph", default=None)


def is_tracing() -> bool:
    """Whether this thread is inside `Session.program`."""
    graph = active_graph.get()
    return graph is not None and graph.tracing


class _NameTable:
    """Assigns a name to each value of a graph."""

    def __init__(self, stored_tensors: list[Value], prefixes: Mapping[Value, str]) -> None:
        self._prefixes = prefixes
        self._names = {tensor: tensor._name for tensor in stored_tensors}
        self._taken = set(self._names.values())

    def can_assign(self, value: Value, name: str) -> bool:
        """Whether `value` has no name yet and no other value has `name`."""
        return value not in self._names and name not in self._taken

    def assign(self, value: Value, name: str) -> None:
        """Gives `value` exactly this name, even if that shadows another value."""
        self._names[value] = name
        self._taken.add(name)

    def assign_unique(self, value: Value, name: str) -> str:
        """Gives `value` this name, with underscores appended until it is unique."""
        while name in self._taken:
            name += "_"
        self.assign(value, name)
        return name

    def name_of(self, value: Value) -> str:
        """Returns the name of `value`, and makes one up if it has none yet."""
        prefix = f"{self._prefixes[value]}:" if value in self._prefixes else "t"
        return self._names.get(value) or self.assign_unique(value, f"{prefix}{len(self._names)}")


def _constant_fields(data: HostTensor) -> dict[str, Any]:
    """The fields of the `create` step that gives `data`."""
    return data.constant_fields() if isinstance(data, HostStrings) else data.proto_fields()


def values_in(field: object) -> Iterator[Value]:
    """Yields every value in a node's field, at any depth."""
    if isinstance(field, Value):
        yield field
    elif isinstance(field, dict | list):
        for item in field.values() if isinstance(field, dict) else field:
            yield from values_in(item)


def _with_names(field: object, name_of: Callable[[Value], str]) -> object:
    """Returns a copy of a node's field in which every value is replaced by its name."""
    if isinstance(field, Value):
        return name_of(field)
    if isinstance(field, dict):
        return {key: _with_names(item, name_of) for key, item in field.items()}
    if isinstance(field, list):
        return [_with_names(item, name_of) for item in field]
    return field
