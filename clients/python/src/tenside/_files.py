"""Reads local weight files for `Session.upload_file`, each through its format's own library."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import importlib
import json
import pathlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenside._dtypes import Dtype
from tenside._elements import Bytes, Elements, from_array
from tenside._errors import Error, InvalidArgument

_SAFETENSORS_NAMES = {"F8_E4M3": "f8e4m3fn", "F8_E5M2": "f8e5m2", "F4": "f4e2m1fn"}
_SHARD_INDEX = "model.safetensors.index.json"


@dataclasses.dataclass
class Contents:
    """A file's metadata, and a way to read each tensor when its turn comes."""

    tensors: dict[str, Callable[[], Elements]]
    metadata: dict[str, str]

    def select(self, patterns: Sequence[str]) -> list[str]:
        """The names that match a pattern, in which only `*` and `?` are special; or all."""
        plain = [pattern.replace("[", "[[]") for pattern in patterns or ["*"]]
        names = [n for n in self.tensors if any(fnmatch.fnmatchcase(n, p) for p in plain)]
        if patterns and not names:
            raise InvalidArgument(f"no tensor's name matches {list(patterns)}", "INVALID_REQUEST")
        return names


def read(path: pathlib.Path) -> Contents:
    """Opens a file, a shard index or a model folder."""
    if path.is_dir():
        return _folder(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        kinds = ".safetensors, a shard index, .gguf, .npy and .npz"
        raise _invalid(path, f"only {kinds} are read, and never a pickle, such as PyTorch's .bin")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise _invalid(path, "it is a Git LFS pointer; fetch the file with `git lfs pull`")
    with _blaming(path):
        return reader(path)


def _folder(path: pathlib.Path) -> Contents:
    if (path / _SHARD_INDEX).exists():
        return read(path / _SHARD_INDEX)
    shards = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors")
    if not shards:
        raise _invalid(path, "the folder has no .safetensors file")
    return _merged(path, shards)


def _index(path: pathlib.Path) -> Contents:
    shard_of = json.loads(path.read_bytes())["weight_map"]
    contents = _merged(path, [path.parent / shard for shard in sorted(set(shard_of.values()))])
    if missing := [name for name in shard_of if name not in contents.tensors]:
        raise _invalid(path, f"no shard has {missing[0]!r}")
    return contents


def _merged(path: pathlib.Path, shards: list[pathlib.Path]) -> Contents:
    merged = Contents({}, {})
    for shard in map(read, shards):
        if twice := merged.tensors.keys() & shard.tensors.keys():
            raise _invalid(path, f"more than one shard has {min(twice)!r}")
        merged.tensors |= shard.tensors
        merged.metadata |= shard.metadata
    return merged


def _safetensors(path: pathlib.Path) -> Contents:
    # The library checks the file. It cannot hand NumPy every dtype, so the bytes are mapped here.
    with _library("safetensors").safe_open(path, "numpy") as file:
        names, metadata = file.keys(), file.metadata() or {}
    mapped: Bytes = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
    header = json.loads(mapped[8:start].tobytes())
    tensors: dict[str, Callable[[], Elements]] = {}
    for name in names:
        entry = header[name]
        dtype = _SAFETENSORS_NAMES.get(entry["dtype"], entry["dtype"])
        data = mapped[start:][slice(*entry["data_offsets"])]
        tensors[name] = functools.partial(_raw, path, name, dtype, entry["shape"], data)
    return Contents(tensors, metadata)


def _gguf(path: pathlib.Path) -> Contents:
    gguf = _library("gguf")
    file = gguf.GGUFReader(path)
    if file.endianess != gguf.GGUFEndian.LITTLE:
        raise _invalid(path, "it is big-endian")
    tensors: dict[str, Callable[[], Elements]] = {}
    for tensor in file.tensors:
        dtype, shape = tensor.tensor_type.name, tensor.shape.tolist()[::-1]
        data = file.data[tensor.data_offset :][: tensor.n_bytes]
        tensors[tensor.name] = functools.partial(_raw, path, tensor.name, dtype, shape, data)
    # The reader lists the header's own counts as fields under "GGUF.".
    values = {k: field.contents() for k, field in file.fields.items() if not k.startswith("GGUF.")}
    return Contents(
        tensors, {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
    )


def _raw(path: pathlib.Path, name: str, dtype: str, shape: list[int], data: Bytes) -> Elements:
    if dtype.lower() not in Dtype.__members__:
        raise _invalid(path, f"{name!r} is of type {dtype}, which Tenside lacks")
    return Elements(Dtype[dtype.lower()], tuple(shape), data)


def _npy(path: pathlib.Path) -> Contents:
    array = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call,unused-ignore]
    return Contents({path.stem: lambda: from_array(array)}, {})


def _npz(path: pathlib.Path) -> Contents:
    def member(name: str) -> Elements:
        with _blaming(path, f"{name!r}: "), archive.open(name) as file:
            return from_array(np.lib.format.read_array(file, allow_pickle=False))

    archive = zipfile.ZipFile(path)
    members = archive.namelist()
    return Contents({n.removesuffix(".npy"): functools.partial(member, n) for n in members}, {})


_READERS = {
    ".safetensors": _safetensors,
    ".json": _index,
    ".gguf": _gguf,
    ".npy": _npy,
    ".npz": _npz,
}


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
