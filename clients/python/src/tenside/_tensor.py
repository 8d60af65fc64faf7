"""`Tensor`, and `apply_op`, through which its operators and the op functions produce tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from tenside._arrays import Array, Bytes, byte_view, decode_array
from tenside._deferred import defer
from tenside._dlpack import CPU_DEVICE, check_exportable, to_capsule
from tenside._dtypes import Dtype, DtypeLike, from_wire, to_numpy
from tenside._eager import computed, run_graph
from tenside._errors import Error, InvalidArgument, TraceError, unsupported
from tenside._graph import Graph, active_graph, is_tracing
from tenside._placeholders import TRACED_TENSOR_TEXT, TracedDtype, TracedShape, TracedSize
from tenside._repr import format_tensor
from tenside._steps import record_multi_output_op
from tenside._string_transfer import fetch_strings
from tenside._strings import decode_strings, object_array
from tenside._subscripts import record_subscript
from tenside._transfer import Progress, download
from tenside._value import Value
from tenside.v1.tensor_pb2 import Size as AxisType
from tenside.v1.tensor_pb2 import TensorHandle

P = ParamSpec("P")
R = TypeVar("R", bound="Tensor | tuple[Tensor, ...]")


class SupportsDLPack(Protocol):
    """An array of another library, such as PyTorch."""

    __dlpack__: Callable[..., Any]


Operand: TypeAlias = "Tensor | npt.ArrayLike | SupportsDLPack"
# An integer, a traced size, which is typed as one, or a tensor with one element.
Size: TypeAlias = "int | Tensor"


def single_rpc(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates an op so that all the steps that it records are sent in one call.

    Inside a trace or another such op, the steps are added to the graph that is already active.
    """

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        if active_graph.get() is not None:
            return function(*args, **kwargs)
        graph = Graph(Tensor)
        with graph.activate():
            result: Tensor | tuple[Tensor, ...] = function(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else result
            tensors = defer(graph, results) or run_graph(graph, results)
            return cast(R, tensors[0] if isinstance(result, Tensor) else tuple(tensors))

    return op


def current_graph() -> Graph[Tensor]:
    """The active graph. Call this only inside a `single_rpc` function or a trace."""
    return cast("Graph[Tensor]", active_graph.get())


def apply_op(op: str, /, **arguments: object) -> Tensor:
    """Runs an op, or records it if a graph is active. The arguments are as for `record_op`."""
    return apply_multi_output_op(op, 1, **arguments)[0]


@single_rpc
def apply_multi_output_op(op: str, output_count: int, /, **arguments: object) -> tuple[Tensor, ...]:
    """Like `apply_op`, for an op with `output_count` outputs."""
    return tuple(record_multi_output_op(current_graph(), op, output_count, **arguments))


@single_rpc
def _apply_steps(record: Callable[..., Tensor], /, *operands: object) -> Tensor:
    """Like `apply_op`, for the several steps that `record(graph, *operands)` adds to a graph."""
    return record(current_graph(), *operands)


def _is_operand(value: object) -> bool:
    types = (Tensor, TracedSize, int, float, list, tuple, np.generic)
    return isinstance(value, types) or hasattr(value, "__dlpack__")


def _binary_operator(
    op: str, *, reflected: bool = False, **attributes: object
) -> Callable[[Tensor, Operand], Tensor]:
    """Builds a method such as `__add__`, or with `reflected` one such as `__radd__`."""

    def method(self: Tensor, other: Operand) -> Tensor:
        compares_string = op in ("equal", "not_equal") and isinstance(other, str | bytes)
        if not (compares_string or _is_operand(other)):
            return cast(Tensor, NotImplemented)
        a, b = (other, self) if reflected else (self, other)
        return apply_op(op, a=a, b=b, **attributes)

    return method


class Tensor(Value):
    """A reference to an immutable tensor on the server. Sessions and ops create these.

    A tensor with a generated name is released when Python drops it. A tensor with a chosen name
    follows that name: each op and each attribute access sees what the name is bound to at the time.
    A table's column, and what is computed from columns row by row, follows its table likewise.
    Inside `Session.program`, a tensor may instead stand for a value of the program being traced.
    """

    __slots__ = ()

    # Makes NumPy defer `array + tensor` to `Tensor.__radd__`, and reject `np.exp(tensor)`.
    __array_ufunc__ = None

    def __init__(self) -> None:
        raise TypeError(
            "a Tensor cannot be constructed directly: use Session.upload, Session[name] or an op"
        )

    def _is_traced(self) -> bool:
        """Whether the shape, dtype and contents are unknown until a program runs.

        During a trace this is also true for a chosen name, since it may be rebound before the run.
        """
        return self._graph is not None or (self._cached_handle is None and is_tracing())

    def _require_not_traced(self, what: str) -> None:
        if self._is_traced():
            raise TraceError(f"{what} of a traced tensor is known only when the program runs")

    def _require_number(self) -> None:
        if self._is_traced():
            raise TraceError(
                "the value of a traced tensor is known only when the program runs: use ts.where to "
                "choose by it, or ts.to_size to compute a shape from it"
            )

    def _declared_axes(self) -> Sequence[AxisType] | None:
        """The axes of a traced function's parameter, if its type gives them."""
        declared = self._declared_type
        return None if declared is None or declared.any_shape else declared.shape

    def _handle_for(self, what: str) -> TensorHandle:
        """Returns the handle. `what` names the wanted attribute, for the error in a trace."""
        self._require_not_traced(what)
        return self._current_handle()

    def _current_handle(self) -> TensorHandle:
        if self._steps is None:
            return Value._current_handle(self)
        return self._session.with_session(lambda _: Value._current_handle(computed(self)))

    def _type_for(self, what: str) -> TensorHandle:
        """Like `_handle_for`, for only the dtype and the shape. It does not read a column."""
        self._require_not_traced(what)
        describe = self._steps.describe if self._steps else None
        return (describe or self._current_handle)()

    @property
    def handle(self) -> TensorHandle:
        """A snapshot of all its metadata on the server: shape, version, size in bytes and so on."""
        handle = TensorHandle()
        handle.CopyFrom(self._handle_for("the handle"))
        return handle

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. In a trace, `shape[i]` is a size that each run computes."""
        if not self._is_traced():
            return tuple(self._type_for("the shape").shape)
        shape = cast("tuple[int, ...]", TracedShape(self, apply_op))
        if (axes := self._declared_axes()) is None:
            return shape
        return tuple(
            axis.value if axis.HasField("value") else shape[index]
            for index, axis in enumerate(axes)
        )

    @property
    def dtype(self) -> Dtype:
        """The element type. In a trace, it can be passed to `astype` and to creation functions."""
        if self._declared_type is not None and self._declared_type.dtype:
            return from_wire(self._declared_type.dtype)
        if self._is_traced():
            return cast(Dtype, TracedDtype(self))
        return from_wire(self._type_for("the dtype").dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours on each axis, in elements."""
        return tuple(self._handle_for("the layout").strides)

    @property
    def device(self) -> str:
        """The device that holds it, such as "cpu"."""
        return self._handle_for("the device").device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        if (axes := self._declared_axes()) is not None:
            return len(axes)
        return len(self._type_for("the rank").shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._type_for("the size").shape)

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix. Raises if the rank is not 2."""
        return apply_op("transpose", input=self, axes=(1, 0))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return apply_op("transpose", input=self)

    def astype(self, dtype: DtypeLike, *, saturate: bool = False) -> Tensor:
        """Converts the elements, as `tenside.astype` does."""
        return apply_op("to_dtype", input=self, dtype=dtype, saturate=saturate)

    def to_device(self, device: str, /) -> Tensor:
        """The same elements on `device`."""
        return apply_op("to_device", input=self, device=device)

    def numpy(
        self,
        *,
        out: Array | None = None,
        checksum: bool = False,
        progress: Progress | None = None,
        as_bytes: bool = False,
    ) -> Array:
        """Downloads the elements as a NumPy array.

        `out`, if given, is the array to fill. It must be C-contiguous, with this shape and dtype.
        With `checksum`, raises `DataLoss` unless the bytes match the server's SHA-256.
        `progress(done, total)` is called with byte counts as the data arrives.

        Strings come as an array of objects. Each is a `str` if it is UTF-8, and otherwise or with
        `as_bytes` it is `bytes`. They take no `checksum`, and `progress` counts strings.

        A download resumes as an upload does, but with `checksum` from its first byte. Dtypes that
        NumPy lacks come as those of `ml_dtypes`.
        """

        def prepare(handle: TensorHandle) -> Array | None:
            dtype = from_wire(handle.dtype)
            shape = tuple(handle.shape)
            numpy_dtype = to_numpy(dtype)
            if out is not None and not (
                (out.dtype, out.shape) == (numpy_dtype, shape) and out.flags.c_contiguous
                and out.flags.writeable
            ):  # fmt: skip
                raise InvalidArgument(
                    f"out must be a writable C-contiguous {numpy_dtype} array of shape {shape}",
                    "INVALID_REQUEST",
                )
            # 4-bit floats arrive two to a byte, so they cannot be received directly into `out`.
            return None if dtype is Dtype.f4e2m1fn else out

        handle, data = self._download(prepare, checksum, progress)
        array = _decode(handle, data, as_bytes)
        if out is None:
            return array
        if from_wire(handle.dtype) in (Dtype.f4e2m1fn, Dtype.string):
            out[...] = array
        return out

    def tobytes(self, *, checksum: bool = False, progress: Progress | None = None) -> bytes:
        """Downloads the elements as little-endian bytes in row-major order, for any dtype.

        Strings are joined, with nothing between them.
        """
        _, data = self._download(lambda _: None, checksum, progress)
        return b"".join(data) if isinstance(data, list) else data.tobytes()

    def item(self) -> Any:
        """Downloads the only element, as a Python number or string."""
        self._require_number()

        def prepare(handle: TensorHandle) -> None:
            if math.prod(handle.shape) != 1:
                raise InvalidArgument(
                    f"expected a tensor with one element, but its shape is {tuple(handle.shape)}",
                    "INVALID_SHAPE",
                )

        return _decode(*self._download(prepare)).item()

    def _download(
        self,
        prepare: Callable[[TensorHandle], Array | None],
        checksum: bool = False,
        progress: Progress | None = None,
    ) -> tuple[TensorHandle, Bytes | list[bytes]]:
        """Gets the bytes of numbers, or a list of strings.

        `prepare` sees the handle first. It may refuse that, or return the array to fill.
        """
        self._require_not_traced("the value")
        session = self._session
        if self._steps is not None:
            return session.with_session(
                lambda _: computed(self)._download(prepare, checksum, progress)
            )
        handle = self._cached_handle
        if handle is not None and from_wire(handle.dtype) is Dtype.string:
            if checksum:
                raise unsupported("a checksum of strings")
            prepare(handle)
            limit = session.max_message_bytes
            return handle, fetch_strings(session.caller, handle, limit, progress)

        def allocate(handle: TensorHandle) -> Bytes:
            out = prepare(handle)
            return np.empty(handle.size_bytes, np.uint8) if out is None else byte_view(out)

        try:
            return download(session.caller, self._name, allocate, checksum, progress)
        except InvalidArgument as error:
            if handle is not None or error.reason != "INVALID_DTYPE":
                raise
        # Download refuses strings. A view keeps one version while they are read in several calls.
        return session.with_session(
            lambda _: apply_op("slice", input=self)._download(prepare, checksum, progress)
        )

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Downloads the elements into a DLPack capsule, for another library's `from_dlpack`."""
        if copy is False:
            raise BufferError(
                "the tensor is on the server, so an export is a copy: remove copy=False"
            )
        if stream is not None or dl_device not in (None, CPU_DEVICE):
            raise BufferError("a tensor can only be exported to the CPU, without a stream")

        handle, data = self._download(lambda handle: check_exportable(from_wire(handle.dtype)))
        return to_capsule(_decode(handle, data), from_wire(handle.dtype), max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Always the CPU, since an export is a download, whichever device holds the tensor."""
        return CPU_DEVICE

    def __getitem__(self, key: object) -> Tensor:
        """Indexes with integers, slices, None, `...` and at most one array of integers."""
        return _apply_steps(record_subscript, self, key)

    def __len__(self) -> int:
        shape = self._type_for("the length").shape
        if not shape:
            raise TypeError("a tensor of rank 0 has no length")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        self._require_not_traced("the length")
        rows = computed(self)
        return (rows[index] for index in range(len(rows)))

    def __bool__(self) -> bool:
        try:
            return bool(self.item())
        except InvalidArgument as error:
            if not isinstance(error, TraceError) and error.reason != "INVALID_SHAPE":
                raise
            advice = "to combine conditions, write &, | and ~ in place of and, or and not"
            raise type(error)(f"{error}; {advice}", error.reason) from None

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Tensor is not converted to a NumPy array implicitly: call its numpy()")

    def __repr__(self) -> str:
        """The values as NumPy prints them. Only those that are shown are fetched."""
        if self._graph is not None:
            return TRACED_TENSOR_TEXT
        if self._steps is None:
            return format_tensor(self._session.caller, self._name, self._cached_handle)
        try:
            return self._session.with_session(lambda _: repr(computed(self)))
        except Error as error:
            return f"<tenside.Tensor that cannot be computed from its table: {error}>"

    def __neg__(self) -> Tensor:
        return apply_op("negative", input=self)

    def __pos__(self) -> Tensor:
        return self[...]

    def __abs__(self) -> Tensor:
        return apply_op("abs", input=self)

    def __invert__(self) -> Tensor:
        return apply_op("bitwise_invert", input=self)

    __add__ = _binary_operator("add")
    __radd__ = _binary_operator("add", reflected=True)
    __sub__ = _binary_operator("subtract")
    __rsub__ = _binary_operator("subtract", reflected=True)
    __mul__ = _binary_operator("multiply")
    __rmul__ = _binary_operator("multiply", reflected=True)
    __truediv__ = _binary_operator("divide")
    __rtruediv__ = _binary_operator("divide", reflected=True)
    __floordiv__ = _binary_operator("floor_divide")
    __rfloordiv__ = _binary_operator("floor_divide", reflected=True)
    __mod__ = _binary_operator("remainder")
    __rmod__ = _binary_operator("remainder", reflected=True)
    __pow__ = _binary_operator("pow")
    __rpow__ = _binary_operator("pow", reflected=True)
    __matmul__ = _binary_operator("matmul", precision="full")
    __rmatmul__ = _binary_operator("matmul", reflected=True, precision="full")
    __and__ = _binary_operator("bitwise_and")
    __rand__ = _binary_operator("bitwise_and", reflected=True)
    __or__ = _binary_operator("bitwise_or")
    __ror__ = _binary_operator("bitwise_or", reflected=True)
    __xor__ = _binary_operator("bitwise_xor")
    __rxor__ = _binary_operator("bitwise_xor", reflected=True)
    __lshift__ = _binary_operator("bitwise_left_shift")
    __rlshift__ = _binary_operator("bitwise_left_shift", reflected=True)
    __rshift__ = _binary_operator("bitwise_right_shift")
    __rrshift__ = _binary_operator("bitwise_right_shift", reflected=True)
    __lt__ = _binary_operator("less")
    __le__ = _binary_operator("less_equal")
    __gt__ = _binary_operator("greater")
    __ge__ = _binary_operator("greater_equal")
    __eq__ = _binary_operator("equal")  # type: ignore[assignment]
    __ne__ = _binary_operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


def _decode(handle: TensorHandle, data: Bytes | list[bytes], as_bytes: bool = False) -> Array:
    if not isinstance(data, list):
        return decode_array(from_wire(handle.dtype), handle.shape, data)
    return object_array(handle.shape, data) if as_bytes else decode_strings(handle.shape, data)
