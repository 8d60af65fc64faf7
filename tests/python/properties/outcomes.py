"""Makes a call that may be refused, but that must never meet a bug."""

import grpc
import pytest
from wire import reason_of

HANG_SECONDS = 30
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "PERMISSION_DENIED"}


def attempt(caller, method, request):
    """The reply, or None if the server refused. A panic, a crash or a hang fails the test."""
    call = getattr(caller.stub, method)
    try:
        return call(request, metadata=caller.metadata, timeout=HANG_SECONDS)
    except grpc.RpcError as error:
        code, reason, message = error.code().name, reason_of(error), error.details()
    if reason == "RUN_TIME_LIMIT" or (reason and code in REFUSALS):
        return None
    pytest.fail(f"{code} ({reason}): {message}\n{request}", pytrace=False)
