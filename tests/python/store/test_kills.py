"""Callers write to one table and check it against a plain model, while the server is killed."""

import concurrent.futures
import random
import subprocess
import time

import grpc
import numpy as np
import pytest
from rows import Rows, column
from serving import BINARY, serve
from wire import connect, encode, step, strings

TABLE = "shared/t"
CALLERS, KEYS, WIDTH = 4, 1500, 64
# A small limit makes small segments, so that compaction is often under way.
FLAGS = ["--threads=2", "--memory-limit=48MiB"]
PATTERNS = np.random.default_rng(0).integers(-9, 10, (997, WIDTH)).astype(np.float32)


def vectors_of(keys, stamps):
    """Their elements are small integers, so scores are exact."""
    return PATTERNS[(np.asarray(keys) * 31 + stamps) % len(PATTERNS)]


def texts_of(stamps):
    return strings(["x" * (stamp % 9) for stamp in stamps])


class Writer:
    """Owns some of the keys. Each write also binds a tensor to its stamp, in the same commit."""

    def __init__(self, owner):
        self.owner = owner
        self.random = random.Random(owner)
        self.keys = range(owner * KEYS, (owner + 1) * KEYS)
        self.mark = f"shared/stamp {owner}"
        self.stamp = 0
        # From key to stamp, oldest first: as acknowledged, and after the write in flight.
        self.rows = {}
        self.proposed = {}
        self.saw_compaction = False

    def some_keys(self):
        return self.random.choices(self.keys, k=self.random.choice([0, 1, 1, 1, 5, 40, 1100]))

    def write(self, caller):
        deleted, keys, stamp = self.some_keys()[:400], self.some_keys(), self.stamp + 1
        self.proposed = dict(self.rows)
        for key in deleted:
            self.proposed.pop(key, None)
        for key in keys:
            self.proposed.pop(key, None)
            self.proposed[key] = stamp
        stamps = [stamp] * len(keys)
        columns = dict(key=np.int64(keys), vector=vectors_of(np.int64(keys), stamp))
        columns |= dict(owner=[self.owner] * len(keys), stamp=stamps, text=texts_of(stamps))
        steps = [
            step("table_delete", [], table=TABLE, keys="deleted"),
            step("table_upsert", [], table=TABLE, columns={name: name for name in columns}),
        ]
        inputs = columns | dict(deleted=deleted, mark=stamp)
        reply = caller.run(steps, inputs, keep={"mark": self.mark})
        self.rows, self.stamp = self.proposed, stamp
        self.saw_compaction |= reply.tables[0].is_optimizing

    def search(self, caller):
        query = PATTERNS[self.random.randrange(len(PATTERNS))]
        own = [dict(column="owner", equal=encode(self.owner))]
        found, scores = Rows(caller, TABLE).search(query, k=5, where=own)
        keys = np.int64(list(self.rows))
        wanted = vectors_of(keys, np.int64(list(self.rows.values()))) @ query
        best = np.argsort(-wanted, kind="stable")[:5]
        assert (found.tolist(), scores.tolist()) == (keys[best].tolist(), wanted[best].tolist())

    def work_until_killed(self, caller):
        try:
            while True:
                self.random.choice([self.write, self.write, self.search])(caller)
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise

    def check_after_restart(self, caller, keys, owners, stamps):
        """The write that was in flight is whole or absent, and every other is there."""
        stamp = int(caller.download(self.mark))
        assert stamp in (self.stamp, self.stamp + 1)
        if stamp > self.stamp:
            self.rows, self.stamp = self.proposed, stamp
        own = owners == self.owner
        assert list(zip(keys[own], stamps[own], strict=True)) == list(self.rows.items())


def check(caller, writers):
    names = ["key", "owner", "stamp", "vector", "text"]
    keys, owners, stamps, vectors, texts = Rows(caller, TABLE).columns(*names)
    assert np.array_equal(vectors, vectors_of(keys, stamps))
    assert texts.tolist() == texts_of(stamps).tolist()
    for writer in writers:
        writer.check_after_restart(caller, keys, owners, stamps)


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.verify)])
def test_no_acknowledged_write_is_lost_and_none_is_half_applied(folder, kills):
    flags = [f"--store={folder}", "--log-level=warn", *FLAGS]
    writers = [Writer(owner) for owner in range(CALLERS)]
    with serve(*flags) as server, connect(server.address) as caller:
        columns = [column("vector", "f32", WIDTH), column("text", "string")]
        Rows.create(caller, TABLE, *columns, column("owner", "u8"), column("stamp", "i64"))
        for writer in writers:
            caller.upload(writer.mark, 0)
            for _ in range(20):
                writer.write(caller)

    moments = random.Random(0)
    stamps_before = sum(writer.stamp for writer in writers)
    with concurrent.futures.ThreadPoolExecutor(CALLERS) as pool:
        for kill in range(kills):
            with serve(*flags) as server, connect(server.address) as caller:
                check(caller, writers)
                work = [pool.submit(writer.work_until_killed, caller) for writer in writers]
                time.sleep(moments.uniform(0, 0.25))
                server.process.kill()
                for each in work:
                    each.result()
            if kill % 4 == 0:
                # This one dies as it starts, perhaps while it repairs the store.
                command = [BINARY, "serve", "--listen=127.0.0.1:0", *flags]
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as starting:
                    time.sleep(moments.uniform(0, 0.04))
                    starting.kill()

    with serve(*flags) as server, connect(server.address) as caller:
        check(caller, writers)
        handle = Rows(caller, TABLE).settled()
    assert sum(writer.stamp for writer in writers) > stamps_before + kills
    assert any(writer.saw_compaction for writer in writers)
    assert sum(path.stat().st_size for path in folder.glob("*.blob")) < 2 * handle.storage_bytes
