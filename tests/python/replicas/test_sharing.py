"""Servers on one store serve the same shared/."""

import concurrent.futures
import json
import signal
import threading

import grpc
import numpy as np
import pytest
from operating.monitoring import MONITOR, Monitor
from replicas.consistency import after, kill
from rows import Rows, column, vectors
from service.observing import MIB, eventually, names, server_bytes
from store.every_kind import bind_all, check_all
from tenside.v1 import service_pb2
from wire import refused, step


def at_once(work, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def until_known(write, *arguments, **fields):
    """A replica that stalls for longer than the history cannot tell if its write happened."""
    for _ in range(2):
        try:
            return write(*arguments, **fields)
        except grpc.RpcError as error:
            assert "fell behind" in error.details()
    return write(*arguments, **fields)


def test_every_kind_of_value_reaches_running_and_new_replicas(store, tmp_path):
    writer, reader = store.replica(f"--volume=v={tmp_path}"), store.replica()
    bind_all(writer, tmp_path)
    # No call asks it to catch up.
    eventually(lambda: reader.call("List").programs == writer.call("List").programs)
    kill(writer)
    late = store.replica()
    for caller in [reader, late]:
        check_all(caller)
    assert late.call("List").tensors == reader.call("List").tensors
    assert late.call("Release", prefix="shared/").released_count == 9
    assert after(reader).call("List") == service_pb2.ListResponse()


def test_a_caller_can_ask_for_its_own_write(store):
    writer, reader = store.replica(), store.replica()
    for value in range(10):
        request = service_pb2.CreateRequest(name="shared/x", dtype="DTYPE_I64", int_fill=value)
        _, call = writer.stub.Create.with_call(request)
        commit = int(dict(call.trailing_metadata())["tenside-commit"])
        assert after(reader, commit).download("shared/x") == value
    with refused("INVALID_REQUEST", naming="another store"):
        after(reader, commit + 100).call("List")
    with refused("INVALID_REQUEST", naming="latest"):
        after(reader, "soon").call("List")


def test_conditions_and_releases_go_by_the_store_and_not_by_what_a_replica_has_seen(store):
    pair = [store.replica(), store.replica()]
    version = 0
    for turn in range(6):
        one, other = pair[turn % 2], pair[1 - turn % 2]
        old = version
        version = one.upload("shared/x", turn, if_version={"shared/x": old}).version
        with refused("VERSION_MISMATCH", "ABORTED"):
            other.upload("shared/x", -1, if_version={"shared/x": old})
        one.upload("shared/gone", 1)
        assert other.call("Release", names=["shared/gone"]).released_count == 1
    assert [after(caller).download("shared/x") for caller in pair] == [5, 5]


def test_a_read_on_condition_waits_for_a_version_that_has_not_come_yet(on_folder, tmp_path):
    (tmp_path / "v").mkdir()
    writer, reader = on_folder.replica(), on_folder.replica(f"--volume=v={tmp_path}/v,rw")
    for turn in range(4):
        wanted = {"shared/x": writer.upload("shared/x", turn).version}
        first, *_ = reader.call("Download", name="shared/x", if_version=wanted)
        assert first.header.tensor.version == wanted["shared/x"]
        wanted = {"shared/x": writer.upload("shared/x", -turn).version}
        reader.call("Save", volume="v", path="x.npy", prefix="shared/", if_version=wanted)
        assert np.load(tmp_path / "v/x.npy") == -turn


def test_no_two_replicas_give_a_name_one_version(on_folder):
    one, other = on_folder.replica(), on_folder.replica()
    after(one).upload("shared/level", 0)
    versions = []
    for turn in range(8):
        # Each meets the other's binding and its release in one step.
        writer = after([other, one][turn % 2])
        versions.append(writer.upload("shared/x", turn).version)
        writer.call("Release", names=["shared/x"])
    assert versions == sorted(set(versions))


def test_a_table_can_be_dropped_made_and_filled_through_different_replicas(on_folder):
    one, other = on_folder.replica(), on_folder.replica()
    for exist_ok in [False, True, False]:
        Rows.create(one, "shared/t", exist_ok=exist_ok)
        assert Rows(other, "shared/t").upsert(key=1).row_count == 1
        assert Rows(after(one), "shared/t").handle().row_count == 1
        other.call("Release", names=["shared/t"])


def test_a_write_that_is_running_at_shutdown_still_builds_on_other_replicas(on_folder):
    leaving, other = on_folder.replica(), on_folder.replica()
    resume = threading.Event()

    def messages():
        header = dict(name="shared/x", dtype="DTYPE_U8", shape=[8 * MIB])
        yield service_pb2.UploadRequest(header=header)
        resume.wait()
        yield from [service_pb2.UploadRequest(chunk=bytes(MIB))] * 8

    upload = leaving.stub.Upload.future(messages())
    try:
        eventually(lambda: server_bytes(leaving) > 8 * MIB)
        leaving.server.process.terminate()
        with pytest.raises(grpc.RpcError):
            eventually(lambda: not leaving.call("GetServerInfo", skip_devices=True))
        other.upload("shared/y", 1)
    finally:
        resume.set()
    upload.result()
    assert list(names(after(other))) == ["shared/x", "shared/y"]


def test_runs_that_read_and_rebind_lose_no_update(store):
    replicas = [store.replica() for _ in range(3)]
    replicas[0].upload("shared/count", 0)
    rounds = 10

    def count_up(caller):
        add = step("add", "next", a="shared/count", b_value=1)
        return [caller.fetch([add], keep={"next": "shared/count"})[0] for _ in range(rounds)]

    seen = at_once(count_up, [after(caller) for caller in replicas] * 2)
    assert sorted(np.ravel(seen)) == list(range(1, 6 * rounds + 1))


def test_tables_converge_through_writers_on_every_replica_compaction_and_reclamation(
    on_folder, tmp_path
):
    replicas = [on_folder.replica("--store-history=1s") for _ in range(3)]
    Rows.create(replicas[0], "shared/t", column("vector", "f32", 128, bits=True))

    def write(nth):
        table = Rows(after(replicas[nth % 3]), "shared/t")
        random, model = np.random.default_rng(nth), {}
        for turn in range(40):
            keys = nth + 6 * random.choice(1000, random.choice([1, 1, 20, 600]), replace=False)
            if turn % 4 == 3:
                until_known(table.delete, keys)
                model = {key: model[key] for key in model.keys() - set(keys)}
            else:
                rows = vectors(len(keys), 128, seed=[nth, turn])
                until_known(table.upsert, key=keys, vector=rows)
                model.update(zip(keys, rows, strict=True))
        return model

    model = {key: row for each in at_once(write, range(6)) for key, row in each.items()}
    eventually(lambda: not (tmp_path / "store/log" / f"{1:020}").exists())
    keys, rows = np.array(list(model)), np.array(list(model.values()))
    for caller in [*replicas, on_folder.replica()]:
        table = Rows(after(caller), "shared/t")
        assert table.settled().row_count == len(model)
        assert np.array_equal(table.get(keys)["vector"], rows)
        found, _ = table.search(rows[:5], k=1, metric="METRIC_L2", approximate=True)
        assert found.ravel().tolist() == keys[:5].tolist()
        assert table.handle().storage_bytes < 1.4 * rows.nbytes


def test_a_write_never_lands_in_another_table_of_the_same_name(on_folder):
    one, other = on_folder.replica(), on_folder.replica()
    Rows.create(one, "shared/t", column("a", "i64"))
    Rows(after(other), "shared/t").upsert(key=1, a=1)
    Rows.create(one, "shared/t", column("b", "f32", 3), replace=True)
    with refused("INVALID_ATTRIBUTE", naming="no column"):
        Rows(other, "shared/t").upsert(key=2, a=2)
    assert Rows(after(one), "shared/t").handle().row_count == 0


def test_views_share_their_storage_on_every_replica(store):
    one, other = store.replica(), store.replica()
    weights = vectors(2048, 1024)
    one.upload("shared/w", weights)
    after(other).call("Transpose", name="shared/turned", input="shared/w")
    for caller in [one, other, store.replica()]:
        assert np.array_equal(after(caller).download("shared/turned"), weights.T)
        eventually(lambda caller=caller: server_bytes(caller) < weights.nbytes + 5 * MIB)


def test_a_replica_that_slept_through_reclamation_catches_up(on_folder, tmp_path):
    writer, sleeper = on_folder.replica("--store-history=1s"), on_folder.replica()
    for name in ["kept", "released", "replaced"]:
        writer.upload(f"shared/{name}", vectors(300, 300))
    assert len(names(after(sleeper))) == 3
    sleeper.server.process.send_signal(signal.SIGSTOP)
    writer.call("Release", names=["shared/released"])
    # It is large enough to make a checkpoint due.
    writer.upload("shared/replaced", vectors(2100, 1000))

    def counts():
        return [len(list(tmp_path.glob(f"store/{x}/*"))) for x in ["log", "checkpoints", "blobs"]]

    eventually(lambda: counts() == [1, 1, 2])
    sleeper.server.process.send_signal(signal.SIGCONT)
    sleeper.upload("shared/new", 1)
    assert names(sleeper) == names(after(writer))
    assert list(names(sleeper)) == ["shared/kept", "shared/new", "shared/replaced"]
    assert np.array_equal(sleeper.download("shared/replaced"), vectors(2100, 1000))


def test_a_replica_needs_no_more_memory_than_the_writer_did(on_folder):
    limit = "--memory-limit=32MiB"
    writer, reader = on_folder.replica(limit), on_folder.replica(limit)
    writer.call("Create", name="shared/old", dtype="DTYPE_U8", shape=[18 * MIB], fill=1)
    assert list(names(after(reader))) == ["shared/old"]
    reader.server.process.send_signal(signal.SIGSTOP)
    writer.call("Release", names=["shared/old"])
    writer.call("Create", name="shared/new", dtype="DTYPE_U8", shape=[18 * MIB], fill=2)
    reader.server.process.send_signal(signal.SIGCONT)
    assert list(names(after(reader))) == ["shared/new"]


def test_a_replica_that_cannot_hold_a_change_stays_as_it_was_until_it_can(on_folder):
    writer, small = on_folder.replica(), on_folder.replica("--memory-limit=16MiB")
    small.upload("shared/x", 1)
    steps = [
        step("create", name, dtype="u8", shape=[size], fill=2)
        for name, size in [("x", 1), ("y", 20 * MIB)]
    ]
    writer.run(steps, keep={"x": "shared/x", "y": "shared/y"})
    with refused("STORE_UNAVAILABLE", "UNAVAILABLE", naming="bytes wanted"):
        small.upload("shared/z", 1)
    assert small.download("shared/x") == 1
    writer.call("Release", names=["shared/y"])
    eventually(lambda: small.download("shared/x") == 2)
    small.upload("shared/z", 1)


def test_a_preloaded_name_can_be_replaced_everywhere_and_not_released_in_one_place(
    on_folder, tmp_path
):
    one = dict(outputs=["x"], create=dict(dtype="DTYPE_I64", int_fill=1))
    (tmp_path / "preload.json").write_text(
        json.dumps(dict(runs=[dict(steps=[one], keep={"x": "shared/x"})]))
    )
    first, second = (on_folder.replica(f"--preload={tmp_path}/preload.json") for _ in range(2))
    for value in [2, 3]:
        for release in [dict(names=["shared/x"]), dict(prefix="shared/")]:
            with refused("NO_STORE", "FAILED_PRECONDITION", naming="only this replica"):
                first.call("Release", **release)
        first.upload("shared/x", value)
        assert after(second).download("shared/x") == value


def test_a_cache_goes_with_its_server_or_at_the_next_start(on_folder, cache):
    kill(on_folder.replica())
    [abandoned] = cache.iterdir()
    running = [on_folder.replica(), on_folder.replica()]
    assert len(list(cache.iterdir())) == 2 and not abandoned.exists()
    for caller in running:
        caller.upload("shared/x", vectors(300, 300))
        caller.server.process.terminate()
        assert caller.server.process.wait() == 0
    assert not list(cache.iterdir())


@pytest.mark.ci
def test_without_s3_reads_go_on_and_writes_fail_until_it_is_back(on_s3):
    caller = on_s3.replica(MONITOR)
    monitor = Monitor(caller.server)
    caller.upload("shared/x", 1)
    with on_s3.s3.stopped():
        for value in [2, vectors(300, 300)]:
            with refused("STORE_UNAVAILABLE", "UNAVAILABLE"):
                caller.upload("shared/x", value)
        with refused("STORE_UNAVAILABLE", "UNAVAILABLE"):
            after(caller).download("shared/x")
        with caller.session() as session:
            assert session.fetch([step("add", "y", a="shared/x", b_value=1)], keep={"y": "y"}) == [
                2
            ]
        eventually(lambda: monitor.metrics()["store_staleness_seconds"] > 2)
        assert monitor.get("/readyz")[0] == 200
    caller.upload("shared/x", 3)
    eventually(lambda: monitor.metrics()["store_staleness_seconds"] < 1)
    assert on_s3.replica().download("shared/x") == 3
