"""A Load of any size succeeds from a client with gRPC's default limit of 4 MiB on a message."""

import grpc
import numpy as np
import pytest
from safetensors.numpy import save_file
from wire import Caller, refused

ONE = np.zeros(1, np.float32)


@pytest.fixture
def stock(start, tmp_path):
    address = start(f"--volume=models={tmp_path}").server.address
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield Caller(channel)


def load(caller, **fields):
    return caller.call("Load", volume="models", path="m.safetensors", prefix="shared/", **fields)


def listed(caller):
    page = caller.call("List")
    handles = list(page.tensors)
    while page.next_page_token:
        page = caller.call("List", page_token=page.next_page_token)
        handles += page.tensors
    return handles


@pytest.mark.parametrize(("padding", "names_fit"), [(40, True), (110, False)])
def test_forty_thousand_tensors_load_and_list_gives_their_handles(
    stock, tmp_path, padding, names_fit
):
    names = sorted(f"layers.{nth}.{'w' * padding}" for nth in range(40_000))
    save_file(dict.fromkeys(names, ONE), tmp_path / "m.safetensors", {"format": "pt"})
    reply = load(stock)
    assert (reply.tensor_count, reply.omitted_handles) == (40_000, True)
    assert sorted(reply.tensors) == (names if names_fit else [])
    assert reply.metadata == {"format": "pt"}
    assert [handle.name for handle in listed(stock)] == [f"shared/{name}" for name in names]


def test_a_caller_of_revision_1_is_never_given_fewer_names_than_were_bound(stock, tmp_path):
    save_file({f"{nth}.{'w' * 480}": ONE for nth in range(9000)}, tmp_path / "m.safetensors")
    stock.metadata = [("tenside-min-revision", "1")]
    with refused("LIMIT_EXCEEDED", naming="include"):
        load(stock)
    assert listed(stock) == []
    assert len(load(stock, include=["1*", "2*", "3*", "4*"]).tensors) == 4444


def test_more_metadata_keys_than_fit_are_counted(stock, tmp_path):
    metadata = {f"{nth}.{'k' * 100}": "v" for nth in range(50_000)}
    save_file({"w": ONE}, tmp_path / "m.safetensors", metadata)
    reply = load(stock)
    assert list(reply.tensors.values()) == listed(stock) and not reply.omitted_handles
    assert len(reply.metadata) + reply.omitted_metadata_count == len(metadata)
    assert 0 < len(reply.omitted_metadata) < reply.omitted_metadata_count


def test_a_caller_can_ask_for_a_smaller_reply(stock, tmp_path):
    save_file({f"w{nth}": ONE for nth in range(100)}, tmp_path / "m.safetensors")
    reply = load(stock, max_reply_bytes=1000)
    assert reply.ByteSize() <= 1000 and (len(reply.tensors), reply.omitted_handles) == (100, True)
