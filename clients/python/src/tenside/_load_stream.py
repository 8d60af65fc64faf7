"""Has the server load local files: answers its questions, and goes on after a break or an overload.

The server alone knows the file formats. It binds nothing until this side has confirmed.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import pathlib
import queue
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from tenside._connection import Caller, translated
from tenside._errors import DataLoss, DeadlineExceeded, Error
from tenside._offer import Offer
from tenside._transfer import Patience, Progress, chunk_prefix, may_pass
from tenside.v1 import service_pb2 as pb

# How long to wait for the server to free a load that has been given up.
_CANCEL_SECONDS = 10.0


def upload_file(
    caller: Caller,
    path: pathlib.Path,
    request: pb.LoadRequest,
    checksum: bool,
    progress: Progress | None,
) -> pb.LoadResponse:
    """Loads `path` as `request` says. A file that cannot be read raises the system's error."""
    with contextlib.closing(Offer(path)) as offer:
        request.path = offer.name
        header = pb.LoadStreamHeader(load=request, load_id=secrets.token_hex(16), checksum=checksum)
        patience = Patience(caller)
        furthest = 0
        while True:
            attempt = _Attempt(caller, offer, header)
            try:
                return attempt.run(progress)
            except Error as error:
                if attempt.is_cancelled:
                    raise
                if attempt.failure is not None:
                    raise attempt.failure from None
                if error.reason == "FILE_NOT_FOUND":
                    raise FileNotFoundError(errno.ENOENT, f"in {path.parent}: {error}") from None
                # A whole model may take longer than the deadline of one call.
                ran_out_of_time = isinstance(error, DeadlineExceeded) and attempt.done > furthest
                if attempt.is_confirmed or not (may_pass(error) or ran_out_of_time):
                    raise
                furthest = max(furthest, attempt.done)
                patience.wait(furthest, error)


class _Attempt:
    """One stream. The calling thread hears the questions, and gRPC's own thread answers them."""

    def __init__(self, caller: Caller, offer: Offer, header: pb.LoadStreamHeader) -> None:
        self._caller = caller
        self._offer = offer
        self._header = header
        # None says that no more will come.
        self._questions: queue.SimpleQueue[pb.LoadStreamResponse | None] = queue.SimpleQueue()
        # Held while a file is in use, so that none is once the attempt is over.
        self._answering = threading.Lock()
        self._is_over = False
        # The bytes of tensors that the server has.
        self.done = 0
        # Whether the names may have been bound.
        self.is_confirmed = False
        # Whether this side gave up, as on Ctrl-C or when `progress` raised.
        self.is_cancelled = False
        # Why a question went unanswered.
        self.failure: Exception | None = None

    def run(self, progress: Progress | None) -> pb.LoadResponse:
        with translated:
            stream = self._caller.channel.load_stream(self._requests(), **self._caller.options())
            try:
                return self._listen(stream, progress)
            except grpc.RpcError:
                raise
            except BaseException:
                self._cancel(stream)
                raise
            finally:
                self._questions.put(None)
                stream.cancel()
                with self._answering:
                    self._is_over = True

    def _listen(self, stream: Any, progress: Progress | None) -> pb.LoadResponse:
        for message in stream:
            response = pb.LoadStreamResponse.FromString(message)
            if response.HasField("loaded"):
                return response.loaded
            if not response.HasField("progress"):
                self._questions.put(response)
                continue
            self.done = response.progress.done_bytes
            if progress is not None and self.done:
                progress(self.done, response.progress.total_bytes)
        raise DataLoss("the load ended without its answer")

    def _cancel(self, stream: Any) -> None:
        """Tells the server to keep nothing for a resume, and waits until its memory is free."""
        self.is_cancelled = True
        self._questions.put(None)
        timer = threading.Timer(_CANCEL_SECONDS, stream.cancel)
        timer.start()
        try:
            with contextlib.suppress(grpc.RpcError):
                for _ in stream:
                    pass
        finally:
            timer.cancel()

    def _requests(self) -> Iterator[bytes]:
        yield pb.LoadStreamRequest(header=self._header).SerializeToString()
        while (question := self._questions.get()) is not None and not self.is_cancelled:
            with self._answering:
                if self._is_over:
                    return
                try:
                    answer = self._answer(question)
                except Exception as error:
                    self.failure = error
                    answer = pb.LoadStreamRequest(failure=type(error).__name__).SerializeToString()
            yield answer
        if self.is_cancelled:
            yield pb.LoadStreamRequest(cancel=True).SerializeToString()

    def _answer(self, question: pb.LoadStreamResponse) -> bytes:
        if question.HasField("read"):
            return self._chunk_message(self._offer.read(question.read))
        if question.HasField("look_up"):
            found = self._offer.look_up(question.look_up)
            return pb.LoadStreamRequest(path_info=found).SerializeToString()
        if not question.HasField("confirm"):
            raise DataLoss("the server asked a question that this client does not know")
        self._offer.check_unchanged()
        self.is_confirmed = True
        return pb.LoadStreamRequest(confirmed=True).SerializeToString()

    def _chunk_message(self, chunk: memoryview) -> bytes:
        """Joined by hand, since protobuf would copy the bytes twice more."""
        sha256 = hashlib.sha256(chunk).hexdigest() if self._header.checksum else None
        last_field = pb.LoadStreamRequest(sha256=sha256).SerializeToString()
        return b"".join([chunk_prefix(len(chunk)), chunk, last_field])
