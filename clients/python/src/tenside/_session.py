"""`Session`: a namespace on the server, with methods to bind, list and release its names."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence

from tenside._arrays import encode_upload
from tenside._dtypes import DtypeLike, to_wire
from tenside._eager import computed
from tenside._errors import Aborted, InvalidArgument
from tenside._load_stream import upload_file
from tenside._namespace import Namespace
from tenside._program import as_argument
from tenside._run import run
from tenside._session_core import entered_sessions
from tenside._tensor import Operand, Tensor
from tenside._transfer import Progress
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorHandle

# Protobuf's limit on the size of a message. The channel sets no limit of its own.
_MAX_REPLY_BYTES = (1 << 31) - 1


class Weights(dict[str, Tensor]):
    """The tensors loaded from a file, keyed by their names in it, and the file's `metadata`."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        super().__init__(tensors)
        self.metadata = dict(metadata)


class Session(Namespace):
    """A namespace on the server, from `Client.session`. It is kept alive until it is closed.

    Threads may share a session. Methods that write take `if_version`, which maps names to their
    expected versions, with 0 for unbound. They raise `Aborted` if any version differs.

    No write is sent again, except to resume an upload.
    """

    @property
    def id(self) -> str:
        """The value of the `tenside-session` header. Whoever has it can use the session."""
        return self._core.caller.session_id

    def info(self) -> pb.Session:
        """Returns the session's lease, default device, memory limit and current usage."""
        session: pb.Session = self._core.call("GetSession", pb.GetSessionRequest()).session
        return session

    def close(self) -> None:
        """Cancels the session's calls and frees its tensors and programs.

        If the server is unreachable, it frees them when the lease expires. In a forked child this
        does nothing, since the session belongs to the parent.
        """
        self._core.close()

    def __enter__(self) -> Session:
        entered_sessions.set((*entered_sessions.get(), self._core))
        return self

    def __exit__(self, *_: object) -> None:
        others = tuple(core for core in entered_sessions.get() if core is not self._core)
        entered_sessions.set(others)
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
        name only if the bytes that it received match the SHA-256 of those that were sent.

        `progress(done, total)` is called with byte counts, on another thread. If it raises, the
        upload stops without binding the name, and this method raises the same exception.

        A `str`, `bytes` without a dtype and a shape, and lists or arrays of them become a tensor of
        strings. That takes no `checksum`, and `progress` counts strings.

        Numbers resume for up to 10 seconds without progress after a broken connection or
        `OVERLOADED`, unless they fit in one chunk of 1 MiB. On a Unix socket, 4 MiB or more go
        straight from the array's memory, on a second connection. Strings do not resume, and briefly
        take twice their size on the server. Each must fit in one message, and a refused one has its
        index in the error's `metadata["item"]`.

        Floats in a list become f32. The dtype "i8" has 8 bits, where NumPy's has 64. For an empty
        list of strings, pass `dtype="string"`.
        """
        header = pb.UploadHeader(name=name, device=device, checksum=checksum, if_version=if_version)
        handle = self._core.upload(encode_upload(data, dtype, shape), header, progress)
        return Tensor._from_handle(self._core, handle, name)

    def __setitem__(self, name: str, value: Operand) -> None:
        if isinstance(value, Tensor):
            self.bind({name: value})
        else:
            self.upload(value, name)

    def __delitem__(self, name: str) -> None:
        self.release(name)

    def bind(
        self, tensors: Mapping[str, Operand], *, if_version: Mapping[str, int] | None = None
    ) -> dict[str, Tensor]:
        """Atomically binds each name to a tensor, which is not copied, or to an array."""
        self._commit(tensors, (), if_version)
        return {name: Tensor._from_name(self._core, name) for name in tensors}

    def swap(
        self,
        prefix: str,
        tensors: Mapping[str, Operand],
        *,
        if_version: Mapping[str, int] | None = None,
    ) -> dict[str, Tensor]:
        """Atomically binds `prefix` + each key, and releases the other tensors under `prefix`.

        A reader sees either the old set or the new one. Programs and tables there are kept.
        Concurrent swaps take effect one after another, with one exception: if `prefix` has no
        tensors yet and the swaps have no key in common, the tensors of both may remain.

        To swap a file in, load it under another prefix, pass those tensors, and release that
        prefix.
        """
        if not prefix or prefix.startswith("%"):
            raise InvalidArgument(
                f"cannot swap the prefix {prefix!r}, because it matches generated names",
                "INVALID_NAME",
            )
        bindings = {prefix + key: value for key, value in tensors.items()}
        before = self._versions(prefix, bindings)
        while True:
            obsolete = before.keys() - bindings.keys()
            try:
                self._commit(bindings, obsolete, {**before, **(if_version or {})})
                return {key: Tensor._from_name(self._core, prefix + key) for key in tensors}
            except Aborted:
                # Nothing was committed. Retry if another writer has changed the versions. If none
                # has, it was the caller's own `if_version` that failed.
                if (now := self._versions(prefix, bindings)) == before:
                    raise
                before = now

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
        """Loads a file from one of the server's volumes, binding `prefix` + each tensor's name.

        `include` selects tensors by patterns with `*` and `?`. Floats are converted to `dtype`. If
        that is a block type, tensors whose rows are not a whole number of blocks are converted to
        `fallback_dtype` instead.
        """
        request = _load_request(prefix, include, dtype, fallback_dtype, device, if_version)
        request.volume = volume
        request.path = os.fspath(path)
        return self._weights(prefix, self._core.call("Load", request))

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
        """Like `load`, but streams a file or a model folder from this machine to the server.

        It takes safetensors (a file, a shard index or a model folder), GGUF (whole or split), .npy
        and .npz. `checksum` and `progress` are as for `upload`, and cover all of the tensors.

        The server can read only the named model's files, as for `tenside upload`. The transfer
        outlasts `timeout` while it makes progress. A missing file or shard raises
        `FileNotFoundError`, and one that is written to meanwhile raises `OSError`.
        """
        request = _load_request(prefix, include, dtype, fallback_dtype, device, if_version)
        self._core.lease.release_dropped()
        local = pathlib.Path(path)
        loaded = upload_file(self._core.caller, local, request, checksum, progress)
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
        """Saves a .safetensors, .gguf or .npy file in a writable volume. Returns its size in bytes.

        The file holds `tensors` under their keys. It also holds each tensor whose name starts with
        `prefix`, under its name without the prefix.
        """
        saved = {
            key: computed(x) if isinstance(x, Tensor) else x for key, x in (tensors or {}).items()
        }
        request = pb.SaveRequest(
            volume=volume,
            path=os.fspath(path),
            tensors={key: self._name_of(tensor) for key, tensor in saved.items()},
            prefix=prefix,
            metadata=metadata,
            if_version=if_version,
        )
        size: int = self._core.call("Save", request).size_bytes
        return size

    def __repr__(self) -> str:
        return f"<tenside.Session on {self._core.caller.channel.address}>"

    def _weights(self, prefix: str, loaded: pb.LoadResponse) -> Weights:
        tensors = {
            key: Tensor._from_name(self._core, prefix + key) for key in sorted(loaded.tensors)
        }
        return Weights(tensors, loaded.metadata)

    def _commit(
        self,
        tensors: Mapping[str, Operand],
        release: Iterable[str],
        if_version: Mapping[str, int] | None,
    ) -> None:
        """Binds `tensors` and releases the names in `release`, in one atomic call."""
        if "" in tensors:
            raise InvalidArgument("a name cannot be empty", "INVALID_NAME")
        keep = {f"value{index}": name for index, name in enumerate(tensors)}
        inputs = {key: as_argument(tensors[name]) for key, name in keep.items()}
        request = pb.RunRequest(keep=keep, release=release, if_version=if_version)
        self._core.caller.complete(run(self._core, request, inputs))

    def _versions(self, prefix: str, names: Iterable[str]) -> dict[str, int]:
        """The versions of the tensors under `prefix` and of `names`, with 0 for unbound."""
        versions = dict.fromkeys(names, 0)
        for handle in self.list(prefix):
            # As in `release`, a prefix such as "s" does not match the names under shared/.
            is_covered = prefix.startswith("shared/") or not handle.name.startswith("shared/")
            if handle.name in versions or (is_covered and isinstance(handle, TensorHandle)):
                versions[handle.name] = handle.version
        return versions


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
