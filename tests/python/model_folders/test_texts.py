"""What tiny folders of models for texts give, against NumPy."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import tenside as ts
from model_folders import tiny_folders as tiny
from model_folders.tiny_folders import POOLINGS, TEXTS, WIDTH, update, write_json
from safetensors.numpy import load_file, save_file
from tiny_files import WORDS, encoded, write_tokenizer


def assert_close(got, wanted):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=0)
    assert got.shape == np.shape(wanted)


def embed(s, folder, texts=TEXTS, **options):
    return s.import_model(folder, **options)(texts=texts)["embeddings"]


def many_texts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice([*WORDS, "[PAD]"], rng.integers(20))) for _ in range(count)]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_a_bare_encoder_gives_the_mean_of_its_tokens(s, tmp_path, model_type):
    assert_close(embed(s, tiny.encoder(tmp_path, model_type)), tiny.means(tmp_path))


def test_poolings_are_joined_in_the_order_of_their_names(s, tmp_path):
    modes = POOLINGS[::-1]
    tiny.add_modules(tiny.encoder(tmp_path), modes)
    tokens = [tiny.token_vectors(tmp_path, text) for text in TEXTS]
    wanted = [np.concatenate([tiny.pooled(each, mode) for mode in modes]) for each in tokens]
    assert_close(embed(s, tmp_path), wanted)


def test_a_vector_is_truncated_after_dense_and_normalize(s, tmp_path):
    update(tiny.embedder(tmp_path) / "config_sentence_transformers.json", truncate_dim=7)
    dense = load_file(tmp_path / "2_Dense/model.safetensors")
    vectors = np.tanh(tiny.linear(dense, "linear", tiny.means(tmp_path)))
    assert_close(embed(s, tmp_path), (vectors / np.linalg.norm(vectors, axis=1)[:, None])[:, :7])


@pytest.mark.parametrize(
    ("of_tokenizer", "of_module", "length"),
    [(5, None, 5), (5, 9, 9), (None, 999, 16), (1e30, None, 16), (float("inf"), None, 16)],
)
def test_the_modules_length_comes_first(s, tmp_path, of_tokenizer, of_module, length):
    tiny.add_modules(tiny.encoder(tmp_path))
    update(tmp_path / "tokenizer_config.json", model_max_length=of_tokenizer)
    update(tmp_path / "sentence_bert_config.json", max_seq_length=of_module)
    assert_close(embed(s, tmp_path), tiny.means(tmp_path, max_length=length))


def test_a_text_can_lose_its_start(s, tmp_path):
    settings = {"model_max_length": 4, "truncation_side": "left"}
    update(tiny.encoder(tmp_path) / "tokenizer_config.json", **settings)
    assert_close(embed(s, tmp_path, ["the ferry at six"]), tiny.means(tmp_path, ["at six"]))


def test_lower_case_spares_special_tokens(s, tmp_path):
    tiny.add_modules(tiny.encoder(tmp_path))
    update(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    assert_close(embed(s, tmp_path, ["The [SEP] ÉÉN"]), tiny.means(tmp_path, ["the [SEP] één"]))


def test_a_prompt_goes_before_each_text(s, tmp_path):
    path = tiny.add_modules(tiny.encoder(tmp_path)) / "config_sentence_transformers.json"
    update(path, prompts={"query": "a ", "other": "b c "}, default_prompt_name="other")
    model = s.import_model(tmp_path)
    for name, prompt in [(None, "b c "), ("query", "a "), ("document", "")]:
        wanted = tiny.means(tmp_path, [prompt + text for text in TEXTS])
        chosen = {"prompt_name": name} if name else {}
        assert_close(model(texts=TEXTS, **chosen)["embeddings"], wanted)
    with pytest.raises(ts.InvalidArgument, match="absent"):
        model(texts=TEXTS, prompt_name="absent")
    update(path, prompts={"query": "", "document": None}, default_prompt_name=None)
    s.import_model(tmp_path, "plain")
    [plain] = [handle for handle in s.list() if handle.name == "plain"]
    assert not plain.optional_parameters


def test_one_label_scores_pairs_and_more_labels_classify_texts(s, tmp_path):
    rerank = s.import_model(tiny.encoder(tmp_path, labels=1))
    wanted = [tiny.logits(tmp_path, "the ferry", text)[0] for text in TEXTS]
    assert_close(rerank(query="the ferry", texts=TEXTS)["scores"], wanted)
    assert rerank(query="the ferry", texts=[])["scores"].shape == (0,)

    classify = s.import_model(tiny.encoder(tmp_path, labels=3))
    assert_close(classify(texts=TEXTS)["logits"], [tiny.logits(tmp_path, text) for text in TEXTS])
    assert classify(texts=[])["logits"].shape == (0, 3)

    update(tmp_path / "config.json", sentence_transformers={"version": "4.1.0"})
    wanted = [tiny.logits(tmp_path, "a", text) for text in TEXTS]
    assert_close(s.import_model(tmp_path)(query=["a"], texts=TEXTS)["scores"], wanted)


def test_no_texts_give_no_rows_and_one_string_gives_one(s, tmp_path):
    model = s.import_model(tiny.embedder(tmp_path))
    assert model(texts=[])["embeddings"].shape == (0, 20)
    assert np.array_equal(model(texts="a b")["embeddings"], model(texts=["a b"])["embeddings"])


MODELS = {
    "dense": tiny.embedder,
    "poolings": lambda at: tiny.add_modules(tiny.encoder(at, "roberta"), POOLINGS, normalize=True),
    "classifier": lambda at: tiny.encoder(at, labels=3),
    "quantised": lambda at: tiny.add_onnx_encoder(tiny.encoder(at, "other"), quantises=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_neighbours_change_no_bit(s, tmp_path, kind):
    model = s.import_model(MODELS[kind](tmp_path))
    [result] = model.results
    texts = many_texts(300)
    together = model(texts=texts)[result]
    assert np.array_equal(model(texts=texts[::-1])[result][::-1], together)
    for index in range(0, 300, 23):
        assert np.array_equal(model(texts=[texts[index]])[result][0], together[index])


def test_checkpoints_in_other_forms_give_the_same_bits(s, tmp_path):
    path = tiny.encoder(tmp_path) / "model.safetensors"
    weights = load_file(path)
    wanted = embed(s, tmp_path)
    old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    for new_ending, old_ending in old.items():
        weights = {name.replace(new_ending, old_ending): x for name, x in weights.items()}
    weights = {f"bert.{name}": x for name, x in weights.items()}
    weights["cls.predictions.bias"] = np.zeros(3, np.int64)
    save_file(weights, path)
    assert np.array_equal(embed(s, tmp_path), wanted)

    path.unlink()
    shards = {name: f"part-{nth % 3}.safetensors" for nth, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file(
            {name: x for name, x in weights.items() if shards[name] == shard}, tmp_path / shard
        )
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})
    assert np.array_equal(embed(s, tmp_path), wanted)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_checkpoints_are_widened_exactly(s, tmp_path, dtype):
    path = tiny.encoder(tmp_path) / "model.safetensors"
    weights = load_file(path)
    # A table that is read in several pieces, with the usual words at its end.
    table = "embeddings.word_embeddings.weight"
    weights[table] = np.resize(weights[table][4:], (9000, WIDTH))
    update(tmp_path / "config.json", vocab_size=9000)
    write_tokenizer(tmp_path, words=[f"w{nth}" for nth in range(8986)] + WORDS)
    save_file({name: x.astype(dtype) for name, x in weights.items()}, path)
    narrow = embed(s, tmp_path)
    save_file({name: x.astype(dtype).astype(np.float32) for name, x in weights.items()}, path)
    assert np.array_equal(narrow, embed(s, tmp_path))


def test_a_dtype_narrows_the_weights(s, tmp_path):
    tiny.embedder(tmp_path)
    difference = embed(s, tmp_path, name="wide") - embed(s, tmp_path, name="narrow", dtype="f16")
    assert 0 < np.abs(difference).max() < 2e-3
    sizes = {handle.name: handle.model.weight_bytes for handle in s.list()}
    assert sizes["narrow"] < 0.6 * sizes["wide"]


def test_the_transformer_may_have_a_folder_of_its_own(s, tmp_path):
    wanted = embed(s, tiny.embedder(tmp_path))
    (tmp_path / "0_Transformer").mkdir()
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        shutil.move(tmp_path / name, tmp_path / "0_Transformer")
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[0]["path"] = "0_Transformer"
    write_json(tmp_path / "modules.json", modules)
    assert np.array_equal(embed(s, tmp_path), wanted)


def test_settings_may_have_a_byte_order_mark_and_windows_line_ends(s, tmp_path):
    update(tiny.embedder(tmp_path) / "sentence_bert_config.json", do_lower_case=True)
    wanted = embed(s, tmp_path)
    update(tmp_path / "config.json", is_decoder=None, hidden_act=None, dropout=float("nan"))
    for path in tmp_path.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert np.array_equal(embed(s, tmp_path), wanted)


@pytest.mark.parametrize("batch", ["batch", 1])
def test_an_onnx_file_serves_where_the_checkpoint_cannot(s, tmp_path, batch):
    tiny.add_onnx_encoder(tiny.add_modules(tiny.encoder(tmp_path)), (batch, "length"))
    assert_close(embed(s, tmp_path), tiny.means(tmp_path))

    texts = many_texts(100)
    wanted = [tiny.TABLE[encoded([text], max_length=16)[0][0]].mean(0) for text in texts]
    update(tmp_path / "config.json", position_embedding_type="relative_key")
    assert_close(embed(s, tmp_path, texts), wanted)
    update(tmp_path / "config.json", position_embedding_type="absolute")
    (tmp_path / "model.safetensors").unlink()
    assert_close(embed(s, tmp_path, texts), wanted)
    assert embed(s, tmp_path, []).shape == (0, WIDTH)


def test_a_text_with_no_tokens_never_takes_its_neighbours(s, tmp_path):
    update(tiny.encoder(tmp_path) / "tokenizer.json", post_processor=None)
    model = s.import_model(tmp_path)
    vectors = model(texts=["a b", "", "c"])["embeddings"]
    assert not vectors[1].any()
    assert np.array_equal(vectors[2:], model(texts=["c"])["embeddings"])
    empty, other = s.import_model(tiny.add_modules(tmp_path, "cls"))(texts=["", "c"])["embeddings"]
    assert not empty.any() and other.any()


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["dense", "poolings", "classifier"])
def test_a_gpu_gives_what_the_cpu_does(on_lavapipe, tmp_path, kind):
    folder = MODELS[kind](tmp_path / "model")
    with ts.connect(on_lavapipe().server.address, timeout=600) as client, client.session() as s:
        on_cpu, on_gpu = (s.import_model(folder, device=device) for device in ["cpu", "wgpu:0"])
        [result] = on_cpu.results
        for texts in [[*TEXTS[3:], "a b c"], []]:
            assert_close(on_gpu(texts=texts)[result], on_cpu(texts=texts)[result])


@pytest.mark.parametrize("pooling", tiny.POOLINGS)
def test_a_text_with_no_token_gives_zeros(s, tmp_path, pooling):
    tiny.add_modules(tiny.encoder(tmp_path), pooling)
    update(tmp_path / "tokenizer.json", post_processor=None)
    model = s.import_model(tmp_path)
    some, none = model(texts=["a b", ""])["embeddings"]
    assert some.any() and not none.any()
    np.testing.assert_array_equal(some, model(texts="a b")["embeddings"][0])


def test_a_regression_model_scores_single_texts(s, tmp_path):
    update(tiny.encoder(tmp_path, labels=1) / "config.json", problem_type="regression")
    [got] = s.import_model(tmp_path)(texts=["a b"])["logits"]
    assert_close(got, tiny.logits(tmp_path, "a b"))


def test_an_empty_list_passes_through_a_parameter_with_no_type(s, tmp_path):
    model = s.import_model(tiny.add_modules(tiny.encoder(tmp_path)))
    traced = s.program(lambda texts: model(texts=texts)["embeddings"])
    assert traced([]).shape == (0, tiny.WIDTH)
    pictures = s.program(lambda files: ts.decode_images(files, 4).pixels)
    assert pictures([]).shape == (0, 4, 4, 3)
