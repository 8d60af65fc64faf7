"""The local files that `upload_file` lets the server read: the named model, and no more.

The server's paths start from the folder that holds what was named. Links are the user's own, and
are followed wherever they lead.
"""

from __future__ import annotations

import io
import os
import pathlib
import re
import stat
from collections.abc import Sequence

from tenside.v1 import service_pb2 as pb

# The most that a server may ask for at once.
_MAX_READ_BYTES = 1 << 20


class Offer:
    """One file and its shards, or a folder's model files. Files stay open until `close`."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._is_folder = stat.S_ISDIR(path.stat().st_mode)
        # A path such as `.` has no last part of its own.
        name = path.resolve().name if path.name in ("", "..") else path.name
        # What the server knows the path by.
        self.name = os.fsencode(name).decode(errors="replace") or "folder"
        # Whether the named file may be a shard, and an index lies beside it.
        self._may_be_indexed = (
            self.name.lower().endswith(".safetensors")
            and _without_digits(self.name) != self.name
            and any(_is_index(each.name.lower()) for each in path.parent.glob("*"))
        )
        # By the server's paths, each as it was when it was opened.
        self._files: dict[bytes, tuple[io.FileIO, os.stat_result]] = {}
        self._buffer = memoryview(bytearray(_MAX_READ_BYTES))

    def close(self) -> None:
        """Closes the files."""
        for file, _ in self._files.values():
            file.close()

    def look_up(self, asked: bytes) -> pb.PathInfo:
        """What lies at a path of the server's."""
        path = self._resolve(os.fsdecode(asked))
        if path is None:
            return pb.PathInfo(kind=pb.PathInfo.KIND_WITHHELD)
        try:
            mode = path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return pb.PathInfo(kind=pb.PathInfo.KIND_MISSING)
        if stat.S_ISDIR(mode):
            names = [each.name for each in path.iterdir() if self._is_listed(each.name)]
            return pb.PathInfo(kind=pb.PathInfo.KIND_FOLDER, names=map(os.fsencode, names))
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(mode):
            return pb.PathInfo(kind=pb.PathInfo.KIND_OTHER)
        if asked not in self._files:
            self._open(asked, path)
        return pb.PathInfo(kind=pb.PathInfo.KIND_FILE, size_bytes=self._files[asked][1].st_size)

    def read(self, read: pb.FileRead) -> memoryview:
        """The ranges' bytes, joined, as far as the file has them. The next read overwrites them."""
        size = sum(each.length for each in read.ranges)
        if read.path not in self._files or size > _MAX_READ_BYTES:
            raise PermissionError("these bytes are not on offer")
        file, _ = self._files[read.path]
        filled = 0
        for each in read.ranges:
            file.seek(each.offset)
            end = filled + each.length
            while filled < end:
                if not (count := file.readinto(self._buffer[filled:end])):
                    return self._buffer[:filled]
                filled += count
        return self._buffer[:filled]

    def check_unchanged(self) -> None:
        """Raises if a file has been written to, since it may have given parts of two versions."""
        for file, opened in self._files.values():
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (opened.st_size, opened.st_mtime_ns):
                raise OSError(f"{file.name} changed while it was read")

    def _open(self, asked: bytes, path: pathlib.Path) -> None:
        file = io.FileIO(path)
        self._files[asked] = (file, os.fstat(file.fileno()))

    def _resolve(self, asked: str) -> pathlib.Path | None:
        """Where a path of the server's leads, if it is on offer."""
        if asked.startswith("/") or "\0" in asked:
            return None
        parts = [part for part in asked.split("/") if part not in ("", ".")]
        starts_with_name = bool(parts) and os.fsencode(parts[0]) == self.name.encode()
        if starts_with_name and len(parts) == 1:
            return self.path
        if self._is_folder:
            is_offered = starts_with_name and _is_model_file(parts[1:])
            return below(self.path, parts[1:]) if is_offered else None
        if not parts or (len(parts) == 1 and self._may_belong_to_model(parts[0].lower())):
            return below(self.path.parent, parts)
        return None

    def _is_listed(self, name: str) -> bool:
        # A named folder's other names tell the server why it holds no model.
        return not name.startswith(".") if self._is_folder else self._resolve(name) is not None

    def _may_belong_to_model(self, other: str) -> bool:
        """Whether a file beside the named one could be another shard or part of it, or an index."""
        named = self.name.lower()
        is_shard = other.endswith(".safetensors")
        return (
            (named.endswith(".json") and is_shard)
            or (self._may_be_indexed and (is_shard or _is_index(other)))
            or ("-of-" in named and _without_digits(named) == _without_digits(other))
        )


def _is_model_file(parts: Sequence[str]) -> bool:
    """Whether a path within the named folder leads to weights, or to a file that names them."""
    name = parts[-1].lower()
    describes_model = len(parts) == 1 and (name == "config.json" or _is_index(name))
    return describes_model or name.endswith((".safetensors", ".gguf"))


def _is_index(name: str) -> bool:
    """Whether a name in lower case is like `model.safetensors.index.json`."""
    return name.endswith(".json") and "index" in name.split(".")


def _without_digits(name: str) -> str:
    return re.sub("[0-9]", "", name)


def below(folder: pathlib.Path, parts: Sequence[str]) -> pathlib.Path | None:
    """The path that `parts` make within a folder, unless one is hidden or could lead outside."""
    # Hidden names are never a model's, and `..` is one of them.
    if any(part.startswith(".") for part in parts):
        return None
    # On Windows one part could hold a drive or more separators.
    if any(pathlib.PurePath(part).name != part for part in parts):
        return None
    return folder.joinpath(*parts)
