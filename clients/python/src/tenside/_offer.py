"""The local files that `upload_file` lets the server read: what the user named, and nothing else.

The server's paths start from the folder that holds what was named. Links are the user's own, and
are followed wherever they lead.
"""

from __future__ import annotations

import io
import os
import pathlib
import stat
from collections.abc import Sequence

from tenside.v1 import service_pb2 as pb

# The most that a server may ask for at once.
_MAX_READ_BYTES = 1 << 20


class Offer:
    """One file and the model's files beside it, or one folder. Files stay open until `close`."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._is_folder = stat.S_ISDIR(path.stat().st_mode)
        # A path such as `.` has no last part of its own.
        name = path.resolve().name if path.name in ("", "..") else path.name
        # What the server knows the path by.
        self.name = os.fsencode(name).decode(errors="replace") or "folder"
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
            folder = os.fsdecode(asked) or "."
            names = [each.name for each in path.iterdir() if self._resolve(f"{folder}/{each.name}")]
            return pb.PathInfo(kind=pb.PathInfo.KIND_FOLDER, names=map(os.fsencode, names))
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(mode):
            return pb.PathInfo(kind=pb.PathInfo.KIND_OTHER)
        if asked not in self._files:
            file = io.FileIO(path)
            self._files[asked] = (file, os.fstat(file.fileno()))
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

    def _resolve(self, asked: str) -> pathlib.Path | None:
        """Where a path of the server's leads, if it is on offer."""
        if asked.startswith("/") or "\0" in asked:
            return None
        parts = [part for part in asked.split("/") if part not in ("", ".")]
        starts_with_name = bool(parts) and os.fsencode(parts[0]) == self.name.encode()
        if starts_with_name and len(parts) == 1:
            return self._path
        if self._is_folder:
            return _below(self._path, parts[1:]) if starts_with_name else None
        if not parts or self._may_belong_to_model(parts):
            return _below(self._path.parent, parts)
        return None

    def _may_belong_to_model(self, parts: Sequence[str]) -> bool:
        """Whether a file near the named one could be another shard or part of it, or an index."""
        named = self.name.lower()
        other = parts[-1].lower()
        is_beside = len(parts) == 1
        is_shard = other.endswith(".safetensors")
        is_index = other.endswith(".json") and "index" in other.split(".")
        if named.endswith(".json"):
            return is_shard
        if named.endswith(".safetensors"):
            return is_beside and (is_shard or is_index)
        return named.endswith(".gguf") and is_beside and other.endswith(".gguf")


def _below(folder: pathlib.Path, parts: Sequence[str]) -> pathlib.Path | None:
    # Hidden names are never a model's, and `..` is one of them.
    if any(part.startswith(".") for part in parts):
        return None
    # On Windows one part could hold a drive or more separators.
    if any(pathlib.PurePath(part).name != part for part in parts):
        return None
    return folder.joinpath(*parts)
