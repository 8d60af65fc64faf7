"""Approximate search of real embeddings, against FAISS's RaBitQ fast scan with refinement."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from bench.model_files import TOOLS
from bench.peer import Work, start_peer
from bench.raw_input import FOLDER, glosses
from bench.report import print_section, with_version
from bench.search import BEST
from bench.subject import Subject, start_subject
from bench.tables import fill, found_keys, search_request
from bench.turns import Settings, compare

QUERIES = 1024
TIMED_QUERIES = 128
MIN_RECALL = 0.97
EMBEDDINGS = TOOLS / "bench-models/glosses.npy"
FAISS = with_version("FAISS", "faiss-cpu")

METHOD = f"""
WordNet's distinct glosses are embedded with {FOLDER}. {QUERIES:,} of them, drawn with a fixed seed,
are the queries, and the others the table. Recall is the share of the exact top {BEST} found.
{FAISS} gets `IndexRaBitQFastScan` behind `IndexRefineFlat`, with and without a rotation, and with
the least `k_factor` that reaches Tenside's recall, or 0.999 if that is lower. The faster counts.
Tenside is timed from the Rust client through a Unix socket. Times are for one query.
"""


def embed_glosses(subject: Subject) -> None:
    """It takes minutes, so the result is kept."""
    if not EMBEDDINGS.exists():
        folder = snapshot_download(FOLDER, allow_patterns=["*.json", "model.safetensors"])
        embed, texts = subject.session.import_model(folder), list(dict.fromkeys(glosses()))
        parts = [embed(texts=texts[at : at + 1024]) for at in range(0, len(texts), 1024)]
        EMBEDDINGS.parent.mkdir(exist_ok=True)
        np.save(EMBEDDINGS, np.concatenate([part["embeddings"] for part in parts]))


@functools.cache
def rows_and_queries() -> tuple[Any, Any]:
    vectors = np.random.default_rng(0).permutation(np.unique(np.load(EMBEDDINGS), axis=0))
    return vectors[QUERIES:], vectors[:QUERIES]


def recall_of(found: Any, exact: Any) -> float:
    return float((found[:, :, None] == exact[:, None, :]).any(axis=1).mean())


@functools.cache
def faiss_index(is_rotated: bool, threads: int) -> Any:
    import faiss

    faiss.omp_set_num_threads(threads)
    rows, _ = rows_and_queries()
    codes: Any = faiss.IndexRaBitQFastScan(rows.shape[1], faiss.METRIC_INNER_PRODUCT)
    if is_rotated:
        codes = faiss.IndexPreTransform(faiss.RandomRotationMatrix(*rows.shape[1:] * 2), codes)
    index = faiss.IndexRefineFlat(codes)
    index.train(rows)
    index.add(rows)
    return index


def tune_faiss(is_rotated: bool, threads: int, exact: Any, recall: float) -> tuple[float, float]:
    """Gives the `k_factor`, and its recall."""
    index = faiss_index(is_rotated, threads)
    for index.k_factor in np.round(1.1 ** np.arange(60), 1).tolist():
        reached = recall_of(index.search(rows_and_queries()[1], BEST)[1], exact)
        if reached >= recall:
            return index.k_factor, reached
    raise RuntimeError(f"FAISS does not reach a recall of {recall}")


def faiss_work(is_rotated: bool, threads: int, count: int) -> Work:
    index, batches = faiss_index(is_rotated, threads), timed_batches(count)
    return lambda: [index.search(batch, BEST) for batch in batches]


def timed_batches(count: int) -> list[Any]:
    return np.split(rows_and_queries()[1][:TIMED_QUERIES], TIMED_QUERIES // count)


def table_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    rows, queries = rows_and_queries()
    fill(subject, "shared/glosses", rows, index=True)
    exact = np.concatenate([np.argsort(-q @ rows.T)[:, :BEST] for q in np.split(queries, 16)])
    found = found_keys(subject, search_request("shared/glosses", queries, approximate=True))
    recall = recall_of(found, exact)
    if recall < MIN_RECALL:
        raise RuntimeError(f"the recall is only {recall}")
    with start_peer() as plain, start_peer() as rotated:
        peers = {False: plain, True: rotated}
        tuned = {
            is_rotated: peer.call(
                tune_faiss, is_rotated, settings.threads, exact, min(recall, 0.999)
            )
            for is_rotated, peer in peers.items()
        }
        for count in (1, 32):
            batches = timed_batches(count)
            requests = [search_request("shared/glosses", q, approximate=True) for q in batches]
            turns = {"Tenside": subject.prepare(*requests)}
            for is_rotated, peer in peers.items():
                turns[str(is_rotated)] = peer.prepare(
                    faiss_work, is_rotated, settings.threads, count
                )
            ours, *theirs = compare(turns, settings.rounds).values()
            factor, reached = tuned[theirs[1] < theirs[0]]
            ratio = settings.score(
                f"approximate search, {count} at once: FAISS", min(theirs) / ours, 1
            )
            times = [f"{seconds / TIMED_QUERIES * 1e3:.2f}" for seconds in (ours, min(theirs))]
            recalls = [f"{recall:.4f}", f"{reached:.4f} at {factor:.1f}"]
            yield [f"{len(rows):,}", str(count), *recalls, *times, ratio]


def run(settings: Settings) -> None:
    with start_subject(settings) as subject:
        embed_glosses(subject)
        head = [
            "rows",
            "queries in a call",
            "recall",
            "FAISS's",
            "ms",
            "FAISS, ms",
            "FAISS / Tenside",
        ]
        print_section("Approximate search", METHOD, head, table_rows(settings, subject))
