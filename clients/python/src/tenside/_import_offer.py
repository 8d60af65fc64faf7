"""The local files that an import lets the server read.

These are the named file or one ONNX file, the external data that this names, and a model folder's
settings and safetensors files.
"""

from __future__ import annotations

import functools
import os
import pathlib
import re

from tenside._offer import Offer, below

# The bytes before an external data file's path: the key `location`, the tag of its value, and a
# length. Searching for these spares the client from parsing the model.
_LOCATION_KEY = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x20])")
# More than the key, a length and the longest path take.
_MAX_ENTRY_BYTES = 8 << 10
_SEARCH_BYTES = 1 << 20
# Some exporters write a file for each tensor. The server reads one after another.
_MAX_OPEN_FILES = 64
# The files that say how a model's folder is used. A folder's subfolders may have them too.
_SETTINGS_FILES = (
    "added_tokens.json",
    "config.json",
    "config_sentence_transformers.json",
    "model.safetensors.index.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

_Parts = tuple[str, ...]


class ImportOffer(Offer):
    """A folder's settings and weights, the first model that the server asks for, and its data."""

    def __init__(self, path: pathlib.Path) -> None:
        super().__init__(path)
        self._model: _Model | None = None

    def _resolve(self, asked: str) -> pathlib.Path | None:
        parts = _parts_of(asked)
        if not parts:
            return None
        rest = parts[1:]
        is_within = os.fsencode(parts[0]) == self.name.encode()
        if is_within and (path := below(self.path, rest)) is not None:
            if len(rest) <= 1 and path.is_dir():
                return path
            is_near_top = self._is_folder and len(rest) <= 2
            if is_near_top and _is_part_of_folder(path) and not path.is_dir():
                return path
            folders: list[_Parts] = [(), ("onnx",)]
            may_be_model = not rest or (rest[:-1] in folders and path.suffix.lower() == ".onnx")
            if may_be_model and self._model is None:
                self._model = _Model(parts, path)
        if self._model is None:
            return None
        return self._model.path if parts == self._model.asked else self._model.data_file(parts)

    def _open(self, asked: bytes, path: pathlib.Path) -> None:
        if len(self._files) >= _MAX_OPEN_FILES:
            self.check_unchanged()
            for earlier in list(filter(self._is_data, self._files)):
                self._files.pop(earlier)[0].close()
        super()._open(asked, path)

    def _is_data(self, asked: bytes) -> bool:
        """Whether this is a file of external data, which the server reads once, start to end."""
        path = os.fsdecode(asked)
        is_model = self._model is not None and _parts_of(path) == self._model.asked
        return not (is_model or _is_part_of_folder(pathlib.PurePath(path)))


class _Model:
    def __init__(self, asked: _Parts, path: pathlib.Path) -> None:
        self.asked = asked
        self.path = path

    def data_file(self, asked: _Parts) -> pathlib.Path | None:
        """Where a path of the server's leads, if the model names it and it stays in the folder.

        A link may also lead to the folder that the model's own link leads to. That is how a Hugging
        Face cache is laid out.
        """
        depth = len(self.asked) - 1
        if asked[:depth] != self.asked[:depth] or asked[depth:] not in self._locations:
            return None
        path = below(self.path.parent, asked[depth:])
        if path is None:
            return None
        folders = {self.path.parent.resolve(), self.path.resolve().parent}
        is_inside = not path.exists() or not folders.isdisjoint(path.resolve().parents)
        return path if is_inside else None

    @functools.cached_property
    def _locations(self) -> set[_Parts | None]:
        locations = set()
        window = b""
        with self.path.open("rb") as file:
            while more := file.read(_SEARCH_BYTES):
                window = window[-_MAX_ENTRY_BYTES:] + more
                for key in _LOCATION_KEY.finditer(window):
                    length = sum((byte & 0x7F) << 7 * nth for nth, byte in enumerate(key[1]))
                    location = window[key.end() : key.end() + length]
                    if len(location) == length:
                        locations.add(_parts_of(os.fsdecode(location)))
        return locations


def _is_part_of_folder(path: pathlib.PurePath) -> bool:
    return path.name in _SETTINGS_FILES or path.suffix.lower() == ".safetensors"


def _parts_of(path: str) -> _Parts | None:
    """The parts of a relative path, without any `.`."""
    if path.startswith("/") or "\0" in path:
        return None
    return tuple(part for part in path.split("/") if part not in ("", "."))
