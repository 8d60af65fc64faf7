"""A reply is measured before its call takes effect, and by default it fits a stock client."""

import grpc
import numpy as np
import pytest
from service.observing import MIB, names
from wire import Caller, refused, step


@pytest.fixture
def stock(server, session):
    """The session, through a channel that keeps gRPC's limit of 4 MiB on a reply."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield Caller(channel, session.session_id)


def filled(shape, dtype="u8"):
    return [step("create", "x", dtype=dtype, shape=shape, fill=1)]


@pytest.mark.parametrize("max_fetch_bytes", [0, 4 * MIB])
def test_a_fetch_of_exactly_4_mib_is_refused_and_binds_nothing(stock, max_fetch_bytes):
    steps = filled([1024, 1024], "f32")
    with refused("FETCH_TOO_LARGE", naming="Download"):
        stock.run(steps, fetch=["x"], keep={"x": "x"}, max_fetch_bytes=max_fetch_bytes)
    assert names(stock) == {}


@pytest.mark.parametrize("fields", [{}, {"keep": {"x": ""}, "time_steps": True}])
def test_near_the_limit_a_reply_either_arrives_or_is_refused_by_the_server(stock, fields):
    arrived = []
    for short in range(0, 200, 8):
        before = names(stock)
        try:
            stock.run(filled([4 * MIB - short]), fetch=["x"], **fields)
            arrived.append(short)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
            assert names(stock) == before
    assert 0 < min(arrived) < 160


def test_handles_count_and_a_caller_may_allow_more(session, stock):
    stock.upload("x", np.float32(1))
    arguments = {f"x{nth}".ljust(200): "x" for nth in range(10_000)}
    keep = {key: key for key in arguments}
    with refused("FETCH_TOO_LARGE", naming="max_fetch_bytes"):
        stock.run(arguments=arguments, keep=keep)
    assert list(names(stock)) == ["x"]
    reply = session.run(arguments=arguments, keep=keep, max_fetch_bytes=8 * MIB)
    assert len(reply.tensors) == 10_000


def test_a_fetch_that_changes_nothing_may_take_all_that_it_was_allowed(caller):
    assert caller.fetch(filled([8 * MIB]), max_fetch_bytes=8 * MIB)[0].size == 8 * MIB


def register(caller, name, parameter_count):
    parameters = [str(nth).ljust(500) for nth in range(parameter_count)]
    caller.call("RegisterProgram", name=name, parameters=parameters, results=parameters[:1])


def test_a_program_whose_handle_would_not_fit_is_not_stored(stock):
    with refused("LIMIT_EXCEEDED", naming="parameters"):
        register(stock, "p", 10_000)
    assert names(stock) == {}


def test_a_page_of_large_handles_ends_early(stock):
    for nth in range(5):
        register(stock, f"large {nth}", 3000)
    pages = [stock.call("List", prefix="large")]
    while pages[-1].next_page_token:
        pages.append(stock.call("List", prefix="large", page_token=pages[-1].next_page_token))
    assert [len(page.programs) for page in pages] == [2, 2, 1]
