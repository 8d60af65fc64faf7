"""Texts and pictures as they arrive, against libraries that do the same in one Python process."""

import io
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tenside as ts
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tenside.v1 import service_pb2, tensor_pb2

from bench.model_files import TOOLS, model_file
from bench.peer import Peer, Work, reuse_freed_memory, start_peer
from bench.report import print_section, with_version
from bench.runtimes import onnx_runtime_session
from bench.subject import Subject, start_subject
from bench.turns import Settings, compare

FOLDER = "sentence-transformers/all-MiniLM-L6-v2"
GLOSSES = TOOLS / "debian/usr/share/wordnet"
SENTENCES, BATCH, MAX_TOKENS = 256, 32, 256

SHORTER_SIDE, CROP = 256, 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
SCALE, SHIFT = 1 / (255 * STD), -MEAN / STD
PHOTO_SIZES = [None, (1920, 1080), (4032, 3024)]

TEXT_METHOD = f"""
{SENTENCES} of WordNet's glosses, drawn with a fixed seed, are embedded with {FOLDER}. Tenside
imports the folder, and is timed from the Rust client through a Unix socket, in one call. The peer
tokenizes, runs batches of {BATCH} and pools in one process. It gets the faster of the exported ONNX
file and the one that ONNX Runtime's transformer optimiser makes of it.
"""

PHOTO_METHOD = f"""
A JPEG file is decoded, its shorter side resized to {SHORTER_SIDE} with the bilinear filter, and its
middle {CROP} pixels normalised to f32. The photo is scikit-learn's china.jpg, as it is and
enlarged. Tenside is timed from the Rust client through a Unix socket: the file goes with the call,
and the result comes back. Pillow resizes only the part that is kept, and NumPy writes into a reused
result.
"""


def glosses() -> list[str]:
    lines = (
        line for path in sorted(GLOSSES.glob("data.*")) for line in path.read_text().splitlines()
    )
    return [line.partition(" | ")[2].strip() for line in lines if " | " in line]


def sentences() -> list[str]:
    return random.Random(0).sample(glosses(), SENTENCES)


def optimised_file(folder: Path) -> Path:
    from onnxruntime.transformers import optimizer

    path = folder / "optimised.onnx"
    optimizer.optimize_model(str(model_file("minilm")), "bert").save_model_to_file(str(path))
    return path


def embedding_work(
    model: Path, folder: str, texts: Sequence[str], is_sorted: bool, threads: int
) -> Work:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    session = onnx_runtime_session(model, {}, threads)
    vectors = np.zeros((len(texts), 384), np.float32)

    def work() -> object:
        rows = [each.ids for each in tokenizer.encode_batch_fast(list(texts))]
        lengths = np.array([len(row) for row in rows])
        order = np.argsort(lengths) if is_sorted else np.arange(len(rows))
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            mask = np.arange(lengths[batch].max()) < lengths[batch, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([rows[row] for row in batch])
            inputs = {
                "input_ids": ids,
                "attention_mask": mask.astype(np.int64),
                "token_type_ids": np.zeros_like(ids),
            }
            [hidden] = session.run(["last_hidden_state"], inputs)
            sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
            vectors[batch] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return work


def text_rows(settings: Settings, subject: Subject) -> Iterator[list[str]]:
    folder = snapshot_download(FOLDER, allow_patterns=["*.json", "model.safetensors"])
    texts = sentences()
    embed = subject.session.import_model(folder, name="shared/embed")
    given = tensor_pb2.TensorData(string_values=texts)
    ours = subject.prepare(service_pb2.RunRequest(program=embed.name, inputs={"texts": given}))
    vectors = embed(texts=texts)["embeddings"]
    with start_peer() as exporter:
        files = [model_file("minilm"), exporter.call(optimised_file, settings.folder)]
    with start_peer() as first, start_peer() as second:
        for label, is_sorted, target in [("in their order", False, 1.8), ("by length", True, 1.1)]:
            turns = {"Tenside": ours}
            for peer, file in zip((first, second), files, strict=True):
                arguments = (file, folder, texts, is_sorted, settings.threads)
                turns[file.name] = peer.prepare(embedding_work, *arguments)
                if not np.allclose(np.asarray(peer.result()), vectors, atol=1e-4):
                    raise RuntimeError("the peer gave other embeddings")
            seconds, *of_peers = compare(turns, settings.rounds).values()
            ratio = settings.score(f"sentences, batched {label}", min(of_peers) / seconds, target)
            yield [label, f"{seconds * 1e3:.0f}", f"{min(of_peers) * 1e3:.0f}", ratio]


def photo(size: tuple[int, int] | None) -> tuple[str, bytes]:
    """A label, and a file's bytes."""
    from importlib import resources

    from PIL import Image

    file = (resources.files("sklearn.datasets") / "images/china.jpg").read_bytes()
    image: Image.Image = Image.open(io.BytesIO(file))
    if size is not None:
        image = image.resize(size, Image.Resampling.LANCZOS)
        saved = io.BytesIO()
        image.save(saved, "JPEG", quality=85)
        file = saved.getvalue()
    return f"{image.width}\N{MULTIPLICATION SIGN}{image.height}, {len(file) / 1e3:.0f} kB", file


def photo_work(file: bytes) -> Work:
    from PIL import Image, ImageOps

    reuse_freed_memory()
    result = np.zeros((3, CROP, CROP), np.float32)

    def work() -> NDArray[Any]:
        image = Image.open(io.BytesIO(file))
        ImageOps.exif_transpose(image, in_place=True)
        resized = [length * SHORTER_SIDE // min(image.size) for length in image.size]
        (left, right), (top, bottom) = (
            [((new - CROP) // 2 + offset) * old / new for offset in (0, CROP)]
            for old, new in zip(image.size, resized, strict=True)
        )
        middle = image.resize((CROP, CROP), Image.Resampling.BILINEAR, (left, top, right, bottom))
        np.multiply(np.asarray(middle).transpose(2, 0, 1), SCALE, out=result)
        np.add(result, SHIFT, out=result)
        return result

    return work


def prepared(images: ts.Tensor) -> ts.Tensor:
    pixels = ts.decode_images(images, CROP, fit="crop", resize_to=SHORTER_SIDE).pixels
    return ts.permute_dims(pixels, (0, 3, 1, 2)).astype("f32") * SCALE + SHIFT


def photo_rows(settings: Settings, subject: Subject, peer: Peer) -> Iterator[list[str]]:
    program = subject.session.program(prepared, name="shared/prepare")
    for size in PHOTO_SIZES:
        label, file = photo(size)
        inputs = {"images": tensor_pb2.TensorData(bytes_values=[file])}
        turns = {
            "Tenside": subject.prepare(service_pb2.RunRequest(program=program.name, inputs=inputs)),
            "Pillow": peer.prepare(photo_work, file),
        }
        levels = np.abs(program([file])[0] - np.asarray(peer.result())) / SCALE
        if levels.max() > 2.01:
            raise RuntimeError(f"the two pictures differ by {levels.max():.1f} levels")
        ours, theirs = compare(turns, settings.rounds).values()
        ratio = settings.score(f"a photo, {label}", theirs / ours, 1.3)
        yield [label, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", ratio]


def run(settings: Settings) -> None:
    with start_subject(settings) as subject:
        peer_name = f"tokenizers and {with_version('ONNX Runtime', 'onnxruntime')}"
        head = ["the peer's batches", "Tenside", peer_name, "theirs / ours"]
        print_section("Texts to embeddings, ms", TEXT_METHOD, head, text_rows(settings, subject))
        with start_peer() as peer:
            head = ["photo", "Tenside", f"{with_version('Pillow', 'pillow')} and NumPy"]
            rows = photo_rows(settings, subject, peer)
            print_section("A photo to a tensor, ms", PHOTO_METHOD, [*head, "theirs / ours"], rows)
