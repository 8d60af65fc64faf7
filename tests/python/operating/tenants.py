"""Callers with connections and sessions of their own, and work to keep them busy."""

import grpc
from operating.conftest import TOKENS
from tenside.v1 import service_pb2
from wire import Caller, step


def calling(stack, server, token=None, channel=None, has_session=True):
    """A caller in a new session, on a new connection unless it is given a channel."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    caller = Caller(channel or stack.enter_context(grpc.insecure_channel(server.address, options)))
    if token:
        caller.metadata.append(("authorization", f"Bearer {TOKENS[token]}"))
    if has_session:
        caller.metadata.append(("tenside-session", caller.call("CreateSession").session.id))
    return caller


def matmul(side):
    """Steps whose last gives `side`."""
    return [
        step("create", "x", dtype="f32", shape=[side, side], fill=1),
        step("matmul", "y", a="x", b="x"),
        step("max", "y", input="y"),
    ]


def start_run(caller, steps, fetch=("y",), **fields):
    request = service_pb2.RunRequest(steps=steps, fetch=fetch, **fields)
    return caller.stub.Run.future(request, metadata=caller.metadata)
