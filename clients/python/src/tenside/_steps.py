"""Converts an op's Python arguments to the fields of its step, using the protobuf descriptors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from tenside._dtypes import to_wire
from tenside._errors import InvalidArgument, TraceError, unsupported
from tenside._graph import Graph
from tenside._placeholders import TracedDtype, TracedShape, TracedSize, is_dynamic
from tenside._value import V
from tenside.v1.step_pb2 import Step


def record_op(graph: Graph[V], op: str, /, **arguments: object) -> V:
    """Adds a step to `graph` and returns its output.

    `op` is the name of a field of `Step`, and `arguments` fill that field's message. An argument
    that is None is left unset.
    """
    return record_multi_output_op(graph, op, 1, **arguments)[0]


def record_multi_output_op(
    graph: Graph[V], op: str, output_count: int, /, **arguments: object
) -> list[V]:
    """Like `record_op`, for an op with `output_count` outputs."""
    message = Step.DESCRIPTOR.fields_by_name[op].message_type
    if op in ("equal", "not_equal", "isin"):
        arguments = dict(zip(arguments, _type_empty_lists(graph, arguments.values()), strict=True))
    elif op in ("concat", "stack"):
        arguments["inputs"] = _type_empty_lists(graph, cast(Iterable[object], arguments["inputs"]))
    fields = _convert_message(graph, message, arguments)
    return graph.add_node(op, fields, output_count, arguments.get("tokenizer"))


def _type_empty_lists(graph: Graph[V], operands: Iterable[object]) -> list[object]:
    """Gives each `[]` the dtype of another operand, which may be known only at run time."""
    operands = list(operands)
    is_empty = [isinstance(x, list | tuple) and not x for x in operands]
    if all(is_empty) or not any(is_empty):
        return operands
    index = is_empty.index(False)
    if as_number(operands[index]) is not None:
        return operands
    operands[index] = graph.as_value(operands[index])
    rows = record_op(graph, "expand_dims", input=operands[index], axes=[0])
    no_rows = record_op(graph, "slice", input=rows, ranges=[{"axis": 0, "stop": 0}])
    vector = record_op(graph, "flatten", input=no_rows, start_axis=0, end_axis=-1)
    return [vector if empty else x for x, empty in zip(operands, is_empty, strict=True)]


def as_number(value: object) -> int | float | None:
    """Converts a Python or NumPy scalar to a Python number. Returns None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int):
        return int(value)
    return value if isinstance(value, float) else None


def as_size_list(value: Any) -> list[Any]:
    """Converts one size, or several, to a list. A tensor counts as one size."""
    return [value] if is_dynamic(value) or as_number(value) is not None else list(value)


def _convert_message(
    graph: Graph[V], message: Any, arguments: Mapping[str, object]
) -> dict[str, Any]:
    """Converts `arguments` to the fields of the message that the descriptor `message` describes.

    Some arguments have several fields, and the Python type chooses among them:

    - An operand `a` may be a tensor (`a`), a float (`a_value`) or an integer (`a_int_value`).
    - A number `fill` may be a float (`fill`) or an integer (`int_fill`).
    - A traced shape or dtype is passed as the tensor that it came from (`like`).
    - A size `k` may be an integer (`k`), or a traced size or a tensor (`dynamic_k`).
    """
    descriptors = message.fields_by_name
    fields: dict[str, Any] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        takes_scalar = f"{name}_value" in descriptors
        if (isinstance(value, TracedShape) and "like" in descriptors) or (
            isinstance(value, TracedDtype) and message.name == "ToDtype"
        ):
            fields["like"] = graph.as_value(value.tensor)
        elif takes_scalar and isinstance(value, TracedSize):
            fields[name] = graph.as_value(value)
        elif takes_scalar and (number := as_number(value)) is not None:
            if _needs_u64(number):
                fields[name] = graph.as_value(np.array(number, np.uint64))
            else:
                fields[f"{name}_int_value" if _is_i64(number) else f"{name}_value"] = number
        elif f"dynamic_{name}" in descriptors and _is_repeated(descriptors[name]):
            fields |= _convert_sizes(graph, name, value)
        elif f"dynamic_{name}" in descriptors and is_dynamic(value):
            fields[f"dynamic_{name}"] = graph.as_value(value)
        elif f"int_{name}" in descriptors:
            number = _require_number(name, value)
            if _needs_u64(number):
                raise unsupported(f"{name}={number}, which neither an i64 nor a double can hold")
            fields[f"int_{name}" if _is_i64(number) else name] = number
        elif _is_repeated(descriptors[name]):
            items: Any = [value] if as_number(value) is not None else value
            fields[name] = [_convert_field(graph, descriptors[name], item) for item in items]
        else:
            fields[name] = _convert_field(graph, descriptors[name], value)
    return fields


def _convert_sizes(graph: Graph[V], name: str, value: object) -> dict[str, Any]:
    """Converts a list of sizes, such as a shape, to the field `name` or to its `dynamic_` twin."""
    sizes = as_size_list(value)
    if not any(map(is_dynamic, sizes)):
        return {name: [operator.index(size) for size in sizes]}
    messages = [
        {"name": graph.as_value(size)} if is_dynamic(size) else {"value": operator.index(size)}
        for size in sizes
    ]
    return {f"dynamic_{name}": messages}


def _is_repeated(field: Any) -> bool:
    # Some supported releases of protobuf lack `field.label`, and others lack `field.is_repeated`.
    return isinstance(field.default_value, list)


def _convert_field(graph: Graph[V], field: Any, value: Any) -> object:
    if field.message_type:
        return _convert_message(graph, field.message_type, value)
    if field.enum_type:
        return to_wire(value) if field.enum_type.name == "Dtype" else _enum_number(field, value)
    if field.type == field.TYPE_STRING:
        if field.name == "tokenizer":
            return value.name
        # Every other string field of an op, except these, is the name of a tensor or a table.
        return value if field.name in ("device", "column") else graph.as_value(value)
    if field.type == field.TYPE_BOOL:
        return bool(value)
    if field.type == field.TYPE_DOUBLE:
        return _require_number(field.name, value)
    return operator.index(value)


def _require_number(name: str, value: object) -> int | float:
    if isinstance(value, TracedSize):
        raise TraceError(f"{name} must be a constant, but a traced size is known only at run time")
    number = as_number(value)
    if number is None:
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return number


def _enum_number(field: Any, word: str) -> int:
    """Finds an enum value by its lower-case name without the prefix: "fast" for PRECISION_FAST."""
    unspecified, *values = field.enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    choices = {value.name.removeprefix(prefix).lower(): value.number for value in values}
    if word not in choices:
        raise InvalidArgument(
            f"{field.name} must be one of {', '.join(choices)}, not {word!r}", "INVALID_ATTRIBUTE"
        )
    return int(choices[word])


def _is_i64(number: float) -> bool:
    return isinstance(number, int) and -(2**63) <= number < 2**63


def _needs_u64(number: float) -> bool:
    """Whether `number` fits exactly in a u64, but in neither an i64 nor a double."""
    return isinstance(number, int) and 2**63 <= number < 2**64 and float(number) != number
