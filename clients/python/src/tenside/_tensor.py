"""`Tensor`: a reference to a tensor on the server, or to a value of a program being traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, cast

import numpy as np
import numpy.typing as npt

import tenside as ts
from tenside import _dlpack, _repr, _transfer
from tenside._arrays import Array, Bytes, byte_view, decode_array
from tenside._context import is_tracing
from tenside._dtypes import Dtype, DtypeLike, from_wire, to_numpy
from tenside._errors import InvalidArgument, TraceError
from tenside._traced import Size, TracedDtype, TracedShape
from tenside._transfer import Progress
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorHandle

if TYPE_CHECKING:
    from tenside._graph import Graph
    from tenside._lease import OwnedName
    from tenside._session import Session


class SupportsDLPack(Protocol):
    """An array of another library, such as PyTorch."""

    __dlpack__: Callable[..., Any]


Operand: TypeAlias = "Tensor | npt.ArrayLike | SupportsDLPack"


def _operator(op: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        kinds = (Tensor, Size, int, float, list, tuple, np.generic)
        if not (isinstance(other, kinds) or hasattr(other, "__dlpack__")):
            return cast(Tensor, NotImplemented)
        function: Callable[..., Tensor] = getattr(ts, op, None) or getattr(ts._operators, op)
        return function(other, self) if reflected else function(self, other)

    return method


class Tensor:
    """An immutable tensor on the server. Sessions and ops make these.

    One with a generated name is released when Python drops it. One with a chosen name follows that
    name: each use, and each look at an attribute, sees what the name is bound to then.
    """

    __slots__ = ("__weakref__", "_claim", "_fixed", "_graph", "_last_device", "_name", "_session")
    _claim: OwnedName | None
    _fixed: TensorHandle | None
    _graph: Graph | None
    _last_device: str  # Where it was last seen, or empty.
    _name: str
    _session: Session

    # NumPy then hands `array + tensor` to the tensor, and refuses `np.exp(tensor)`.
    __array_ufunc__ = None

    def __init__(self) -> None:
        raise TypeError("tensors come from Session.upload, Session[name] and the ops")

    @classmethod
    def _named(cls, session: Session, name: str) -> Tensor:
        self = cls.__new__(cls)
        self._session, self._name, self._last_device = session, name, ""
        self._claim = self._fixed = self._graph = None
        return self

    @classmethod
    def _generated(cls, session: Session, handle: TensorHandle) -> Tensor:
        self = cls._named(session, handle.name)
        self._claim = session._lease.own(handle.name)
        # A part of a message keeps the whole alive, with whatever else the call fetched.
        self._fixed = TensorHandle()
        self._fixed.CopyFrom(handle)
        self._last_device = handle.device
        return self

    @classmethod
    def _bound(cls, session: Session, asked: str | None, handle: TensorHandle) -> Tensor:
        self = cls._named(session, asked) if asked else cls._generated(session, handle)
        self._last_device = handle.device
        return self

    @classmethod
    def _traced(cls, graph: Graph) -> Tensor:
        self = cls.__new__(cls)
        self._graph, self._name, self._last_device = graph, "", ""
        self._claim = self._fixed = None
        return self

    def _is_traced(self) -> bool:
        """Whether only a run can tell what this is. A chosen name may be rebound before then."""
        return self._graph is not None or (self._fixed is None and is_tracing())

    def _require_known(self, what: str) -> None:
        if self._is_traced():
            raise TraceError(f"{what} of a traced tensor is known only when the program runs")

    def _describe(self, what: str) -> TensorHandle:
        self._require_known(what)
        return self._fixed or self._look_up()

    def _look_up(self) -> TensorHandle:
        response = self._session._caller.call("GetTensor", pb.GetTensorRequest(name=self._name))
        self._last_device = response.tensor.device
        return cast(TensorHandle, response.tensor)

    @property
    def name(self) -> str:
        """What the server calls it."""
        if self._graph is not None:
            raise TraceError("a traced tensor has no name on the server")
        return self._name

    @property
    def handle(self) -> TensorHandle:
        """All that the server says of it, from one moment: version, offset, bytes and the rest."""
        handle = TensorHandle()
        handle.CopyFrom(self._describe("the handle"))
        return handle

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes' lengths. Traced, `shape[i]` works in `arange` and in arithmetic."""
        if self._is_traced():
            return cast("tuple[int, ...]", TracedShape(self))
        return tuple(self._describe("the shape").shape)

    @property
    def dtype(self) -> Dtype:
        """The element type. Traced, it works in `astype` and in the functions that create."""
        if self._is_traced():
            return cast(Dtype, TracedDtype(self))
        return from_wire(self._describe("the dtype").dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours on each axis, in elements."""
        return tuple(self._describe("the layout").strides)

    @property
    def device(self) -> str:
        """Where it lives, such as "cpu"."""
        return self._describe("the device").device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._describe("the rank").shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._describe("the size").shape)

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix. Other ranks are refused."""
        return ts.permute_dims(self, (1, 0))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return ts.matrix_transpose(self)

    def astype(self, dtype: DtypeLike, *, saturate: bool = False) -> Tensor:
        """Converts the elements, as `tenside.astype` does."""
        return ts.astype(self, dtype, saturate=saturate)

    def to_device(self, device: str, /) -> Tensor:
        """The same elements on `device`."""
        return ts.to_device(self, device)

    def numpy(
        self, *, out: Array | None = None, checksum: bool = False, progress: Progress | None = None
    ) -> Array:
        """Downloads the elements, into `out` if given: a C-contiguous array of this shape and type.

        With `checksum`, raises `DataLoss` unless they have the SHA-256 that the server gives.
        `progress(done, total)` is told of the bytes as they come.
        """

        def allocate(handle: TensorHandle) -> Bytes:
            dtype, shape = from_wire(handle.dtype), tuple(handle.shape)
            kind = to_numpy(dtype)
            if out is not None and not (
                (out.dtype, out.shape) == (kind, shape) and out.flags.c_contiguous
                and out.flags.writeable
            ):  # fmt: skip
                raise InvalidArgument(
                    f"out must be a writable C-contiguous {kind} array of shape {shape}",
                    "INVALID_REQUEST",
                )
            return _buffer(handle) if out is None or dtype is Dtype.f4e2m1fn else byte_view(out)

        handle, data = self._download(allocate, checksum, progress)
        array = decode_array(from_wire(handle.dtype), handle.shape, data)
        if out is None:
            return array
        if from_wire(handle.dtype) is Dtype.f4e2m1fn:
            out[...] = array
        return out

    def tobytes(self, *, checksum: bool = False, progress: Progress | None = None) -> bytes:
        """Downloads the elements as little-endian bytes in row-major order, for any dtype."""
        return self._download(_buffer, checksum, progress)[1].tobytes()

    def item(self) -> Any:
        """Downloads the only element, as a Python number."""

        def allocate(handle: TensorHandle) -> Bytes:
            if math.prod(handle.shape) != 1:
                raise InvalidArgument(
                    f"a tensor of shape {tuple(handle.shape)} is not one number", "INVALID_SHAPE"
                )
            return _buffer(handle)

        handle, data = self._download(allocate)
        return decode_array(from_wire(handle.dtype), (), data).item()

    def _download(
        self,
        allocate: Callable[[TensorHandle], Bytes],
        checksum: bool = False,
        progress: Progress | None = None,
    ) -> tuple[TensorHandle, Bytes]:
        self._require_known("the value")
        return _transfer.download(self._session._caller, self._name, allocate, checksum, progress)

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
            raise BufferError("a tensor is on the server, so an export is a copy: drop copy=False")
        if stream is not None or dl_device not in (None, _dlpack.CPU_DEVICE):
            raise BufferError("an export goes to the CPU's memory: move it to a device from there")

        def allocate(handle: TensorHandle) -> Bytes:
            _dlpack.check_exportable(from_wire(handle.dtype))
            return _buffer(handle)

        handle, data = self._download(allocate)
        dtype = from_wire(handle.dtype)
        return _dlpack.to_capsule(decode_array(dtype, handle.shape, data), dtype, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU, where an export arrives from any of the server's devices."""
        return _dlpack.CPU_DEVICE

    def __getitem__(self, key: object) -> Tensor:
        """Indexes with integers, slices, None, `...` and at most one array of integers."""
        return ts._indexing.index(self, key)

    def __len__(self) -> int:
        shape = self._describe("the length").shape
        if not shape:
            raise TypeError("a tensor of rank 0 has no length")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("NumPy does not download a tensor unasked: call its numpy()")

    def __repr__(self) -> str:
        """The values as NumPy prints them. Only those that are shown are fetched."""
        if self._graph is not None:
            return "<tenside.Tensor, traced>"
        return _repr.format_tensor(self._session._caller, self._name, self._fixed)

    def __neg__(self) -> Tensor:
        return ts.negative(self)

    def __pos__(self) -> Tensor:
        return self[...]

    def __abs__(self) -> Tensor:
        return ts.abs(self)

    def __invert__(self) -> Tensor:
        return ts._operators.bool_not(self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("bool_and")
    __or__ = __ror__ = _operator("bool_or")
    __xor__ = __rxor__ = _operator("bool_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


def _buffer(handle: TensorHandle) -> Bytes:
    return np.empty(handle.size_bytes, np.uint8)
