"""Searches against NumPy, beside each other, and beside writes and compaction."""

import concurrent.futures

import numpy as np
import pytest
from rows import Rows, column, vectors
from wire import encode, refused

METRICS = ["METRIC_DOT", "METRIC_COSINE", "METRIC_L2"]


def scores_of(metric, queries, rows):
    """Higher is better, so distances are negated."""
    queries, rows = queries.astype(float), rows.astype(float)
    if metric == "METRIC_L2":
        return -np.stack([np.linalg.norm(rows - query, axis=1) for query in queries])
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    return queries @ rows.T / (lengths if metric == "METRIC_COSINE" else 1)


def filled(caller, name, rows, bits=False):
    columns = [column("vector", "f32", rows.shape[1], bits=bits), column("team", "i16")]
    table = Rows.create(caller, name, *columns)
    for keys in np.array_split(np.arange(len(rows)), 7):
        table.upsert(key=keys, vector=rows[keys], team=keys % 100)
    return table


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("teams", [1, 50, None])
def test_an_exact_search_finds_what_numpy_finds_among_the_live_rows(session, metric, teams):
    rows, queries = vectors(5000, 50), vectors(9, 50, seed=1)
    table = filled(session, "t", rows)
    table.delete(np.arange(0, 5000, 3))
    keys = np.arange(5000)
    keys = keys[(keys % 3 > 0) & (keys % 100 < (teams or 100))]
    where = [dict(column="team", less=encode(teams))] if teams else []
    found, scores = table.search(queries, k=20, metric=metric, where=where)
    wanted = scores_of(metric, queries, rows[keys])
    assert np.array_equal(found, keys[np.argsort(-wanted)[:, :20]])
    sign = -1 if metric == "METRIC_L2" else 1
    assert np.allclose(sign * scores, -np.sort(-wanted)[:, :20], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_an_approximate_search_finds_most_rows_and_scores_them_exactly(session, metric):
    rows = vectors(20_000, 16) @ vectors(16, 128, seed=2) + vectors(20_000, 128, seed=3) + 3
    queries = rows[:50] + vectors(50, 128, seed=1)
    table = filled(session, "t", rows, bits=True)
    table.delete(np.arange(25))
    assert table.settled().storage_bytes > 20_000 * (128 * 4 + 128 // 8 + 16 + 32)
    exact = table.search(queries, metric=metric)
    found = table.search(queries, metric=metric, approximate=True)
    common = 0
    for keys, scores, *others in zip(*exact, *found, strict=True):
        common += len(set(zip(keys, scores, strict=True)) & set(zip(*others, strict=True)))
    assert common >= 0.97 * 500
    assert found[0].min() >= 25


def test_concurrent_searches_beside_a_writer_get_the_bits_that_they_get_alone(alone):
    rows, queries = vectors(60_000, 256), vectors(48, 256, seed=1)
    table = filled(alone, "shared/t", rows)

    def search(nth):
        where = [dict(column="team", greater_equal=encode(nth))] if nth % 2 else []
        keys, scores = table.search(queries[nth : nth + 1], k=1 + nth % 7, where=where)
        return keys.tobytes() + scores.tobytes()

    def work(nth):
        if nth % 4 == 0:
            table.upsert(key=-1 - nth % 12, vector=np.zeros(256, np.float32), team=0)
        return search(nth % 48)

    separately = [search(nth) for nth in range(48)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(192))) == separately * 4


@pytest.mark.parametrize("name", ["t", "shared/t"])
def test_rewriting_every_row_many_times_fits_a_limit_of_under_twice_the_rows(start, name):
    count, width = 24_000, 256
    with start("--memory-limit=44MiB", "--session-memory-limit=44MiB").session() as session:
        table = Rows.create(session, name, column("vector", "f32", width))
        rows, random = vectors(count, width), np.random.default_rng(0)
        batches = np.array_split(np.arange(count), 100)
        batches += [random.choice(count, 240, replace=False) for _ in range(300)]
        for keys in batches:
            rows[keys] += 1
            table.upsert(key=keys, vector=rows[keys])
            handle = table.settled()
        assert handle.storage_bytes < 1.3 * rows.nbytes
        assert np.array_equal(table.get(np.arange(0, count, 50))["vector"], rows[::50])


def test_a_write_past_the_limit_changes_nothing_and_a_delete_makes_room(caller):
    with caller.session(memory_limit_bytes=4 << 20) as session:
        table = Rows.create(session, "t", column("vector", "f32", 256))
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            for start in range(0, 5000, 100):
                before = table.settled()
                table.upsert(key=np.arange(start, start + 100), vector=vectors(100, 256))
        assert table.handle().version == before.version
        table.delete(np.arange(0, 5000, 2))
        copy = Rows(session, session.call("CreateTable", name="u", copy_of="t").table.name)
        session.call("Release", names=["t"])
        table = copy
        assert table.settled().storage_bytes < 0.6 * before.storage_bytes
        table.upsert(key=np.arange(500), vector=vectors(500, 256))
        session.call("Release", names=["u"])
        assert session.call("GetSession").session.memory_used_bytes == 0
