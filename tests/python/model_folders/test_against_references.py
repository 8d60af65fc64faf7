"""Tiny seeded models, saved by sentence-transformers and transformers, against those libraries."""

import json

import numpy as np
import pytest
from model_folders.references import (
    assert_same_logits,
    export,
    reference_embeddings,
    reference_pixels,
    reference_scores,
)
from model_folders.tiny_folders import POOLINGS, picture_model, update, write_json
from text import sample_texts

pytestmark = pytest.mark.ci

TEXTS = [*sample_texts.PLAIN, *sample_texts.SPACES, *sample_texts.SPECIAL_TOKENS]
TEXTS += [*sample_texts.SCRIPTS[:6], sample_texts.LONG[-1]]
WIDTH = 32


def tokenizer_of(model_type):
    """One of the model's usual class, whose tokens are single characters."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(set("".join(TEXTS[:-1])) - set(" \t\r\n"))
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if model_type == "xlm-roberta":
        pieces = [(piece, -1.0) for piece in dict.fromkeys([*special, "▁", *letters])]
        return transformers.XLMRobertaTokenizer(vocab=pieces)
    if model_type == "roberta":
        tokens = special + sorted(ByteLevel.alphabet())
        return transformers.RobertaTokenizer(vocab={x: nth for nth, x in enumerate(tokens)})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    vocabulary = {token: nth for nth, token in enumerate(tokens)}
    kind = "DistilBertTokenizer" if model_type == "distilbert" else "BertTokenizer"
    return getattr(transformers, kind)(vocab=vocabulary, do_lower_case=False)


def save_network(folder, model_type="bert", head="AutoModel", **settings):
    import torch
    import transformers

    tokenizer = tokenizer_of(model_type)
    tokenizer.model_max_length = 64
    inner = "hidden_dim" if model_type == "distilbert" else "intermediate_size"
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        num_attention_heads=4,
        num_hidden_layers=2,
        max_position_embeddings=66,
        **{inner: 48} | settings,
    )
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_embedder(folder, *modules, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    save_network(folder / "network")
    modules = [Transformer(str(folder / "network")), *modules]
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture
def modules():
    from sentence_transformers.sentence_transformer import modules

    return modules


def check_embeddings(s, folder, **options):
    got = s.import_model(folder)(texts=TEXTS, **options)["embeddings"]
    wanted = reference_embeddings(folder, TEXTS, **options)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("mode", [*POOLINGS, ("max", "cls", "mean")], ids=str)
def test_each_pooling(s, tmp_path, modules, mode):
    check_embeddings(s, save_embedder(tmp_path, modules.Pooling(WIDTH, mode)))


def test_the_old_layout(s, tmp_path, modules):
    folder = save_embedder(tmp_path, modules.Pooling(WIDTH), modules.Normalize())
    listed = json.loads((folder / "modules.json").read_text())
    for module in listed:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    write_json(folder / "modules.json", listed)
    flags = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token"]
    settings = {f"pooling_mode_{flag}": True for flag in [*flags, "mean_tokens"]}
    write_json(folder / "1_Pooling/config.json", settings | {"word_embedding_dimension": WIDTH})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": True})
    check_embeddings(s, folder)


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"])
def test_dense_modules(s, tmp_path, modules, activation):
    import torch

    torch.manual_seed(1)
    function = getattr(torch.nn, activation)()
    folder = save_embedder(
        tmp_path,
        modules.Pooling(WIDTH),
        modules.Dense(WIDTH, 24, activation_function=function, use_residual=True),
        modules.Dropout(),
        modules.Dense(24, 24, bias=False, activation_function=function, use_residual=True),
        modules.Dense(24, 5, activation_function=function),
    )
    check_embeddings(s, folder)


def test_prompts_and_a_truncated_width(s, tmp_path, modules):
    prompts = {"query": "query: ", "passage": "passage: "}
    options = {"prompts": prompts, "default_prompt_name": "passage", "truncate_dim": 10}
    folder = save_embedder(tmp_path, modules.Pooling(WIDTH), modules.Normalize(), **options)
    for chosen in [{}, {"prompt_name": "query"}, {"prompt_name": "document"}]:
        check_embeddings(s, folder, **chosen)


@pytest.mark.parametrize(
    ("model_type", "head", "activation"),
    [
        ("bert", "AutoModelForPreTraining", "gelu_new"),
        ("bert", "AutoModel", "relu"),
        ("roberta", "AutoModelForMaskedLM", "gelu"),
        ("xlm-roberta", "AutoModel", "silu"),
    ],
)
def test_bare_encoders(s, tmp_path, model_type, head, activation):
    save_network(tmp_path, model_type, head, hidden_act=activation)
    check_embeddings(s, tmp_path)


def test_other_spellings_of_xlm_robertas_rules_for_spaces(s, tmp_path):
    save_network(tmp_path, "xlm-roberta")
    runs = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    update(
        tmp_path / "tokenizer.json",
        normalizer={"type": "Sequence", "normalizers": [runs]},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    )
    check_embeddings(s, tmp_path)


def test_the_settings_flags_for_an_added_token_come_first(s, tmp_path):
    save_network(tmp_path, "roberta")
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    listed = {str(token.pop("id")): token | {"lstrip": True, "rstrip": True} for token in added}
    update(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    check_embeddings(s, tmp_path)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_cross_encoders(s, tmp_path, model_type):
    from sentence_transformers import CrossEncoder

    save_network(tmp_path / "bare", model_type, "AutoModelForSequenceClassification", num_labels=1)
    options = {"prompts": {"ask": "Q: "}, "default_prompt_name": "ask", "max_length": 41}
    saved = CrossEncoder(str(tmp_path / "bare"), device="cpu", **options)
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    for folder in [tmp_path / "bare", tmp_path / "saved"]:
        got = s.import_model(folder)(query=TEXTS[0], texts=TEXTS)["scores"]
        assert_same_logits(got, reference_scores(folder, TEXTS[0], TEXTS))


def test_a_cross_encoder_that_is_made_of_modules(s, tmp_path, modules):
    from sentence_transformers import CrossEncoder

    save_network(tmp_path / "network")
    parts = [
        modules.Transformer(str(tmp_path / "network")),
        modules.Pooling(WIDTH, "cls"),
        modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores"),
    ]
    CrossEncoder(modules=parts, device="cpu").save(str(tmp_path / "model"), create_model_card=False)
    got = s.import_model(tmp_path / "model")(query=TEXTS[0], texts=TEXTS)["scores"]
    assert_same_logits(got, reference_scores(tmp_path / "model", TEXTS[0], TEXTS))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_classifiers_from_safetensors_and_from_onnx(s, tmp_path, model_type):
    head = "AutoModelForSequenceClassification"
    model, tokenizer = save_network(tmp_path, model_type, head, num_labels=3)
    inputs = dict(tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt"))
    wanted = model(**inputs).logits.detach().numpy()
    if model_type != "distilbert":
        assert_same_logits(s.import_model(tmp_path)(texts=TEXTS)["logits"], wanted)
    (tmp_path / "model.safetensors").unlink()
    export(model, tmp_path / "model.onnx", inputs, "logits", {0: "batch", 1: "length"})
    assert_same_logits(s.import_model(tmp_path)(texts=TEXTS)["logits"], wanted)


CLASSES = ["ViT", "DeiT", "Beit", "ConvNext", "CLIP", "Bit", "MobileNetV1", "MobileNetV2", "Siglip"]
PROCESSORS = [
    *((name, {}) for name in CLASSES),
    ("ViT", {"size": 48, "resample": 0, "image_mean": 0.3, "image_std": 2}),
    ("ViT", {"size": [40, 56], "resample": 1, "do_normalize": False}),
    ("ViT", {"size": {"height": 40, "width": 56}, "do_rescale": False}),
    ("DeiT", {"size": 64, "crop_size": 57, "rescale_factor": 0.01}),
    ("Beit", {"size": 64, "do_center_crop": True, "crop_size": {"height": 31, "width": 50}}),
    ("ConvNext", {"size": 224}),
    ("ConvNext", {"size": {"shortest_edge": 61}, "crop_pct": 0.9}),
    ("CLIP", {"size": 64, "crop_size": 64}),
    ("Bit", {"size": {"shortest_edge": 256}, "crop_size": 224, "resample": 2}),
    ("MobileNetV2", {"size": {"height": 50, "width": 30}, "do_center_crop": False}),
]


@pytest.mark.parametrize(("name", "settings"), PROCESSORS, ids=str)
def test_image_processors(s, tmp_path, name, settings):
    from pictures.picture_files import drawing, saved

    files = [saved(drawing(*size), "JPEG") for size in [(331, 207), (90, 301)]]
    picture_model(tmp_path, image_processor_type=f"{name}ImageProcessor", **settings)
    got, wanted = (
        s.import_model(tmp_path)(images=files)["pixels"],
        reference_pixels(tmp_path, files),
    )
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-6)
