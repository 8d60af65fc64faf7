"""Reads local weight files for `Session.upload_file`, each through its format's own library.

It finds the tensors that the server's `Load` would. A file's kind is told from its first bytes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import importlib
import json
import math
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenside._dtypes import Dtype
from tenside._elements import Array, Bytes, Elements, from_array
from tenside._errors import Error, InvalidArgument

_SAFETENSORS_NAMES = {"F8_E4M3": "f8e4m3fn", "F8_E5M2": "f8e5m2", "F4": "f4e2m1fn"}
_SHARD_INDEX = "model.safetensors.index.json"
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_SPLIT_KEYS = ("split.count", "split.no", "split.tensors.count")
_GGUF_STRING, _GGUF_ARRAY = 8, 9
_PICKLE = "which could run code and is never read; convert it to safetensors"


@dataclasses.dataclass
class Entry:
    """A tensor's bytes in its file, and a way to read it when its turn comes."""

    size: int
    read: Callable[[], Elements]


@dataclasses.dataclass
class Contents:
    """A file's tensors and metadata."""

    tensors: dict[str, Entry]
    metadata: dict[str, str]

    def select(self, patterns: Sequence[str]) -> list[str]:
        """The names that match a pattern, in which only `*` and `?` are special; or all."""
        plain = [pattern.replace("[", "[[]") for pattern in patterns or ["*"]]
        names = [n for n in self.tensors if any(fnmatch.fnmatchcase(n, p) for p in plain)]
        if patterns and not names:
            raise InvalidArgument(f"no tensor's name matches {list(patterns)}", "INVALID_REQUEST")
        return names


def read(path: pathlib.Path) -> Contents:
    """Opens a file, a shard index, any part of a split GGUF model, or a model folder."""
    if path.is_dir():
        return _folder(path)
    return _index(path) if path.suffix.lower() == ".json" else _whole(path)


def _folder(path: pathlib.Path) -> Contents:
    # macOS leaves a hidden twin beside each file that it copies.
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    shards, ggufs, pickles = (
        [file for file in files if file.suffix.lower() == suffix]
        for suffix in (".safetensors", ".gguf", ".bin")
    )
    if index := next((file for file in files if file.name.lower() == _SHARD_INDEX), None):
        return _index(index)
    if shards:
        return _merged(shards)
    if len({_parts(file)[0] for file in ggufs}) > 1:
        raise _invalid(path, "the folder has several GGUF files; name one")
    if ggufs:
        return _whole(ggufs[0])
    if pickles:
        raise _invalid(path, f"the folder has only .bin files, each a pickle, {_PICKLE}")
    raise _invalid(path, "the folder has no .safetensors or .gguf file")


def _index(path: pathlib.Path) -> Contents:
    _start(path)
    with _blaming(path, "it is not an index of shards: "):
        shard_of = json.loads(path.read_bytes())["weight_map"]
        shards = [path.parent / shard for shard in sorted(set(shard_of.values()))]
    contents = _merged(shards)
    for name, shard in shard_of.items():
        if name not in contents.tensors:
            raise _invalid(path, f"it puts the tensor {name!r} in {shard!r}, which lacks it")
    return contents


def _parts(path: pathlib.Path) -> list[pathlib.Path]:
    """The files of the model that `path` belongs to, going by the names that gguf-split gives."""
    found = _PART.fullmatch(path.name)
    if not (found and 1 <= int(found[2]) <= int(found[3])):
        return [path]
    stem, _, count, suffix = found.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]


def _whole(path: pathlib.Path) -> Contents:
    parts = _parts(path)
    contents = _merged(parts)
    if (stated := contents.metadata.get("split.count", "")).isdecimal():
        # A model that gguf-split has merged again says 0.
        if (count := max(int(stated), 1)) != len(parts):
            raise _invalid(
                path,
                f"it is one of {count} parts; keep them together, named as in "
                f"NAME-00001-of-{count:05}.gguf",
            )
        for key in _SPLIT_KEYS:
            contents.metadata.pop(key, None)
    return contents


def _merged(paths: list[pathlib.Path]) -> Contents:
    merged = Contents({}, {})
    for path in paths:
        with _blaming(path):
            shard = _file(path)
        if twice := merged.tensors.keys() & shard.tensors.keys():
            raise _invalid(path, f"there is more than one tensor {min(twice)!r}")
        merged.tensors |= shard.tensors
        merged.metadata |= shard.metadata
    return merged


def _start(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise _invalid(path, "it is a Git LFS pointer; fetch the file with `git lfs pull`")
    return start


def _file(path: pathlib.Path) -> Contents:
    start = _start(path)
    if start.startswith(b"GGUF"):
        return _gguf(path)
    if start.startswith(b"\x93NUMPY"):
        return _npy(path)
    # A header's length can begin as a zip archive or a pickle does.
    if start[4:9] in (b"\0\0\0\0{", b"\0\0\0\0 "):
        return _safetensors(path)
    if start.startswith(b"PK"):
        return _npz(path)
    if re.match(rb"\x80[\x02-\x05]", start):
        raise _invalid(path, f"it is a pickle, {_PICKLE}")
    if len(start) < 9:
        raise _invalid(path, f"the file is cut short at {len(start)} bytes")
    raise _invalid(path, "it is not safetensors, GGUF, .npy or .npz")


def _safetensors(path: pathlib.Path) -> Contents:
    # The library checks the file. It cannot hand NumPy every dtype, so the bytes are mapped here.
    with _library("safetensors").safe_open(path, "numpy") as file:
        names, metadata = file.keys(), file.metadata() or {}
    mapped: Bytes = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
    header = json.loads(mapped[8:start].tobytes())
    tensors = {}
    for name in names:
        entry = header[name]
        dtype = _SAFETENSORS_NAMES.get(entry["dtype"], entry["dtype"])
        data = mapped[start:][slice(*entry["data_offsets"])]
        tensors[name] = _raw(path, name, dtype, entry["shape"], data)
    return Contents(tensors, metadata)


def _gguf(path: pathlib.Path) -> Contents:
    gguf = _library("gguf")
    file = gguf.GGUFReader(path)
    if file.endianess != gguf.GGUFEndian.LITTLE:
        raise _invalid(path, "it is big-endian")
    tensors = {}
    for tensor in file.tensors:
        dtype, shape = tensor.tensor_type.name, tensor.shape.tolist()[::-1]
        data = file.data[tensor.data_offset :][: tensor.n_bytes]
        tensors[tensor.name] = _raw(path, tensor.name, dtype, shape, data)
    metadata = {}
    # The reader lists the header's own three numbers first.
    for key, field in list(file.fields.items())[3:]:
        _, _, kind, *parts = field.parts
        value = _gguf_value(kind[0], iter(parts))
        is_text = isinstance(value, str)
        metadata[key] = (
            value if is_text else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        )
    return Contents(tensors, metadata)


def _gguf_value(kind: int, parts: Iterator[Array]) -> Any:
    """The reader's own `contents` flattens nested arrays, and fails on text that is not UTF-8."""
    first = next(parts).item()
    if kind == _GGUF_STRING:
        return next(parts).tobytes().decode(errors="replace")
    if kind == _GGUF_ARRAY:
        return [_gguf_value(first, parts) for _ in range(next(parts).item())]
    return first if math.isfinite(first) else None


def _raw(path: pathlib.Path, name: str, dtype: str, shape: list[int], data: Bytes) -> Entry:
    def read() -> Elements:
        if dtype.lower() not in Dtype.__members__:
            raise _invalid(path, f"{name!r} is of type {dtype}, which Tenside lacks")
        return Elements(Dtype[dtype.lower()], tuple(shape), data)

    return Entry(data.size, read)


def _npy(path: pathlib.Path) -> Contents:
    array = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call,unused-ignore]
    return Contents({path.stem: Entry(array.nbytes, lambda: _array(path, path.stem, array))}, {})


def _array(path: pathlib.Path, name: str, array: Array) -> Elements:
    try:
        return from_array(array)
    except InvalidArgument:
        raise _invalid(path, f"{name!r} is of type {array.dtype}, which Tenside lacks") from None


def _npz(path: pathlib.Path) -> Contents:
    def member(name: str) -> Elements:
        with _blaming(path, f"{name!r}: "), archive.open(name) as file:
            return _array(path, name, np.lib.format.read_array(file, allow_pickle=False))

    archive = zipfile.ZipFile(path)
    names = archive.namelist()
    if any(name.endswith(".pkl") for name in names):
        raise _invalid(path, f"it is a PyTorch pickle, {_PICKLE}")
    members = [name for name in names if name.endswith(".npy")]
    if names and not members:
        raise _invalid(path, "it is a zip archive with no .npy file in it")
    tensors = {
        n.removesuffix(".npy"): Entry(archive.getinfo(n).file_size, functools.partial(member, n))
        for n in members
    }
    return Contents(tensors, {})


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"reading this file needs the extra tenside[{name}]") from error


def _invalid(path: pathlib.Path, cause: str) -> InvalidArgument:
    return InvalidArgument(f"cannot read {str(path)!r}: {cause}", "INVALID_FILE")


@contextlib.contextmanager
def _blaming(path: pathlib.Path, part: str = "") -> Iterator[None]:
    """Names the file in whatever a library raises about its contents."""
    try:
        yield
    except (Error, OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise _invalid(path, f"{part}{type(error).__name__}: {error}") from error
