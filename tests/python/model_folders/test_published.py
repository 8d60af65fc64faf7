"""Published folders, straight from Hugging Face's cache, against the references."""

import pathlib
import shutil

import numpy as np
import pytest
import tenside as ts
from model_folders.references import (
    assert_same_logits,
    assert_same_vectors,
    export,
    reference_embeddings,
    reference_pixels,
    reference_scores,
)
from text.sample_texts import EMOJI, LONG, PLAIN, SCRIPTS, TEXTS

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def snapshot(repository, weights="model.safetensors"):
    from huggingface_hub import snapshot_download

    return pathlib.Path(snapshot_download(repository, allow_patterns=["*.json", weights]))


@pytest.mark.ci
def test_minilm_matches_and_a_text_has_the_same_bits_alone(s):
    texts = ["", *PLAIN, *SCRIPTS, *EMOJI, LONG[-1]]
    model = s.import_model(snapshot(MINILM))
    got = model(texts=texts)["embeddings"]
    assert_same_vectors(got, reference_embeddings(snapshot(MINILM), texts))
    for text, vector in zip(texts, got, strict=True):
        assert np.array_equal(model(texts=[text])["embeddings"][0], vector)


@pytest.mark.verify
@pytest.mark.parametrize(
    "repository", [MINILM, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_embedders(s, repository):
    folder = snapshot(repository)
    got = s.import_model(folder)(texts=TEXTS)["embeddings"]
    assert_same_vectors(got, reference_embeddings(folder, TEXTS))


@pytest.mark.verify
def test_minilm_from_a_bare_folder_with_an_onnx_file(s, tmp_path):
    folder = snapshot("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for path in [*folder.glob("*.json"), snapshot(MINILM) / "model.safetensors"]:
        shutil.copy(path, tmp_path)
    got = s.import_model(folder)(texts=TEXTS)["embeddings"]
    assert_same_vectors(got, reference_embeddings(tmp_path, TEXTS))


@pytest.mark.verify
def test_xlm_roberta_matches_and_is_imported_in_little_more_than_its_weights(start):
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = snapshot("FacebookAI/xlm-roberta-base")
    server = start().server
    before = server.memory("VmHWM")
    with ts.connect(server.address, timeout=600) as client, client.session() as s:
        model = s.import_model(folder, "model")
        taken, weights = server.memory("VmHWM") - before, s.list()[0].model.weight_bytes
        print(f"{taken} bytes at the peak for {weights} of weights")
        assert taken < 1.15 * weights
        got = model(texts=TEXTS)["embeddings"]
    tokenizer, encoder = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
        wanted = torch.cat([encoder(**each).last_hidden_state.mean(1) for each in inputs]).numpy()
    assert_same_vectors(got, wanted)
    # All of this model's vectors point nearly the same way, so a cosine alone would prove little.
    assert_same_logits(got, wanted)


@pytest.mark.verify
def test_the_cross_encoder(s):
    folder = snapshot("cross-encoder/ms-marco-MiniLM-L6-v2")
    model = s.import_model(folder)
    for query, texts in [(PLAIN[1], TEXTS), ("", PLAIN), (LONG[-2], ["", PLAIN[0], LONG[-1]])]:
        got = model(query=query, texts=texts)["scores"]
        assert_same_logits(got, reference_scores(folder, query, texts))


@pytest.mark.ci
def test_one_program_embeds_searches_a_table_and_reranks(s):
    folders = snapshot(MINILM), snapshot("cross-encoder/ms-marco-MiniLM-L6-v2")
    embed, rerank = map(s.import_model, folders)
    passages = [f"Order {nth} was {state}." for nth in range(25) for state in ("refunded", "sent")]
    keys, teams = np.arange(50) + 1000, np.arange(50) // 2 % 8 // 7
    docs = s.create_table(columns={"vector": ("f32", [384]), "team": "i32", "text": "string"})
    docs.upsert(key=keys, vector=embed(texts=passages)["embeddings"], team=teams, text=passages)

    def ask(question, team):
        hits = docs.search(
            "vector", embed(texts=question)["embeddings"], k=20, where=docs["team"] == team
        )
        texts = docs.get(hits.keys[0])["text"]
        return {"keys": hits.keys[0], "scores": rerank(query=question, texts=texts)["scores"]}

    program, question = s.program(ask), "Was order 7 refunded?"
    query, *vectors = np.asarray(reference_embeddings(folders[0], [question, *passages]))
    ranked = np.argsort(-np.array(vectors) @ query)
    for team, count in [(0, 20), (1, 6)]:
        rows = ranked[teams[ranked] == team][:20]
        got = program(question, team)
        assert got["keys"].tolist() == keys[rows].tolist() and len(rows) == count
        texts = [passages[row] for row in rows]
        assert_same_logits(got["scores"], reference_scores(folders[1], question, texts))
    assert [each.shape for each in program(question, 2).values()] == [(0,), (0,)]


@pytest.mark.verify
@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifiers(s, tmp_path, repository):
    import torch
    from matplotlib import cbook
    from pictures.picture_files import saved
    from PIL import Image
    from transformers import AutoModelForImageClassification

    folder = snapshot(repository)
    with cbook.get_sample_data("grace_hopper.jpg") as photograph:
        files = [photograph.read()]
        whole = Image.open(photograph)
        files += [saved(whole.crop(box), "JPEG") for box in [(0, 300, 512, 600), (9, 0, 170, 215)]]
    model = AutoModelForImageClassification.from_pretrained(folder).eval()
    pixels = reference_pixels(folder, files)
    with torch.no_grad():
        wanted = model(pixels).logits.numpy()
    export(model, tmp_path / "model.onnx", {"pixel_values": pixels[:2]}, "logits", {0: "batch"})
    for path in folder.glob("*.json"):
        shutil.copy(path, tmp_path)
    got = s.import_model(tmp_path)(images=files)["logits"]
    assert np.array_equal(np.argsort(-got)[:, :5], np.argsort(-wanted)[:, :5])
    assert_same_logits(got, wanted)
