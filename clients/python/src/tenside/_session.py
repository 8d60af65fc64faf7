"""`Session`: a namespace on the server, with methods to bind, list and release its names."""

from __future__ import annotations

import builtins
import contextlib
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tenside._arrays import encode_upload
from tenside._dtypes import DtypeLike, to_wire
from tenside._eager import computed
from tenside._errors import Aborted, InvalidArgument
from tenside._graph import is_tracing
from tenside._load_stream import import_file, upload_file
from tenside._program import Program, as_argument, get_program, new_program
from tenside._run import run
from tenside._session_core import SessionCore, entered_sessions
from tenside._table import Table, create_table, get_table
from tenside._table_schema import ColumnLike, Index, encode_columns
from tenside._tensor import Operand, Tensor
from tenside._tokenizer import Tokenizer, get_tokenizer, tokenizer_file
from tenside._torch_export import exported
from tenside._tracing import trace_program
from tenside._transfer import Progress
from tenside.v1 import service_pb2 as pb
from tenside.v1.table_pb2 import CreateTableRequest, TableHandle
from tenside.v1.tensor_pb2 import TensorHandle

Handle: TypeAlias = TensorHandle | pb.ProgramHandle | TableHandle

# Protobuf's limit on the size of a message. The channel sets no limit of its own.
_MAX_REPLY_BYTES = (1 << 31) - 1


class Weights(dict[str, Tensor]):
    """The tensors loaded from a file, keyed by their names in it, and the file's `metadata`."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        super().__init__(tensors)
        self.metadata = dict(metadata)


class Session:
    """A namespace on the server, from `Client.session`. It is kept alive until it is closed.

    Threads may share a session. Methods that write take `if_version`, which maps names to their
    expected versions, with 0 for unbound. They raise `Aborted` if any version differs.
    """

    def __init__(self, core: SessionCore) -> None:
        self._core = core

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
        """
        header = pb.UploadHeader(name=name, device=device, checksum=checksum, if_version=if_version)
        handle = self._core.upload(encode_upload(data, dtype, shape), header, progress)
        return Tensor._from_handle(self._core, handle, name)

    def __getitem__(self, name: str) -> Tensor:
        """Returns a tensor that follows `name`. The name must be bound, except in a trace."""
        tensor = Tensor._from_name(self._core, name)
        if not (name and is_tracing()):
            tensor._current_handle()  # Raises NotFound if the name is unbound.
        return tensor

    def __setitem__(self, name: str, value: Operand) -> None:
        if isinstance(value, Tensor):
            self.bind({name: value})
        else:
            self.upload(value, name)

    def __delitem__(self, name: str) -> None:
        self.release(name)

    def __contains__(self, name: str) -> bool:
        page = self._core.call("List", pb.ListRequest(prefix=name, page_size=1))
        return any(handle.name == name for handle in _handles_on(page))

    # Without this, Python would iterate by asking for the names 0, 1, 2...
    __iter__ = None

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

    def list(self, prefix: str = "") -> builtins.list[Handle]:
        """Lists the visible tensors, programs and tables under `prefix`, in name order."""
        request = pb.ListRequest(prefix=prefix)
        handles: builtins.list[Handle] = []
        while True:
            page = self._core.call("List", request)
            handles += _handles_on(page)
            if not page.next_page_token:
                return handles
            request.page_token = page.next_page_token

    def release(
        self,
        *names: str | Tensor | Program | Tokenizer | Table,
        prefix: str | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> int:
        """Releases `names` and the names that start with `prefix`. Returns how many were bound."""
        resolved = [
            x.name if isinstance(x, Program | Tokenizer) else self._name_of(x) for x in names
        ]
        return self._core.release(resolved, prefix, if_version)

    def program(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        parameters: Sequence[str] | None = None,
        types: Mapping[str, DtypeLike] | None = None,
        batch_on_gpu: bool = False,
        if_version: Mapping[str, int] | None = None,
    ) -> Program:
        """Traces `function` once and stores it, by default for inputs of any shape and dtype.

        The function's parameters that have no default become the program's parameters. If
        `parameters` is given, the program has those instead, and the function gets them by
        position. The function must return a tensor, or a tuple or dict of tensors. One that writes
        to a table may return None.

        `types` says what some of the parameters must be, as in `{"ids": "i64[batch, length]"}`.
        Axes with one name must have one length, `?` is any length, and a bare dtype takes any
        shape. Unless `parameters` is given, the same strings may be the function's annotations.

        `batch_on_gpu` lets concurrent calls run together on a GPU too, where a batch can change how
        results are rounded.
        """
        return trace_program(
            self._core, function, name, parameters, types or {}, batch_on_gpu, if_version
        )

    def get_program(self, name: str) -> Program:
        """Finds the program that any client stored as `name`.

        A model's results come as a dict. Several results of another program come as a tuple.
        """
        return get_program(self._core, name)

    def create_table(
        self,
        name: str | None = None,
        *,
        key: DtypeLike = "i64",
        columns: Mapping[str, ColumnLike] | None = None,
        index: Mapping[str, Index] | None = None,
        exist_ok: bool = False,
        replace: bool = False,
        if_version: Mapping[str, int] | None = None,
    ) -> Table:
        """Makes an empty table, whose keys are "i64" or "string".

        `columns` has a dtype for each column, or a dtype and a row's shape, as in `("f32", [384])`.
        `index={"vector": "bits"}` keeps the codes that `search(exact=False)` scans.

        A name that is bound raises `AlreadyExists`. `exist_ok` gives the table that is there
        instead, if it has these keys and columns, and `replace` drops whatever is there.
        """
        request = CreateTableRequest(
            name=name,
            key_dtype=to_wire(key),
            columns=encode_columns(columns or {}, index or {}),
            exist_ok=exist_ok,
            replace=replace,
            if_version=if_version,
        )
        return create_table(self._core, request)

    def get_table(self, name: str) -> Table:
        """Finds the table that any client made as `name`."""
        return get_table(self._core, name)

    def import_model(
        self,
        model: str | os.PathLike[str] | Any,
        name: str | None = None,
        *,
        example: Any = None,
        dtype: DtypeLike | None = None,
        device: str | None = None,
        volume: str | None = None,
        export_options: Mapping[str, Any] | None = None,
        batch_on_gpu: bool = False,
        checksum: bool = False,
        progress: Progress | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Program:
        """Stores a model as a program, which returns a dict with the model's own output names.

        `model` is an ONNX file or a folder: on this machine, or in the server's `volume`. A folder
        in Hugging Face's layout gives a program that takes texts or pictures. `model` may also be a
        torch module, which `torch.onnx.export` calls with `example`: a tuple of arguments, or a
        dict of them by name. `export_options` go to that function.

        `dtype` narrows the weights. The model runs on `device`. `batch_on_gpu` is as for
        `program`, and `checksum` and `progress` are as for `upload`.
        """
        wire_dtype = None if dtype is None else to_wire(dtype)
        request = pb.ImportRequest(
            name=name,
            dtype=wire_dtype,
            device=device,
            volume=volume,
            batch_on_gpu=batch_on_gpu,
            if_version=if_version,
        )
        is_path = isinstance(model, str | os.PathLike)
        if is_path and (example is not None or export_options):
            raise InvalidArgument("`example` and `export_options` are only for a torch module")
        if volume is not None:
            request.path = os.fspath(model)
            return new_program(self._core, self._core.call("Import", request).program, name)
        with (
            contextlib.nullcontext(pathlib.Path(model))
            if is_path
            else exported(model, example, export_options or {})
        ) as path:
            self._core.lease.release_dropped()
            imported = import_file(self._core.caller, path, request, checksum, progress)
        return new_program(self._core, imported.program, name)

    def import_tokenizer(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        volume: str | None = None,
        if_version: Mapping[str, int] | None = None,
    ) -> Tokenizer:
        """Stores a `tokenizer.json`, or a folder's: from this machine, or from a `volume`."""
        file = tokenizer_file(path, is_local=volume is None)
        named = file if volume is None else file.as_posix()
        program = self.import_model(named, name, volume=volume, if_version=if_version)
        return Tokenizer(self._core, program.name, program)

    def get_tokenizer(self, name: str) -> Tokenizer:
        """Finds the tokenizer that any client imported as `name`, or that of a text model."""
        return get_tokenizer(self._core, name)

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

    def _name_of(self, tensor: Tensor | Table | str) -> str:
        if isinstance(tensor, Table):
            return tensor._table_name._name_in(self._core)
        return tensor if isinstance(tensor, str) else tensor._name_in(self._core)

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
        run(self._core, request, inputs)

    def _versions(self, prefix: str, names: Iterable[str]) -> dict[str, int]:
        """The versions of the tensors under `prefix` and of `names`, with 0 for unbound."""
        versions = dict.fromkeys(names, 0)
        for handle in self.list(prefix):
            # As in `release`, a prefix such as "s" does not match the names under shared/.
            is_covered = prefix.startswith("shared/") or not handle.name.startswith("shared/")
            if handle.name in versions or (is_covered and isinstance(handle, TensorHandle)):
                versions[handle.name] = handle.version
        return versions


def _handles_on(page: pb.ListResponse) -> list[Handle]:
    handles: list[Handle] = [*page.tensors, *page.programs, *page.tables]
    return sorted(handles, key=lambda handle: handle.name)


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
