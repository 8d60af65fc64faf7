"""The ops that create tensors.

Most have no tensor operand from which to infer a session, so they take `session`. It defaults to
the session that is tracing, or else to the innermost `with client.session()` on this thread.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from tenside._arrays import as_array
from tenside._dtypes import STRING_KINDS, Dtype, DtypeLike
from tenside._errors import InvalidArgument
from tenside._graph import is_tracing
from tenside._manipulation import astype, to_device
from tenside._placeholders import TracedDtype, TracedSize, is_dynamic
from tenside._session import Session
from tenside._sizes import to_size
from tenside._steps import as_number
from tenside._tensor import (
    Operand,
    Size,
    SupportsDLPack,
    Tensor,
    apply_op,
    current_graph,
    single_rpc,
)

Shape: TypeAlias = "Size | Sequence[Size]"


@single_rpc
def asarray(
    obj: Operand,
    /,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """Converts an array, a number, a string or nested lists to a tensor. Floats become f32."""
    if is_dynamic(obj):
        x = _place(current_graph().as_value(obj), None, session)
        x = x if device is None else to_device(x, device)
    else:
        array = as_array(obj, "f64" if isinstance(dtype, TracedDtype) else dtype)
        if array.dtype.kind in STRING_KINDS:
            # Strings can be neither converted nor moved, not even to what they already are.
            dtype = None if not isinstance(dtype, TracedDtype) and Dtype.string == dtype else dtype
            device = None if device == "cpu" else device
        x = _place(current_graph().as_value(array), device, session)
    return x if dtype is None else astype(x, dtype)


def from_dlpack(
    x: SupportsDLPack,
    /,
    *,
    device: str | None = None,
    copy: bool | None = None,
    session: Session | None = None,
) -> Tensor:
    """Copies another library's array to the server. `copy=False` raises `BufferError`."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{type(x).__name__} has no __dlpack__: use asarray")
    if copy is False:
        raise BufferError("tensors are on the server, so an import is a copy: remove copy=False")
    return asarray(x, device=device, session=session)


def full(
    shape: Shape,
    fill_value: float,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """A tensor filled with `fill_value`, whose type sets the default dtype: bool, i64 or f32."""
    if dtype is None:
        dtype = as_array(fill_value).dtype
    return _create("create", dtype, device, session, shape=shape, fill=fill_value)


def zeros(
    shape: Shape,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """A tensor of zeros. The default dtype is f32."""
    return full(shape, 0.0, dtype=dtype, device=device, session=session)


def ones(
    shape: Shape,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """A tensor of ones. The default dtype is f32."""
    return full(shape, 1.0, dtype=dtype, device=device, session=session)


def full_like(
    x: Operand, /, fill_value: float, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """A tensor filled with `fill_value`, with the shape of `x` and by default its dtype."""
    return _create("create", dtype, device, None, like=x, fill=fill_value)


def zeros_like(
    x: Operand, /, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """A tensor of zeros, with the shape of `x` and by default its dtype."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(
    x: Operand, /, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """A tensor of ones, with the shape of `x` and by default its dtype."""
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: float | Tensor,
    /,
    stop: float | Tensor | None = None,
    step: float = 1,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """The values `start`, `start + step`, ... up to but excluding `stop`.

    The default dtype is i64, or f32 if any of the three is a float.

    A bound may be a traced size or a tensor with one element, which must be whole.
    """
    if stop is None:
        start, stop = 0, start
    if is_tracing():
        start, stop = _traced_bounds(start, stop)
    if dtype is None and any(isinstance(as_number(x), float) for x in (start, stop, step)):
        dtype = "f32"
    return _create("arange", dtype, device, session, start=start, stop=stop, step=step)


def _cast_range_checked(
    values: Tensor, dtype: DtypeLike, start: TracedSize | float, step: float
) -> Tensor:
    """Converts the result of an `arange` to `dtype`, failing the run if its values do not fit.

    Clipping to the first and last value changes no element. It is there because the server rejects
    a bound of `clip` that the dtype cannot hold.
    """
    last_index = apply_op("maximum", a=size_of(values, 0) - 1, b=0)
    ends = [start, apply_op("add", a=last_index * step, b=start)]
    low, high = ends if step > 0 else ends[::-1]
    return apply_op("clip", input=astype(values, dtype), min=low, max=high)


def _traced_bounds(start: Any, stop: Any) -> tuple[Any, Any]:
    """Converts the bounds of a traced `arange` to numbers and sizes."""
    start, stop = (to_size(x) if isinstance(x, Tensor) else x for x in (start, stop))
    if isinstance(start, TracedSize) and isinstance(stop, TracedSize):
        # The result belongs on the device of `stop`, but a step runs on that of its first size.
        start = stop * 0 + start
    return start, stop


def linspace(
    start: float,
    stop: float,
    /,
    num: Size,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
    session: Session | None = None,
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`. The default dtype is f32."""
    fields = {"start": start, "stop": stop, "count": num, "exclude_stop": not endpoint}
    return _create("linspace", dtype, device, session, **fields)


def eye(
    n_rows: Size,
    n_cols: Size | None = None,
    /,
    *,
    k: int = 0,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere. The default dtype is f32."""
    return _create("eye", dtype, device, session, rows=n_rows, columns=n_cols, diagonal=k)


def random_uniform(
    shape: Shape,
    *,
    seed: int,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """Uniform random floats in `[low, high)`, by default f32. `seed` determines the values."""
    fields = {"shape": shape, "seed": seed, "low": low, "high": high}
    return _create("random_uniform", dtype, device, session, **fields)


def random_normal(
    shape: Shape,
    *,
    seed: int,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """Normally distributed random floats, by default f32. `seed` determines the values."""
    fields = {"shape": shape, "seed": seed, "mean": mean, "std": std}
    return _create("random_normal", dtype, device, session, **fields)


def size_of(x: Operand, /, axis: int) -> Tensor:
    """The length of an axis, as an i64 tensor of rank 0."""
    return apply_op("size_of", input=x, axis=operator.index(axis))


@single_rpc
def _create(
    op: str, dtype: DtypeLike | None, device: str | None, session: Session | None, **fields: object
) -> Tensor:
    """Applies a creation op. For a traced dtype, it creates i64 or f64 values and converts them."""
    # `random_uniform` does not accept a traced dtype, because the conversion could round a value up
    # to `high`, which is excluded.
    if isinstance(dtype, TracedDtype) and op != "random_uniform":
        numbers = [as_number(value) for value in fields.values()]
        is_integral = op in ("create", "arange") and not any(isinstance(x, float) for x in numbers)
        wide_dtype = "i64" if is_integral else "f64"
        values = _create(op, wide_dtype, device, session, **fields)
        if op == "arange":
            return _cast_range_checked(values, dtype, fields["start"], fields["step"])
        if op == "create" and (fill := fields["fill"]) not in (0, 1):
            # The clip changes no element, but fails the run if the dtype cannot hold `fill`.
            return apply_op("clip", input=astype(values, dtype), min=fill, max=fill)
        return astype(values, dtype)
    return _place(apply_op(op, dtype=dtype, **fields), device, session)


def use_session(session: Session | None) -> None:
    """Applies an op's `session` argument to the graph."""
    if session is None:
        return
    graph = current_graph()
    if graph.tracing and session._core is not graph.session:
        raise InvalidArgument(
            "inside a trace, session= must be the session that is tracing", "INVALID_REQUEST"
        )
    graph.session = session._core


def _place(x: Tensor, device: str | None, session: Session | None) -> Tensor:
    """Applies a creation op's `device` and `session` arguments to its result and to the graph."""
    use_session(session)
    graph = current_graph()
    if not graph.tracing:
        graph.device = device or graph.device
    # A step with an operand, such as `like`, runs on that operand's device rather than on the
    # request's, so the result has to be moved explicitly.
    return x if device is None else to_device(x, device)
