"""Converts a parameter's type between text, such as "i64[batch, length]", and its message."""

from __future__ import annotations

import re
from collections.abc import Collection

from tenside._dtypes import DtypeLike, from_wire, to_wire
from tenside._errors import InvalidArgument
from tenside.v1.tensor_pb2 import Size, TensorType

_TYPE = re.compile(r"\s*(?P<dtype>\w*|\?)\s*(?:\[(?P<axes>[^\]]*)\])?\s*")
# Tells a type from any other annotation. It also matches a misspelt dtype, so that one is reported.
_TYPE_ANNOTATION = re.compile(r"(bool|string|(bf|[fiuq])\d\w*)\s*(\[.*)?|\[.*")


def parse_type(parameter: str, declared: DtypeLike) -> TensorType:
    """Converts a type's text, or a dtype, to its message. `parameter` is named in errors."""
    try:
        if not isinstance(declared, str):
            return TensorType(dtype=to_wire(declared), any_shape=True)
        return _parse_text(declared)
    except InvalidArgument as error:
        raise InvalidArgument(f"the type of {parameter!r}: {error}", error.reason) from None


def _parse_text(text: str) -> TensorType:
    found = _TYPE.fullmatch(text)
    if not found or not text.strip():
        raise InvalidArgument(
            f"{text!r} is not a type such as 'f32', 'f32[]' or 'i64[batch, ?, 3]'",
            "INVALID_PROGRAM",
        )
    dtype = None if found["dtype"] in ("", "?") else to_wire(found["dtype"])
    if found["axes"] is None:
        return TensorType(dtype=dtype, any_shape=True)
    axes = found["axes"].split(",") if found["axes"].strip() else []
    return TensorType(dtype=dtype, shape=[_parse_axis(axis.strip()) for axis in axes])


def _parse_axis(text: str) -> Size:
    if text == "?":
        return Size()
    if text.isidentifier():
        return Size(name=text)
    if text.isdecimal() and int(text) < 2**63:
        return Size(value=int(text))
    raise InvalidArgument(f"an axis is a length, a name or ?, not {text!r}", "INVALID_PROGRAM")


def format_type(declared: TensorType) -> str:
    """The reverse of `parse_type`."""
    dtype = str(from_wire(declared.dtype)) if declared.dtype else ""
    if declared.any_shape:
        return dtype or "?"
    axes = (
        str(axis.value) if axis.HasField("value") else axis.name or "?" for axis in declared.shape
    )
    return f"{dtype}[{', '.join(axes)}]"


def type_in_annotation(annotation: object) -> str | None:
    """Finds the type in `x: "f32[n]"` or `x: Annotated[Tensor, "f32[n]"]`, if there is one."""
    if isinstance(annotation, str):
        # With `from __future__ import annotations` this is source text. It is not evaluated, since
        # it may use names that only a type checker imports.
        texts = re.findall(r"""["']([^"']*)["']""", annotation) or [annotation]
    else:
        texts = [item for item in getattr(annotation, "__metadata__", ()) if isinstance(item, str)]
    return next((text for text in texts if _TYPE_ANNOTATION.fullmatch(text)), None)


def rename_shadowing_sizes(
    types: Collection[TensorType], tensor_names: set[str], parameters: Collection[str]
) -> None:
    """Appends underscores to each size name that would shadow a tensor that the program reads."""
    axes = [axis for declared in types for axis in declared.shape]
    size_names = {axis.name for axis in axes}
    taken = {*tensor_names, *parameters, *size_names}
    for name in sorted(size_names & tensor_names):
        unique = name
        while unique in taken:
            unique += "_"
        taken.add(unique)
        for axis in axes:
            if axis.name == name:
                axis.name = unique
