"""The ways in which a folder is imported, and what else works on its program."""

import hashlib
import os
import subprocess

import numpy as np
import pytest
import tenside as ts
from commands import Commands
from model_folders import tiny_folders as tiny
from model_folders.tiny_folders import TEXTS, write_json
from serving import BINARY
from tiny_files import encoded, pixels, png


def snapshot_of(folder, cache):
    """Lays a folder out as Hugging Face's cache does."""
    snapshot = cache / "snapshots/0123"
    (cache / "blobs").mkdir(parents=True)
    for path in filter(os.path.isfile, folder.rglob("*")):
        blob = cache / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        blob.write_bytes(path.read_bytes())
        link = snapshot / path.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


@pytest.mark.parametrize("has_onnx", [False, True])
def test_a_snapshot_is_imported_in_every_way(s, start, tmp_path, has_onnx):
    folder = tiny.embedder(tmp_path / "model")
    if has_onnx:
        (tiny.add_onnx_encoder(folder) / "model.safetensors").unlink()
    wanted = s.import_model(folder)(texts=TEXTS)["embeddings"]
    snapshot = snapshot_of(folder, tmp_path / "cache")
    request = {"volume": "cache", "path": "snapshots/0123"}
    write_json(tmp_path / "preload.json", {"imports": [request | {"name": "shared/preloaded"}]})
    caller = start(
        f"--model=flag={snapshot}",
        f"--volume=cache={tmp_path}/cache",
        f"--preload={tmp_path}/preload.json",
    )
    Commands(caller, caller.server.address).text("import", snapshot, "--name=shared/command")
    caller.call("Import", **request, name="shared/volume")
    with ts.connect(caller.server.address) as client, client.session() as other:
        other.import_model(snapshot, "shared/python")
        for name in ["flag", "preloaded", "command", "volume", "python"]:
            got = other.get_program(f"shared/{name}")(texts=TEXTS)["embeddings"]
            assert np.array_equal(got, wanted), name


def test_progress_reaches_its_total_though_a_head_is_never_read(s, tmp_path):
    reports = []
    s.import_model(tiny.encoder(tmp_path), progress=lambda *report: reports.append(report))
    total = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert reports[-1] == (total, total)


def test_a_check_prints_the_signature_with_no_server(tmp_path):
    def checked(path):
        words = [BINARY, "import", path, "--check", f"--server=unix://{tmp_path}/absent"]
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout

    printed = checked(tiny.embedder(tmp_path / "embed"))
    assert "texts: string[batch]" in printed and "embeddings: f32[batch, 20]" in printed
    printed = checked(tiny.encoder(tmp_path / "rerank", labels=1))
    assert "query: string[]" in printed and "scores: f32[batch]" in printed
    assert "attention_mask: i64[batch, ?]" in checked(tmp_path / "embed/tokenizer.json")
    pictures = tiny.picture_model(tmp_path / "see", image_processor_type="ViTImageProcessor")
    assert "pixels: f32[batch, 3, 224, 224]" in checked(pictures)


def test_a_tokenizer_alone_truncates_nothing(s, tmp_path):
    model = s.import_model(tiny.encoder(tmp_path) / "tokenizer.json")
    for texts in [TEXTS, []]:
        got = model(texts=texts)
        names = ["input_ids", "attention_mask", "token_type_ids"]
        for name, wanted in zip(names, encoded(texts), strict=True):
            assert got[name].dtype == np.int64 and np.array_equal(got[name], wanted)


def test_a_folder_with_only_a_config_beside_its_onnx_file_takes_tensors(s, tmp_path):
    tiny.add_onnx_encoder(tiny.encoder(tmp_path))
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (tmp_path / name).unlink()
    assert list(s.import_model(tmp_path).parameters) == ["attention_mask", "input_ids"]


def test_another_program_calls_folders(s, tmp_path):
    folder = tiny.embedder(tmp_path / "embed")
    tiny.update(folder / "config_sentence_transformers.json", prompts={"query": "a "})
    embed = s.import_model(folder, "embed")
    rerank = s.import_model(tiny.encoder(tmp_path / "rerank", labels=1), "rerank")

    def score(query, texts):
        asked = embed(texts=query, prompt_name="query")["embeddings"]
        nearness = embed(texts=texts)["embeddings"] @ asked[0]
        return nearness + rerank(query=query, texts=texts)["scores"]

    got = s.program(score)("the ferry", TEXTS)
    np.testing.assert_allclose(got, score("the ferry", TEXTS), atol=1e-6)


def test_steps_are_timed_shown_and_named_in_errors(s, caller, server, tmp_path):
    embed = s.import_model(tiny.embedder(tmp_path / "embed"), "embed")
    steps = embed.time_steps(texts=TEXTS)
    timed = [(step.op, step.label) for step in steps if step.seconds > 0]
    assert timed[0][0] == "tokenize" and timed[-1][0] == "normalize"
    assert ("pool", "") in timed and ("Attention", "encoder.layer.1.attention.self") in timed
    with pytest.raises(ts.InvalidArgument, match=r"step 0 \(tokenize\).*\b1\b.*UTF-8"):
        embed(texts=[b"a", b"\xff"])
    graph = Commands(caller, server.address).text("show", "embed", "--graph", f"--session={s.id}")
    assert all(op in graph for op in ["Tokenize(", "PackedMatmul(", "segments=", "Normalize("])
    assert 'parameter "texts"' in graph and 'parameter ""' not in graph

    folder = tiny.picture_model(tmp_path / "see", image_processor_type="ViTImageProcessor")
    steps = s.import_model(folder).time_steps(images=[png(pixels(9, 9))])
    timed = {step.op for step in steps if step.seconds > 0}
    assert timed >= {"decode_images", "normalize", "GlobalAveragePool"}


def test_a_released_folder_gives_its_memory_back(alone, tmp_path):
    with ts.connect(alone.server.address) as client, client.session() as s:
        before = s.info().memory_used_bytes
        s.import_model(tiny.embedder(tmp_path), "embed")(texts=TEXTS)
        assert s.info().memory_used_bytes > before + 50_000
        s.release("embed")
        assert s.info().memory_used_bytes == before
