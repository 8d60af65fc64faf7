"""How `upload_file` moves a file: what it sends, what it survives and what it leaves behind."""

import contextlib
import json
import os
import pathlib
import time

import numpy as np
import pytest
import tenside as ts
from client.checks import normal, refused
from client.proxy import Shed, proxy_to
from client.relay import Relay
from safetensors.numpy import save_file
from serving import serve
from tenside._offer import Offer
from tenside.v1 import service_pb2 as pb

MIB = 1 << 20
# The Rust client's tests read the same cases.
OFFERS = json.loads(pathlib.Path(__file__).with_name("offers.json").read_text())


@pytest.fixture(scope="module")
def arrays():
    return {"a": normal(8 * MIB), "b": normal(4 * MIB)}


@pytest.fixture
def model(tmp_path, arrays):
    """48 MiB, most of it in one tensor."""
    save_file(arrays, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay


@pytest.fixture
def proxy(server):
    with proxy_to(server.address) as proxy:
        yield proxy


@contextlib.contextmanager
def session_at(address, timeout=120):
    with ts.connect(address, timeout=timeout) as client, client.session() as session:
        yield session


def assert_holds(weights, arrays):
    assert weights.keys() == arrays.keys()
    assert all(np.array_equal(weights[name].numpy(), array) for name, array in arrays.items())


@pytest.mark.parametrize("checksum", [False, True])
def test_it_resumes_after_each_break(relay, model, arrays, checksum):
    relay.cuts["up"] += [20 * MIB, 40 * MIB]
    with session_at(relay.address) as s:
        weights = s.upload_file(model, checksum=checksum)
        assert relay.cuts["up"] == [] and relay.passed["up"] < 64 * MIB  # From 0 it would be 88.
        assert_holds(weights, arrays)


def test_it_goes_on_from_where_it_was_shed(proxy, model, arrays):
    sizes = []

    def shed_now_and_then(method, message):
        if method == "LoadStream":
            sizes.append(len(message))
            if len(sizes) in (1, 20, 40):
                raise Shed()
        return message

    proxy.on_request = shed_now_and_then
    with session_at(proxy.address) as s:
        assert_holds(s.upload_file(model), arrays)
    assert len(sizes) > 40 and sum(sizes) < 56 * MIB


def test_it_may_take_longer_than_one_calls_deadline(server, model, arrays):
    reports = []

    def dawdle_once(done, total):
        reports.append(done)
        if len(reports) == 3:
            time.sleep(3.2)

    with session_at(server.address, timeout=3) as s:
        assert_holds(s.upload_file(model, progress=dawdle_once), arrays)
    assert reports == sorted(reports)


def test_a_confirmed_load_is_never_repeated(proxy, tmp_path):
    def lose_the_last_answer(method, message):
        if method == "LoadStream" and pb.LoadStreamResponse.FromString(message).HasField("loaded"):
            raise Shed()
        return message

    proxy.on_answer = lose_the_last_answer
    np.save(tmp_path / "w.npy", normal(2))
    with session_at(proxy.address) as s:
        with refused(ts.ResourceExhausted, "OVERLOADED"):
            s.upload_file(tmp_path / "w.npy", if_version={"w": 0})
        assert "w" in s


@pytest.mark.parametrize("stopping", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [0, 48 * MIB - 1])
def test_a_progress_function_that_raises_leaves_nothing(s, model, after, stopping):
    def stop(done, total):
        if done > after:
            raise stopping("enough")

    with pytest.raises(stopping, match="enough"):
        s.upload_file(model, progress=stop)
    assert s.list() == [] and s.info().memory_used_bytes == 0


def test_a_checksum_catches_damage(relay, tmp_path):
    np.save(tmp_path / "w.npy", np.frombuffer(b"tensor bytes" * 1000, np.uint8))
    relay.swap = (b"tensor bytes", b"tensor bites")
    with session_at(relay.address) as s:
        with refused(ts.DataLoss, "CHECKSUM_MISMATCH", r"w\.npy"):
            s.upload_file(tmp_path / "w.npy", checksum=True)
        assert s.list() == []


def test_a_file_that_is_written_to_meanwhile_binds_nothing(s, model):
    def overwrite(done, total):
        with model.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))

    os.utime(model, (0, 0))
    with pytest.raises(OSError, match=r"m\.safetensors changed while it was read"):
        s.upload_file(model, progress=overwrite)
    assert s.list() == []


def test_tensors_that_are_left_out_are_not_sent(relay, tmp_path):
    arrays = {f"{nth:03}.{'ab'[nth % 2]}": normal(1 << 14, seed=nth) for nth in range(256)}
    save_file(arrays, tmp_path / "m.safetensors")
    with session_at(relay.address) as s:
        weights = s.upload_file(tmp_path / "m.safetensors", include="*.a")
        assert relay.passed["up"] < 8.2 * MIB
        assert_holds(weights, {name: x for name, x in arrays.items() if name.endswith("a")})


@pytest.mark.parametrize(
    "write",
    [
        lambda path, arrays: save_file(arrays, path),
        lambda path, arrays: np.savez(path, **arrays),
        lambda path, arrays: np.savez_compressed(path, **arrays),
    ],
    ids=["safetensors", "npz", "compressed"],
)
def test_tiny_tensors_share_their_round_trips(proxy, tmp_path, write):
    methods = []
    proxy.on_request = lambda method, message: methods.append(method) or message
    write(tmp_path / "m.npz", {f"w{nth}": np.int32([nth]) for nth in range(3000)})
    with session_at(proxy.address) as s:
        assert s.upload_file(tmp_path / "m.npz")["w2999"].item() == 2999
    assert len(methods) < 60


def test_it_keeps_within_a_small_message_limit(tmp_path):
    np.save(tmp_path / "w.npy", normal(300, 300))
    with serve("--max-message-size=128KiB") as server, session_at(server.address) as s:
        assert_holds(s.upload_file(tmp_path / "w.npy"), {"w": normal(300, 300)})


def test_a_snapshots_links_are_followed(s, tmp_path):
    snapshot = tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    shard_of = {f"w{nth}": f"model-0000{nth}-of-00002.safetensors" for nth in (1, 2)}
    for name, shard in shard_of.items():
        save_file({name: normal(2)}, tmp_path / "blobs" / name)
        (snapshot / shard).symlink_to(f"../../blobs/{name}")
    (tmp_path / "blobs/index").write_text(json.dumps({"weight_map": shard_of}))
    (snapshot / "model.safetensors.index.json").symlink_to("../../blobs/index")
    for path in (snapshot, snapshot / "model.safetensors.index.json"):
        assert_holds(s.upload_file(path), dict.fromkeys(shard_of, normal(2)))

    (tmp_path / "blobs/w2").unlink()
    with pytest.raises(FileNotFoundError, match=shard_of["w2"]):
        s.upload_file(snapshot)
    with pytest.raises(FileNotFoundError, match="absent"):
        s.upload_file(snapshot / "absent.safetensors")


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_cannot_have_a_file_from_elsewhere_sent(s, tmp_path, is_absolute):
    (tmp_path / "model").mkdir()
    save_file({"w": normal(2)}, tmp_path / "private.safetensors")
    shard = str(tmp_path / "private.safetensors") if is_absolute else "../private.safetensors"
    index = tmp_path / "model/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": shard}}))
    for path in (index, index.parent):
        with refused(ts.PermissionDenied, "PATH_OUTSIDE_VOLUME", "private"):
            s.upload_file(path)


@pytest.mark.parametrize("case", OFFERS["cases"], ids=lambda case: case["named"])
def test_only_what_was_named_is_on_offer(tmp_path, case):
    home = tmp_path / "home"
    for file in OFFERS["files"]:
        (home / file).parent.mkdir(parents=True, exist_ok=True)
        (home / file).write_text("x")
    asked = [*OFFERS["files"], *OFFERS["other_paths"], str(home / OFFERS["files"][0])]
    with contextlib.closing(Offer(home / case["named"])) as offer:
        found = {path: offer.look_up(path.encode()) for path in asked}
        offered = [path for path in asked if found[path].kind != pb.PathInfo.KIND_WITHHELD]
        assert offered == case["offered"]
        for folder in offered:
            for name in found[folder].names:
                listed = os.path.join(folder.encode(), name)
                is_offered = offer.look_up(listed).kind != pb.PathInfo.KIND_WITHHELD
                assert is_offered or (folder == case["named"] and not name.startswith(b"."))
        for path in set(asked) - set(offered):
            with pytest.raises(PermissionError):
                offer.read(pb.FileRead(path=path.encode(), ranges=[{"length": 1}]))
