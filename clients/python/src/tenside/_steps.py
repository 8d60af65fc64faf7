"""Turns an op's Python arguments into the fields of its step, as the proto's own types direct."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenside._dtypes import to_wire
from tenside._errors import InvalidArgument, TraceError, unsupported
from tenside._graph import current, one_call
from tenside._tensor import Tensor
from tenside._traced import Size, TracedDtype, TracedShape
from tenside.v1.step_pb2 import Step


def apply(op: str, /, **arguments: object) -> Tensor:
    """Runs or records the op that `Step` calls `op`. An argument that is None is left unset."""
    return apply_many(op, 1, **arguments)[0]


@one_call
def apply_many(op: str, count: int, /, **arguments: object) -> tuple[Tensor, ...]:
    """`apply`, for an op with `count` outputs."""
    message = Step.DESCRIPTOR.fields_by_name[op].message_type
    return tuple(current().add(op, _fields(message, arguments), count))


def as_number(value: object) -> int | float | None:
    """A Python or NumPy scalar as a Python number, and None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int):
        return int(value)
    return value if isinstance(value, float) else None


def _fields(message: Any, arguments: Mapping[str, object]) -> dict[str, Any]:
    known = message.fields_by_name
    fields: dict[str, Any] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        takes_scalar = f"{name}_value" in known
        if (isinstance(value, TracedShape) and "like" in known) or (
            isinstance(value, TracedDtype) and message.name == "ToDtype"
        ):
            fields["like"] = current().operand(value.tensor)
        elif takes_scalar and isinstance(value, Size):
            fields[name] = current().operand(value.value)
        elif takes_scalar and (number := as_number(value)) is not None:
            if _needs_u64(number):
                fields[name] = current().operand(np.array(number, np.uint64))
            else:
                fields[f"{name}_int_value" if _is_i64(number) else f"{name}_value"] = number
        elif f"int_{name}" in known:
            number = _attribute(name, value)
            if _needs_u64(number):
                raise unsupported(f"{name}={number}, which neither an i64 nor a double can hold")
            fields[f"int_{name}" if _is_i64(number) else name] = number
        elif _is_repeated(known[name]):
            items: Any = [value] if as_number(value) is not None else value
            fields[name] = [_field(known[name], item) for item in items]
        else:
            fields[name] = _field(known[name], value)
    return fields


def _is_repeated(field: Any) -> bool:
    # `label` and `is_repeated` are each missing from some of the protobuf releases in use.
    return isinstance(field.default_value, list)


def _field(field: Any, value: Any) -> object:
    if field.message_type:
        return _fields(field.message_type, value)
    if field.enum_type:
        return to_wire(value) if field.enum_type.name == "Dtype" else _choice(field, value)
    if field.type == field.TYPE_STRING:
        return value if field.name == "device" else current().operand(value)
    if field.type == field.TYPE_BOOL:
        return bool(value)
    if field.type == field.TYPE_DOUBLE:
        return _attribute(field.name, value)
    return operator.index(value)


def _attribute(name: str, value: object) -> int | float:
    if isinstance(value, Size):
        raise TraceError(f"{name} is fixed when a program is traced, and a traced size is not")
    number = as_number(value)
    if number is None:
        raise TypeError(f"{name} is a number, not {type(value).__name__}")
    return number


def _choice(field: Any, word: str) -> int:
    """The enum value that Python spells without its prefix: "fast" for PRECISION_FAST."""
    unspecified, *values = field.enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    choices = {value.name.removeprefix(prefix).lower(): value.number for value in values}
    if word not in choices:
        raise InvalidArgument(
            f"{field.name} is {word!r}, not one of {', '.join(choices)}", "INVALID_ATTRIBUTE"
        )
    return int(choices[word])


def _is_i64(number: float) -> bool:
    return isinstance(number, int) and -(2**63) <= number < 2**63


def _needs_u64(number: float) -> bool:
    return isinstance(number, int) and 2**63 <= number < 2**64 and float(number) != number
