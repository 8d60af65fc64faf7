"""`Namespace`: the methods for programs and tables, which a client and a session both have."""

from __future__ import annotations

import builtins
import contextlib
import errno
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tenside._dtypes import DtypeLike, to_wire
from tenside._errors import InvalidArgument
from tenside._graph import is_tracing
from tenside._load_stream import import_file
from tenside._program import Program, get_program, new_program
from tenside._session_core import SessionCore
from tenside._table import Table, create_table, get_table
from tenside._table_schema import ColumnLike, Index, encode_columns
from tenside._tensor import Tensor
from tenside._tokenizer import Tokenizer, get_tokenizer, tokenizer_file
from tenside._torch_export import exported
from tenside._tracing import trace_program
from tenside._transfer import Progress
from tenside.v1 import service_pb2 as pb
from tenside.v1.table_pb2 import CreateTableRequest, TableHandle
from tenside.v1.tensor_pb2 import TensorHandle

Handle: TypeAlias = TensorHandle | pb.ProgramHandle | TableHandle


class Namespace:
    """The base class of `Session` and of `Client`, which sees and binds only `shared/`."""

    def __init__(self, core: SessionCore) -> None:
        self._core = core

    def __getitem__(self, name: str) -> Tensor:
        """Returns a tensor that follows `name`. The name must be bound, except in a trace."""
        tensor = Tensor._from_name(self._core, name)
        if not (name and is_tracing()):
            tensor._current_handle()  # Raises NotFound if the name is unbound.
        return tensor

    def __contains__(self, name: str) -> bool:
        page = self._core.call("List", pb.ListRequest(prefix=name, page_size=1))
        return any(handle.name == name for handle in _handles_on(page))

    # Without this, Python would iterate by asking for the names 0, 1, 2...
    __iter__ = None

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

        Other languages know a single result as `result`, a tuple's as `result0`, `result1` and so
        on, and those of a dict or a named tuple by their keys. Each step is labelled with its
        file's base name and line, which anyone who reads the program can see.

        A size such as `x.shape[0]` acts like a Python number in arithmetic, `round`, `math.floor`
        and their kind. It works in shapes, slices, `pad`, `tile`, `split`, `arange`, the `k` of
        `top_k` and the `size` of `interpolate`, as does a tensor with one element. A parameter's
        rank and dtype are known only as far as `types` declares them. Numbers and lists in a call
        take the declared dtype, unless that is bool.
        """
        self._core.check_can_bind(name)
        return trace_program(
            self._core, function, name, parameters, types or {}, batch_on_gpu, if_version
        )

    def get_program(self, name: str) -> Program:
        """Finds the program that any client stored as `name`.

        Its results come in the form that its traced function returned, and a model's as a dict.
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

        `columns` has a dtype for each column, or a dtype and a row's shape, as in `("f32", [384])`
        or `"f32[384]"`.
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

        A module is exported in evaluation mode, with the parameter names of `forward`. With
        `onnxscript` installed, every size that the module allows may vary. Otherwise only each
        input's first size may, and the first result is named `output`.
        """
        self._core.check_can_bind(name)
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
        if is_path and not pathlib.Path(model).exists():
            problem = "No such file or folder (fetch a Hugging Face model with `hf download` first)"
            raise FileNotFoundError(errno.ENOENT, problem, os.fspath(model))
        with (
            contextlib.nullcontext(pathlib.Path(model))
            if is_path
            else exported(model, example, export_options or {})
        ) as path:
            self._core.lease.release_dropped()
            if self._core.caller.wait:
                # This waits for a server that is shutting down, whose refusal would end the stream.
                self._core.call("GetServerInfo", pb.GetServerInfoRequest(skip_devices=True))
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

    def _name_of(self, tensor: Tensor | Table | str) -> str:
        if isinstance(tensor, Table):
            return tensor._table_name._name_in(self._core)
        return tensor if isinstance(tensor, str) else tensor._name_in(self._core)


def _handles_on(page: pb.ListResponse) -> list[Handle]:
    handles: list[Handle] = [*page.tensors, *page.programs, *page.tables]
    return sorted(handles, key=lambda handle: handle.name)
