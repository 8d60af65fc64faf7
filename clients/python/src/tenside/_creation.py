"""The ops that make tensors.

Having no operand to say which session they are for, they take `session`. It defaults to the
program being traced, or else to the innermost `with client.session()` of this thread.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from tenside._arrays import as_array
from tenside._dtypes import DtypeLike
from tenside._errors import InvalidArgument, TraceError
from tenside._manipulation import astype, concat, tile, to_device
from tenside._placeholders import TracedDtype, TracedSize, linear_terms
from tenside._session import Session
from tenside._steps import as_number
from tenside._tensor import (
    Operand,
    SupportsDLPack,
    Tensor,
    apply_op,
    current_graph,
    single_rpc,
)

Shape: TypeAlias = "int | Sequence[int]"


@single_rpc
def asarray(
    obj: Operand,
    /,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """An array, a number or nested lists as a tensor. Python's floats become f32."""
    if isinstance(obj, Tensor):
        x = _placed(obj, None, session)
        x = x if device is None else to_device(x, device)
    else:
        array = as_array(obj, "f64" if isinstance(dtype, TracedDtype) else dtype)
        x = _placed(current_graph().as_value(array), device, session)
    return x if dtype is None else astype(x, dtype)


def from_dlpack(
    x: SupportsDLPack,
    /,
    *,
    device: str | None = None,
    copy: bool | None = None,
    session: Session | None = None,
) -> Tensor:
    """Another library's array as a tensor. It goes to the server, so `copy=False` raises."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{type(x).__name__} has no __dlpack__: use asarray")
    if copy is False:
        raise BufferError("a tensor is on the server, so an import is a copy: drop copy=False")
    return asarray(x, device=device, session=session)


def full(
    shape: Shape,
    fill_value: float,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """One value throughout. By default it is a bool, an i64 or an f32, as `fill_value` is."""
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
    """Zeros, by default f32."""
    return full(shape, 0.0, dtype=dtype, device=device, session=session)


def ones(
    shape: Shape,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """Ones, by default f32."""
    return full(shape, 1.0, dtype=dtype, device=device, session=session)


def full_like(
    x: Operand, /, fill_value: float, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """One value in the shape of `x`, and by default in its dtype."""
    return _create("create", dtype, device, None, like=x, fill=fill_value)


def zeros_like(
    x: Operand, /, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(
    x: Operand, /, *, dtype: DtypeLike | None = None, device: str | None = None
) -> Tensor:
    """Ones in the shape of `x`, and by default in its dtype."""
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """`start`, `start + step`, ... short of `stop`: i64, or f32 if any of them is a float.

    The bounds may be traced sizes, if the distance between them is a sum of axes' lengths and a
    whole number: `arange(cache.shape[1], cache.shape[1] + new.shape[1])`.
    """
    if stop is None:
        start, stop = 0, start
    if isinstance(start, TracedSize) or isinstance(stop, TracedSize):
        values = _placed(_traced_arange(start, stop, operator.index(step)), device, session)
        return values if dtype is None else _fitted(values, dtype, start, step)
    if dtype is None and any(isinstance(as_number(x), float) for x in (start, stop, step)):
        dtype = "f32"
    return _create("arange", dtype, device, session, start=start, stop=stop, step=step)


def _fitted(values: Tensor, dtype: DtypeLike, start: TracedSize | float, step: float) -> Tensor:
    """An `arange` as `dtype`. Clipping changes nothing, but refuses bounds that it cannot hold."""
    turns = apply_op("maximum", a=size_of(values, 0) - 1, b=0)
    ends = [start, apply_op("add", a=turns * step, b=start)]
    low, high = ends if step > 0 else ends[::-1]
    return apply_op("clip", input=astype(values, dtype), min=low, max=high)


def _traced_arange(start: TracedSize | float, stop: TracedSize | float, step: int) -> Tensor:
    terms = linear_terms(stop - start if step > 0 else start - stop) or {}
    axes = [(axis, count) for axis, count in terms.items() if axis and count]
    if not terms or any(count < 0 for _, count in axes):
        raise TraceError(
            "the distance between arange's traced bounds must be a sum of axes' lengths and a "
            "whole number, since the server takes a length from an axis alone"
        )
    extra = terms.get(None, 0)
    runs = [
        apply_op("arange", length={"input": axis.tensor, "axis": axis.index}) for axis, _ in axes
    ]
    if [count for _, count in axes] == [1] and extra == 0:
        offsets = runs[0]
    else:
        # Builds some vector of the right length, to have an axis to take the length from.
        pieces = [tile(run, [count]) for run, (_, count) in zip(runs, axes, strict=True)]
        anchor = next(x.value for x in (stop, start) if isinstance(x, TracedSize))
        pieces.append(apply_op("broadcast_to", input=anchor, shape=[max(extra, 0)]))
        ruler = concat(pieces)[: extra if extra < 0 else None]
        offsets = apply_op("arange", length={"input": ruler, "axis": 0})
    if abs(step) != 1:
        offsets = offsets[:: abs(step)]
    if step < 0:
        return apply_op("subtract", a=start, b=offsets)
    return offsets if as_number(start) == 0 else apply_op("add", a=offsets, b=start)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
    session: Session | None = None,
) -> Tensor:
    """`num` evenly spaced floats, by default f32."""
    fields = {"start": start, "stop": stop, "count": num, "exclude_stop": not endpoint}
    return _create("linspace", dtype, device, session, **fields)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DtypeLike | None = None,
    device: str | None = None,
    session: Session | None = None,
) -> Tensor:
    """Ones on diagonal `k` and zeros elsewhere, by default f32."""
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
    """Uniform floats from `low` up to `high`, by default f32. A seed always gives the same ones."""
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
    """Normal floats, by default f32. A seed always gives the same ones."""
    fields = {"shape": shape, "seed": seed, "mean": mean, "std": std}
    return _create("random_normal", dtype, device, session, **fields)


def size_of(x: Operand, /, axis: int) -> Tensor:
    """The length of an axis, as an i64 tensor of rank 0."""
    return apply_op("size_of", input=x, axis=operator.index(axis))


@single_rpc
def _create(
    op: str, dtype: DtypeLike | None, device: str | None, session: Session | None, **fields: object
) -> Tensor:
    # Rounding could carry a uniform value up to its excluded bound, so that op takes no such dtype.
    if isinstance(dtype, TracedDtype) and op != "random_uniform":
        numbers = [as_number(value) for value in fields.values()]
        whole = op in ("create", "arange") and not any(isinstance(x, float) for x in numbers)
        wide = "i64" if whole else "f64"
        values = _create(op, wide, device, session, **fields)
        if op == "arange":
            return _fitted(values, dtype, fields["start"], fields["step"])
        if op == "create" and (fill := fields["fill"]) not in (0, 1):
            return apply_op("clip", input=astype(values, dtype), min=fill, max=fill)
        return astype(values, dtype)
    return _placed(apply_op(op, dtype=dtype, **fields), device, session)


def _placed(x: Tensor, device: str | None, session: Session | None) -> Tensor:
    graph = current_graph()
    if graph.tracing:
        if session is not None and session._core is not graph.session:
            raise InvalidArgument(
                "inside a trace, session= must be the session that is tracing", "INVALID_REQUEST"
            )
    else:
        graph.session = graph.session if session is None else session._core
        graph.device = device or graph.device
    # The call's device does not decide for a step with an operand, such as `like`.
    return x if device is None else to_device(x, device)
