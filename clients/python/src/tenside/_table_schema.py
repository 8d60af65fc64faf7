"""Converts between a table's columns as Python spells them and as the server does."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tenside._arrays import as_operand_of
from tenside._dtypes import Dtype, DtypeLike, from_wire, to_wire
from tenside._errors import InvalidArgument
from tenside.v1 import table_pb2 as pb

KEY = "key"
_SHAPED_TYPE = re.compile(r"(?P<dtype>\w+)\[(?P<sizes> *\d+ *(, *\d+ *)*)\]")

# A dtype, or a dtype and the shape of one row's value, as a pair or as a text such as "f32[384]".
ColumnLike: TypeAlias = "DtypeLike | tuple[DtypeLike, int | Sequence[int]]"
Index: TypeAlias = Literal["bits"]


class ColumnType(NamedTuple):
    """A column's dtype, and the shape of one row's value."""

    dtype: Dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


def encode_columns(
    columns: Mapping[str, ColumnLike], index: Mapping[str, Index]
) -> list[pb.Column]:
    """Converts the `columns` and the `index` of `Session.create_table`."""
    for name, kind in index.items():
        if name not in columns:
            raise InvalidArgument(f"index names {name!r}, which is no column", "INVALID_ATTRIBUTE")
        if kind != "bits":
            raise InvalidArgument(
                f"the index of {name!r} must be 'bits', not {kind!r}", "INVALID_ATTRIBUTE"
            )
    return [_encode_column(name, declared, name in index) for name, declared in columns.items()]


def _encode_column(name: str, declared: Any, has_index: bool) -> pb.Column:
    try:
        if isinstance(declared, str) and (found := _SHAPED_TYPE.fullmatch(declared)):
            declared = (found["dtype"], [int(size) for size in found["sizes"].split(",")])
        dtype, shape = declared if isinstance(declared, tuple | list) else (declared, ())
        sizes = list(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        wire_dtype = to_wire(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"the column {name!r} needs a dtype, or a pair such as ('f32', [384]): {error}",
            getattr(error, "reason", "INVALID_ATTRIBUTE"),
        ) from None
    index = pb.COLUMN_INDEX_BITS if has_index else None
    return pb.Column(name=name, dtype=wire_dtype, shape=sizes, index=index)


def decode_columns(handle: pb.TableHandle) -> dict[str, ColumnType]:
    """The types of the keys and of the columns, in the table's order."""
    columns = {x.name: ColumnType(from_wire(x.dtype), tuple(x.shape)) for x in handle.columns}
    return {KEY: ColumnType(from_wire(handle.key_dtype), ()), **columns}


def as_values_of(values: object, dtype: Dtype) -> object:
    """Converts Python numbers and lists to a dtype that the server takes for a column's."""
    if dtype in (Dtype.string, Dtype.f64):
        return as_operand_of(values, dtype)
    holds_floats = dtype.name.startswith(("f", "bf", "q"))
    return as_operand_of(values, Dtype.f32) if holds_floats else values
