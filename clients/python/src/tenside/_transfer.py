"""Streams a tensor's bytes up and down, and goes on after a broken connection or an overload.

Chunks bypass protobuf, which would copy each of them twice more. In both directions a chunk
message is field 2 alone: a tag, a length and the bytes.
"""

from __future__ import annotations

import contextlib
import hashlib
import random
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tenside._connection import Caller, translated
from tenside._elements import Bytes
from tenside._errors import DataLoss, DeadlineExceeded, Error, Unavailable
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorHandle

# Takes the bytes that have been moved, and the bytes in all.
Progress: TypeAlias = Callable[[int, int], object]

# How long to wait for a server that is out of reach or overloaded.
_WAIT_SECONDS = 10.0
# How many breaks in a row may bring no progress.
_FRUITLESS_ATTEMPTS = 5


def upload(
    caller: Caller,
    header: pb.UploadHeader,
    data: Bytes,
    chunk_bytes: int,
    progress: Progress | None,
) -> TensorHandle:
    """Sends `data` as the tensor that `header` declares."""
    # One chunk has nothing to resume, and is not worth the record that the server keeps of an id.
    if data.size > chunk_bytes:
        header.upload_id = secrets.token_hex(16)
    patience = Patience(caller)
    watcher = _Watcher(progress) if progress is not None else None
    while True:
        opening = pb.UploadRequest(header=header)
        try:
            with translated:
                messages = _upload_messages(opening, data.data, chunk_bytes, watcher)
                answer = caller.channel.upload(messages, **caller.options())
            return pb.UploadResponse.FromString(answer).tensor
        except Error as error:
            if watcher and watcher.raised:
                _abandon(caller, header)
                raise watcher.raised.pop() from None
            # The broken stream's last chunks can reach the server after it has given its offset.
            if not header.upload_id or not (may_pass(error) or error.reason == "OFFSET_MISMATCH"):
                raise
            state = _upload_state(caller, header, patience, error)
            if state.HasField("tensor"):
                return state.tensor
            header.offset = state.offset


def _abandon(caller: Caller, header: pb.UploadHeader) -> None:
    """Frees what the server holds for a resume, by starting the id afresh for one unsent byte."""
    if header.upload_id:
        tiny = pb.UploadHeader(upload_id=header.upload_id, dtype="DTYPE_U8", shape=[1])
        with contextlib.suppress(Error):
            caller.call("Upload", iter([pb.UploadRequest(header=tiny)]), timeout=_WAIT_SECONDS)


class _Watcher:
    """Reports from the thread on which gRPC sends, where an exception would be logged and lost."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.raised: list[BaseException] = []

    def allows(self, done: int, total: int) -> bool:
        try:
            self._progress(done, total)
        except BaseException as error:
            self.raised.append(error)
            return False
        return True


def _upload_messages(
    opening: pb.UploadRequest, data: memoryview, size: int, watcher: _Watcher | None
) -> Iterator[bytes]:
    header = opening.header
    yield opening.SerializeToString()
    digest = hashlib.sha256(data[: header.offset]) if header.checksum else None
    for start in range(header.offset, len(data), size):
        chunk = data[start : start + size]
        # Before the chunk goes, so that a callback that raises always leaves the name unbound.
        if watcher and not watcher.allows(start + len(chunk), len(data)):
            return
        if digest:
            digest.update(chunk)
        yield chunk_prefix(len(chunk)) + chunk
    if digest:
        yield pb.UploadRequest(sha256=digest.hexdigest()).SerializeToString()


def _upload_state(
    caller: Caller, header: pb.UploadHeader, patience: Patience, cause: Error
) -> pb.GetUploadResponse:
    while True:
        patience.wait(header.offset, cause)
        try:
            request = pb.GetUploadRequest(upload_id=header.upload_id)
            state: pb.GetUploadResponse = caller.call("GetUpload", request)
            return state
        except Error as error:
            if error.reason == "UPLOAD_NOT_FOUND":
                return pb.GetUploadResponse()
            if not may_pass(error):
                raise
            cause = error


def download(
    caller: Caller,
    name: str,
    allocate: Callable[[TensorHandle], Bytes],
    checksum: bool,
    progress: Progress | None,
) -> tuple[TensorHandle, Bytes]:
    """Receives one version of a tensor into the memory that `allocate` gives for it."""
    receiver = _Receiver(allocate)
    request = pb.DownloadRequest(name=name, checksum=checksum)
    patience = Patience(caller)
    while True:
        stream = None
        try:
            with translated:
                stream = caller.channel.download(request.SerializeToString(), **caller.options())
                for message in stream:
                    receiver.take(message)
                    if progress is not None and receiver.target:
                        progress(receiver.position, receiver.target[1].size)
            return receiver.finish(checksum)
        except Error as error:
            if not may_pass(error):
                raise
            # The server's checksum covers one stream, so only a whole one vouches for every byte.
            request.offset = 0 if checksum else receiver.position
            if receiver.target:
                request.if_version[name] = receiver.target[0].version
            patience.wait(request.offset, error)
        finally:
            if stream is not None:
                stream.cancel()


class _Receiver:
    """Lays the messages of a download, over any number of streams, into one buffer."""

    def __init__(self, allocate: Callable[[TensorHandle], Bytes]) -> None:
        self._allocate = allocate
        self._sha256 = ""
        self.target: tuple[TensorHandle, Bytes] | None = None
        self.position = 0

    def take(self, message: bytes) -> None:
        chunk = _bare_chunk(message)
        if chunk is None:
            parsed = pb.DownloadResponse.FromString(message)
            if parsed.HasField("header"):
                tensor = parsed.header.tensor
                self.target = self.target or (tensor, self._allocate(tensor))
                self.position = parsed.header.offset
            self._sha256 = parsed.sha256
            chunk = memoryview(parsed.chunk)
        if self.target:
            self.target[1].data[self.position : self.position + len(chunk)] = chunk
            self.position += len(chunk)

    def finish(self, checksum: bool) -> tuple[TensorHandle, Bytes]:
        if not self.target or self.position != self.target[1].size:
            raise DataLoss(f"the download ended early, after {self.position} bytes")
        if checksum and hashlib.sha256(self.target[1].data).hexdigest() != self._sha256:
            raise DataLoss("the bytes that arrived lack the server's SHA-256", "CHECKSUM_MISMATCH")
        return self.target


class Patience:
    """Decides whether a failed transfer gets another attempt."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._seconds = min(caller.timeout or _WAIT_SECONDS, _WAIT_SECONDS)
        self._furthest = 0
        self._fruitless = 0
        self._slept = 0.0

    def wait(self, position: int, cause: Error) -> None:
        """Returns when it is time for another attempt, or raises `cause`."""
        if position > self._furthest:
            self._furthest, self._fruitless, self._slept = position, 0, 0.0
        if cause.reason == "OVERLOADED":
            self._back_off(cause)
        else:
            self._reconnect(cause)

    def _back_off(self, cause: Error) -> None:
        asked, left = cause.retry_after, self._seconds - self._slept
        if not asked or asked > left:
            raise cause
        # The pause grows, and varies so that callers who were shed together come back apart.
        pause = min(left, asked + random.uniform(0, asked + self._slept / 4))
        time.sleep(pause)
        self._slept += pause

    def _reconnect(self, cause: Error) -> None:
        self._fruitless += 1
        if self._fruitless > _FRUITLESS_ATTEMPTS:
            raise cause
        try:
            request = pb.GetSessionRequest()
            self._caller.call("GetSession", request, wait_for_ready=True, timeout=self._seconds)
        except DeadlineExceeded:
            raise cause from None
        except Error as error:
            if not may_pass(error):
                raise


def may_pass(error: Error) -> bool:
    """Whether the connection broke or the server shed the call."""
    return error.reason == "OVERLOADED" or (isinstance(error, Unavailable) and not error.reason)


def chunk_prefix(length: int) -> bytes:
    """What goes before the bytes of a chunk, as field 2 of a message."""
    prefix = bytearray(b"\x12")
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


def _bare_chunk(message: bytes) -> memoryview | None:
    """The bytes of a message that holds a chunk and nothing else."""
    for size in range(2, min(len(message), 7)):
        if message[:size] == chunk_prefix(len(message) - size):
            return memoryview(message)[size:]
    return None
