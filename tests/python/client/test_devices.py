"""What the client sends or makes for an op goes where the op's tensors are.

The GPUs are those of the stand-in driver.
"""

import os

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from gpu import stand_in
from serving import serve

pytestmark = pytest.mark.ci

A, B = normal(2, 3), normal(3)


@pytest.fixture(scope="module")
def client():
    environment = {**os.environ, **stand_in.environment()}
    with (
        serve("--max-message-size=1MiB", env=environment) as server,
        ts.connect(server.address, timeout=300) as connected,
    ):
        yield connected


@pytest.fixture(params=[("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:1")], ids="-".join)
def devices(request):
    """The session's default, and another."""
    return request.param


@pytest.fixture
def s(client, devices):
    with client.session(device=devices[0]) as session:
        yield session


@pytest.fixture
def away(devices):
    return devices[1]


def assert_on(device, tensor, want):
    assert tensor.device == device
    assert_same(tensor, want)


@pytest.mark.parametrize("name", [None, "x"])
def test_arrays_and_lists_follow_a_tensor_in_one_call(s, away, name, runs):
    x = s.upload(A, name, device=away)
    cases = [
        (B + x, B + A),
        (x * [1.0, 2.0, 3.0], A * np.float32([1, 2, 3])),
        (x[:, [2, 0]], A[:, [2, 0]]),
        (ts.concat([A, x]), np.concatenate([A, A])),
        (ts.nn.linear(B, x), A @ B),
        (ts.where(A > 0, x, 0), np.where(A > 0, A, 0)),
        (ts.ones_like(x), np.ones_like(A)),
    ]
    assert len(runs) == len(cases)
    for got, want in [*cases, (~(x > 0) & True, A <= 0)]:
        assert_on(away, got, want)


def test_an_array_too_large_for_a_message_follows_too(s, away):
    large = normal(200_000)
    assert_on(away, s.upload(np.float32(1), device=away) + large, 1 + large)


def test_arrays_follow_a_name_that_moves(s, devices):
    x = s.bind({"x": s.upload(A)})["x"]
    for device in (*reversed(devices), devices[1]):
        s["x"] = x.to_device(device)
        assert_on(device, x + B, A + B)


def test_a_tensor_moves_only_when_asked(s, devices):
    home, away = devices
    x = s.upload(A)
    for moved in (x.to_device(away), ts.asarray(x, device=away), ts.to_device(A, away)):
        assert_on(away, moved, A)
        assert_on(home, moved.to_device(home), A)
        with refused(ts.InvalidArgument, "DEVICE_MISMATCH", "to_device"):
            x + moved


def test_a_created_tensor_goes_to_the_device_that_is_named(s, devices):
    home, away = devices
    assert_on(home, ts.zeros(2), np.zeros(2, np.float32))
    assert_on(away, ts.zeros(2, device=away), np.zeros(2, np.float32))
    assert_on(away, ts.asarray(A, device=away), A)
    assert_on(away, ts.zeros_like(s.upload(A), device=away), np.zeros_like(A))


def test_a_programs_arrays_and_constants_follow_its_tensor_arguments(s, away):
    program = s.program(lambda x, y: (x + y) * B)
    assert_on(away, program(A, s.upload(A, device=away), keep={0: None}), (A + A) * B)


def test_a_traced_size_has_no_device(s, away):
    program = s.program(lambda x: x.to_device(away) * (x.shape[0] + x.shape[1]))
    assert_on(away, program(A, keep={0: None}), A * 5)
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", "cannot hold 301"):
        program(np.ones((300, 1), np.uint8))


def test_a_traced_arange_is_where_the_tensor_of_its_stop_is(s, away):
    program = s.program(
        lambda x: ts.arange(x.shape[0], x.to_device(away).shape[1] + x.shape[0] + 1)
    )
    assert_on(away, program(A, keep={0: None}), np.arange(2, 6))
