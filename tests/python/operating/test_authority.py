"""Stock clients need no option, whatever they send as a call's `:authority`.

The Go, Java and Node clients are in manual/test_languages.py.
"""

import json
import subprocess

import grpc
import numpy as np
import pytest
from serving import serve
from wire import Caller

NAMES = ["grpc.sock", "a b:ソケット"]


@pytest.mark.parametrize("name", NAMES)
def test_grpcio_calls_a_unix_socket(tmp_path, name):
    weights = np.arange(1 << 21, dtype=np.float32)
    with (
        serve(listen=[f"unix://{tmp_path}/{name}"]) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        # Each session id is a new entry of HPACK's table, which these fill several times over.
        for _ in range(300):
            with Caller(channel).session() as session:
                assert session.call("GetSession").session.id == session.session_id
        with Caller(channel).session() as session:
            session.upload("w", weights)
            assert np.array_equal(session.download("w"), weights)


def test_grpcio_calls_a_list_of_addresses():
    with (
        serve(listen=["127.0.0.1:0"] * 2) as server,
        grpc.insecure_channel("ipv4:" + ",".join(server.addresses)) as channel,
    ):
        assert Caller(channel).call("GetServerInfo", skip_devices=True).session_count == 0


@pytest.mark.ci
@pytest.mark.parametrize("target", ["unix://{}", "-authority {0} unix://{0}"])
def test_grpcurl_calls_a_unix_socket(tmp_path, target):
    """The second case sends the raw path, which Go's library Huffman-codes."""
    path = tmp_path / "grpc.sock"
    command = ["grpcurl", "-plaintext", *target.format(path).split()]
    with serve(listen=[f"unix://{path}"]):
        answer = subprocess.check_output([*command, "tenside.v1.TensorService/CreateSession"])
    assert json.loads(answer)["session"]["id"]
