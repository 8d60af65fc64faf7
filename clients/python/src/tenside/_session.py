"""`Session`: a namespace on the server, and the calls that fill, read and empty it."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tenside import _load_stream, _program, _transfer
from tenside._arrays import HostTensor, as_array, encode_array, encode_upload
from tenside._connection import Caller
from tenside._context import entered, is_tracing
from tenside._dtypes import DtypeLike, to_wire
from tenside._errors import Aborted, InvalidArgument, NotFound, Unavailable
from tenside._lease import Lease
from tenside._program import Program
from tenside._tensor import Operand, Tensor
from tenside._transfer import Progress
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorData, TensorHandle

_CHUNK_BYTES = 1 << 20
# Protobuf's own limit. The channel has no other.
_MAX_REPLY_BYTES = (1 << 31) - 1


class Weights(dict[str, Tensor]):
    """A file's tensors under their names in the file, with its `metadata`."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        super().__init__(tensors)
        self.metadata = dict(metadata)


class Session:
    """A namespace on the server, from `Client.session`. It is kept alive until it is closed.

    Threads may share it. A write with `if_version`, a map from names to versions in which 0 means
    unbound, raises `Aborted` unless those hold.
    """

    def __init__(self, caller: Caller, opened: pb.Session, limits: pb.Limits) -> None:
        self._caller = dataclasses.replace(caller, session_id=opened.id)
        self._limits = limits
        self._captured: dict[str, builtins.list[Tensor]] = {}
        # Held over a call that changes `_captured`, so that it changes in the server's order.
        self._capturing = threading.Lock()
        self._closed = False
        # Half of a message is for arrays, and up to a quarter for garbage at 64 bytes a name.
        batch = max(1, limits.max_message_bytes // 4 // 64)
        self._lease = Lease(self, self._caller, opened.ttl.ToNanoseconds() / 1e9, batch)

    @property
    def id(self) -> str:
        """The value of the `tenside-session` header. Whoever has it can use the session."""
        return self._caller.session_id

    def info(self) -> pb.Session:
        """The lease, the device, the memory limit and what is in use now."""
        session: pb.Session = self._call("GetSession", pb.GetSessionRequest()).session
        return session

    def close(self) -> None:
        """Cancels its calls and frees what it holds. A server out of reach does so at expiry.

        In a forked child it does nothing, since the session is the parent's.
        """
        if not (self._closed or self._caller.channel.is_inherited()):
            self._closed = True
            self._lease.stop()
            self._captured.clear()
            with contextlib.suppress(NotFound, Unavailable):
                self._caller.call("CloseSession", pb.CloseSessionRequest())

    def __enter__(self) -> Session:
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        entered.set(tuple(session for session in entered.get() if session is not self))
        self.close()

    def upload(
        self,
        data: Operand | bytes | bytearray | memoryview,
        name: str | None = None,
        *,
        dtype: DtypeLike | None = None,
        shape: Sequence[int] | None = None,
        device: str | None = None,
        checksum: bool = False,
        progress: Progress | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Tensor:
        """Streams an array to the server, resuming if the connection breaks.

        `data` is a NumPy array, anything with `__dlpack__`, or nested lists. With `dtype` and
        `shape` it may be raw bytes, or a uint8 array of them. With `checksum`, the server binds the
        name only if what arrived has the SHA-256 of what was sent.

        `progress(done, total)` is told of the bytes as they go, on another thread. If it raises,
        the upload stops, binds nothing and raises the same.
        """
        header = pb.UploadHeader(name=name, device=device, checksum=checksum, if_version=if_version)
        return self._upload(encode_upload(data, dtype, shape), header, progress)

    def __getitem__(self, name: str) -> Tensor:
        """The tensor that follows `name`. In a trace, the name need not be bound until a run."""
        tensor = Tensor._named(self, name)
        if not (name and is_tracing()):
            tensor._look_up()
        return tensor

    def __setitem__(self, name: str, value: Operand) -> None:
        if isinstance(value, Tensor):
            self.bind({name: value})
        else:
            self.upload(value, name)

    def __delitem__(self, name: str) -> None:
        self.release(name)

    def __contains__(self, name: str) -> bool:
        page = self._call("List", pb.ListRequest(prefix=name, page_size=1))
        return any(handle.name == name for handle in (*page.tensors, *page.programs))

    # Without this, Python would iterate by asking for the names 0, 1, 2...
    __iter__ = None

    def bind(
        self, tensors: Mapping[str, Operand], *, if_version: Mapping[str, int] | None = None
    ) -> dict[str, Tensor]:
        """Binds names, all at once: to tensors without copying them, and to arrays."""
        self._commit(tensors, (), if_version)
        return {name: Tensor._named(self, name) for name in tensors}

    def swap(
        self,
        prefix: str,
        tensors: Mapping[str, Operand],
        *,
        if_version: Mapping[str, int] | None = None,
    ) -> dict[str, Tensor]:
        """Binds `prefix` + each key, and drops the other tensors under `prefix`, all at once.

        A reader sees the old set or the new one. Programs under `prefix` stay. Writers that race
        take turns, unless `prefix` is empty of tensors and their keys all differ.
        """
        if not prefix or prefix.startswith("%"):
            raise InvalidArgument(f"the prefix {prefix!r} covers generated names", "INVALID_NAME")
        named = {prefix + key: value for key, value in tensors.items()}
        before = self._versions(prefix, named)
        while True:
            try:
                self._commit(named, before.keys() - named.keys(), {**before, **(if_version or {})})
                return {key: Tensor._named(self, prefix + key) for key in tensors}
            except Aborted:
                # Nothing was committed. Unless another writer came between, `if_version` failed.
                if (now := self._versions(prefix, named)) == before:
                    raise
                before = now

    def list(self, prefix: str = "") -> builtins.list[TensorHandle | pb.ProgramHandle]:
        """Describes the tensors and programs in sight whose names start with `prefix`, by name."""
        request = pb.ListRequest(prefix=prefix)
        handles: builtins.list[TensorHandle | pb.ProgramHandle] = []
        while True:
            page = self._call("List", request)
            handles += sorted([*page.tensors, *page.programs], key=lambda handle: handle.name)
            if not page.next_page_token:
                return handles
            request.page_token = page.next_page_token

    def release(
        self,
        *names: str | Tensor | Program,
        prefix: str | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> int:
        """Drops these names and those that start with `prefix`. Gives how many were bound."""
        dropped = [x.name if isinstance(x, Program) else self._name_of(x) for x in names]
        request = pb.ReleaseRequest(names=dropped, prefix=prefix, if_version=if_version)
        with self._changing_captured():
            count: int = self._call("Release", request).released_count
            for name in tuple(self._captured):
                if name in dropped or (prefix is not None and name.startswith(prefix)):
                    self._captured.pop(name, None)
        return count

    def program(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        parameters: Sequence[str] | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Program:
        """Traces `function` once and stores it, for inputs of any shape and dtype.

        Its parameters without defaults become the program's, unless `parameters` names what to
        pass by position. It returns a tensor, or a tuple or dict of tensors.
        """
        return _program.trace(self, function, name, parameters, if_version)

    def get_program(self, name: str) -> Program:
        """The program that any client stored under `name`. Several results come as a tuple."""
        return _program.get(self, name)

    def load(
        self,
        volume: str,
        path: str | os.PathLike[str],
        *,
        prefix: str = "",
        include: str | Sequence[str] = (),
        dtype: DtypeLike | None = None,
        fallback_dtype: DtypeLike | None = None,
        device: str | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Weights:
        """Has the server read a file in one of its volumes, and bind `prefix` + each name in it.

        `include` has patterns with `*` and `?`. Floats are converted to `dtype`, or to
        `fallback_dtype` where a width is not whole blocks.
        """
        request = _load_request(prefix, include, dtype, fallback_dtype, device, if_version)
        request.volume = volume
        request.path = os.fspath(path)
        return self._weights(prefix, self._call("Load", request))

    def upload_file(
        self,
        path: str | os.PathLike[str],
        *,
        prefix: str = "",
        include: str | Sequence[str] = (),
        dtype: DtypeLike | None = None,
        fallback_dtype: DtypeLike | None = None,
        device: str | None = None,
        checksum: bool = False,
        progress: Progress | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Weights:
        """As `load`, for a file or a model folder on this machine, which is streamed to the server.

        It takes safetensors (a file, a shard index or a model folder), GGUF (whole or split), .npy
        and .npz. `checksum` and `progress` are as for `upload`, and cover all of the tensors.
        """
        request = _load_request(prefix, include, dtype, fallback_dtype, device, if_version)
        self._lease.release_dropped()
        local = pathlib.Path(path)
        loaded = _load_stream.upload_file(self._caller, local, request, checksum, progress)
        return self._weights(prefix, loaded)

    def save(
        self,
        volume: str,
        path: str | os.PathLike[str],
        tensors: Mapping[str, Tensor] | None = None,
        *,
        prefix: str | None = None,
        metadata: Mapping[str, str] | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> int:
        """Has the server write .safetensors, .gguf or .npy in a writable volume. Gives its size.

        The file has `tensors` under their keys, and those whose names start with `prefix` under
        the rest of their names.
        """
        request = pb.SaveRequest(
            volume=volume,
            path=os.fspath(path),
            tensors={key: self._name_of(tensor) for key, tensor in (tensors or {}).items()},
            prefix=prefix,
            metadata=metadata,
            if_version=if_version,
        )
        size: int = self._call("Save", request).size_bytes
        return size

    def __repr__(self) -> str:
        return f"<tenside.Session on {self._caller.channel.address}>"

    def _changing_captured(self) -> contextlib.AbstractContextManager[object]:
        """The lock for `_captured`. A thread of the parent's may have held it at a fork."""
        self._caller.channel.check_not_inherited()
        return self._capturing

    def _call(self, method: str, request: object) -> Any:
        self._lease.release_dropped()
        return self._caller.call(method, request)

    def _weights(self, prefix: str, loaded: pb.LoadResponse) -> Weights:
        tensors = {key: Tensor._named(self, prefix + key) for key in sorted(loaded.tensors)}
        return Weights(tensors, loaded.metadata)

    def _commit(
        self,
        tensors: Mapping[str, Operand],
        release: Iterable[str],
        if_version: Mapping[str, int] | None,
    ) -> None:
        if "" in tensors:
            raise InvalidArgument("a name is empty", "INVALID_NAME")
        keep = {f"value{at}": name for at, name in enumerate(tensors)}
        inputs = {
            value: x if isinstance(x, Tensor) else encode_array(as_array(x))
            for value, x in zip(keep, tensors.values(), strict=True)
        }
        request = pb.RunRequest(
            keep=keep,
            release=release,
            if_version=if_version,
            # The answer has a handle for each name.
            max_fetch_bytes=self._limits.max_message_bytes,
        )
        self._run(request, inputs)

    def _versions(self, prefix: str, wanted: Iterable[str]) -> dict[str, int]:
        """The versions of the tensors under `prefix` and of `wanted`, with 0 for unbound."""
        versions = dict.fromkeys(wanted, 0)
        for handle in self.list(prefix):
            # As in `release`, a prefix such as "s" does not reach into shared/.
            reached = prefix.startswith("shared/") or not handle.name.startswith("shared/")
            if handle.name in versions or (reached and isinstance(handle, TensorHandle)):
                versions[handle.name] = handle.version
        return versions

    def _upload(
        self, elements: HostTensor, header: pb.UploadHeader, progress: Progress | None = None
    ) -> Tensor:
        header.MergeFrom(pb.UploadHeader(dtype=to_wire(elements.dtype), shape=elements.shape))
        self._lease.release_dropped()
        chunk_bytes = min(_CHUNK_BYTES, self._limits.max_message_bytes // 2)
        handle = _transfer.upload(self._caller, header, elements.data, chunk_bytes, progress)
        return Tensor._bound(self, header.name, handle)

    def _run_beside(
        self,
        tensors: Sequence[Tensor],
        request: pb.RunRequest,
        inputs: Mapping[str, Tensor | HostTensor],
    ) -> pb.RunResponse:
        """`_run`, on the device of `tensors` unless the request has one.

        To learn where a chosen name is takes a call, so that is made only if a guess has failed.
        """
        if request.device or not tensors:
            return self._run(request, inputs)
        leader = min(tensors, key=lambda tensor: tensor._fixed is None)
        guess = pb.RunRequest(device=leader._last_device)
        guess.MergeFrom(request)
        try:
            return self._run(guess, inputs)
        except InvalidArgument as error:
            if error.reason != "DEVICE_MISMATCH" or leader.device == guess.device:
                raise
        retry = pb.RunRequest(device=leader._last_device)
        retry.MergeFrom(request)
        return self._run(retry, inputs)

    def _run(
        self, request: pb.RunRequest, inputs: Mapping[str, Tensor | HostTensor]
    ) -> pb.RunResponse:
        """Completes and sends `request`. Arrays that would not fit in it are uploaded first."""
        # The channel takes a reply of any size, and handles count towards it too.
        request.max_fetch_bytes = self._limits.max_message_bytes
        room = self._limits.max_message_bytes // 2
        uploaded: builtins.list[Tensor] = []
        try:
            for name, value in inputs.items():
                if isinstance(value, Tensor):
                    request.arguments[name] = self._name_of(value)
                elif value.data.size <= room:
                    request.inputs[name].MergeFrom(TensorData(**value.proto_fields()))
                    room -= value.data.size
                else:
                    uploaded.append(self._upload(value, pb.UploadHeader(device=request.device)))
                    request.arguments[name] = uploaded[-1].name
            return self._lease.run(request)
        finally:
            uploaded.clear()  # A traceback would keep them on the server.

    def _name_of(self, tensor: Tensor | str) -> str:
        """The name by which this session reaches `tensor`."""
        if isinstance(tensor, str):
            return tensor
        name, owner = tensor.name, tensor._session
        same_server = owner._caller.channel.address == self._caller.channel.address
        if owner is not self and not (same_server and name.startswith("shared/")):
            raise InvalidArgument(f"{name!r} belongs to another session", "INVALID_NAME")
        return name


def _load_request(
    prefix: str,
    include: str | Sequence[str],
    dtype: DtypeLike | None,
    fallback_dtype: DtypeLike | None,
    device: str | None,
    if_version: Mapping[str, int] | None,
) -> pb.LoadRequest:
    return pb.LoadRequest(
        prefix=prefix,
        include=[include] if isinstance(include, str) else include,
        dtype=None if dtype is None else to_wire(dtype),
        fallback_dtype=None if fallback_dtype is None else to_wire(fallback_dtype),
        device=device,
        if_version=if_version,
        max_reply_bytes=_MAX_REPLY_BYTES,
    )
