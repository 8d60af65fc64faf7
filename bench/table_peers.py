"""Embedded Qdrant and LanceDB, taking one-row upserts from several callers."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bench.peer import Work
from bench.report import with_version
from bench.search import ROWS, WIDTH, queries, table

LOAD_ROWS = 20_000

METHOD = """
The peers hold the same rows in their own processes, and get a row from every caller in one call,
as if a batcher that cost nothing stood before them. Qdrant then flushes. LanceDB has an index on
its key, and does not sync local files.
"""


def _some_keys(random: np.random.Generator, callers: int) -> list[int]:
    return list(map(int, random.choice(ROWS, callers, replace=False)))


def qdrant_writers(folder: Path, callers: int) -> Work:
    import qdrant_edge as qdrant

    config = qdrant.EdgeConfig(vectors=qdrant.EdgeVectorParams(WIDTH, qdrant.Distance.Dot))
    shard = qdrant.EdgeShard.create(tempfile.mkdtemp(dir=folder), config)

    def upsert(keys: Any, vectors: Any) -> None:
        pairs = zip(keys, vectors, strict=True)
        points = [qdrant.Point(key, vector, {"team": 1}) for key, vector in pairs]
        shard.update(qdrant.UpdateOperation.upsert_points(points))
        shard.flush()

    rows = table()
    for start in range(0, ROWS, LOAD_ROWS):
        upsert(range(start, start + LOAD_ROWS), rows[start : start + LOAD_ROWS].tolist())
    random, vectors = np.random.default_rng(3), queries(callers).tolist()
    return lambda: upsert(_some_keys(random, callers), vectors)


def lance_writers(folder: Path, callers: int) -> Work:
    import lancedb
    import pyarrow as pa

    def as_rows(keys: Any, vectors: Any) -> Any:
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH)
        return pa.table({"key": keys, "vector": lists, "team": np.ones(len(keys), np.int32)})

    database = lancedb.connect(tempfile.mkdtemp(dir=folder))
    docs = database.create_table("docs", as_rows(np.arange(ROWS), table()))
    docs.create_scalar_index("key")
    random, vectors = np.random.default_rng(3), queries(callers)

    def upsert() -> None:
        merge = docs.merge_insert("key").when_matched_update_all().when_not_matched_insert_all()
        merge.execute(as_rows(_some_keys(random, callers), vectors))

    return upsert


WRITERS = {
    with_version("Qdrant Edge", "qdrant-edge-py"): qdrant_writers,
    with_version("LanceDB", "lancedb"): lance_writers,
}
