"""A folder for texts that cannot be followed exactly is refused, with the file and the cause."""

import json

import numpy as np
import pytest
from model_folders import tiny_folders as tiny
from model_folders.tiny_folders import update, write_json
from safetensors.numpy import load_file, save_file

MODEL_SETTINGS = "config_sentence_transformers.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def folder(tmp_path):
    update(tiny.embedder(tmp_path) / MODEL_SETTINGS, prompts={"query": "a "})
    return tmp_path


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "model_type", "mpnet"),
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "is_decoder", True),
        ("config.json", "hidden_act", "mish"),
        ("config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("config.json", "quantization_config", {"load_in_8bit": True}),
        ("config.json", "pruned_heads", {"0": [1]}),
        ("tokenizer_config.json", "auto_map", ["own.Tokenizer", None]),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "added_tokens_decoder", {"99": {"content": "<new>"}}),
        ("tokenizer_config.json", "additional_special_tokens", ["<new>"]),
        ("special_tokens_map.json", "mask_token", {"content": "[MASK]"}),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "modality_config", {"message": {}}),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 4}}),
        ("sentence_bert_config.json", "config_args", {"num_hidden_layers": 1}),
        (MODEL_SETTINGS, "model_type", "SparseEncoder"),
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("1_Pooling/config.json", "include_prompt", False),
        ("2_Dense/config.json", "activation_function", "torch.nn.modules.activation.Mish"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("3_Normalize/config.json", "module_input_name", "token_embeddings"),
    ],
)
def test_a_setting_that_is_not_supported(refusal, folder, file, key, value):
    update(folder / file, **{key: value})
    message = refusal(folder)
    assert message.startswith("UNSUPPORTED") and f'{file}": "{key}" is' in message


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "num_hidden_layers", 10**9),
        ("config.json", "hidden_size", 2**63),
        ("config.json", "hidden_size", "32"),
        ("config.json", "num_attention_heads", 0),
        ("config.json", "num_attention_heads", 5),
        ("config.json", "layer_norm_eps", float("nan")),
        ("tokenizer_config.json", "model_max_length", float("nan")),
        ("tokenizer_config.json", "truncation_side", "middle"),
        ("sentence_bert_config.json", "max_seq_length", -1),
        (MODEL_SETTINGS, "default_prompt_name", "absent"),
        (MODEL_SETTINGS, "truncate_dim", 0),
        ("2_Dense/config.json", "in_features", 33),
    ],
)
def test_a_setting_that_makes_no_sense(refusal, folder, file, key, value):
    update(folder / file, **{key: value})
    message = refusal(folder)
    assert message.startswith("INVALID_FILE") and f'{file}": "{key}" is' in message


@pytest.mark.parametrize(
    "file", ["config.json", "modules.json", "tokenizer.json", "1_Pooling/config.json"]
)
def test_a_damaged_settings_file(refusal, folder, file):
    sound = (folder / file).read_bytes()
    for content, cause in [
        (LFS_POINTER, "git lfs pull"),
        (b"", "empty"),
        (sound[:-5], "damaged"),
        (sound.decode().encode("utf-16"), "UTF-8"),
        (b"7", "JSON object" if file != "modules.json" else "a list"),
    ]:
        (folder / file).write_bytes(content)
        message = refusal(folder)
        assert message.startswith("INVALID_FILE") and file in message and cause in message
    with open(folder / file, "wb") as huge:
        huge.truncate(1 << 30)
    assert refusal(folder).startswith("LIMIT_EXCEEDED")


@pytest.mark.parametrize(
    ("index", "change", "cause"),
    [
        (2, {"type": "sentence_transformers.models.LSTM"}, "modules are supported"),
        (0, {"type": "own_code.Transformer"}, "modules are supported"),
        (1, {"type": "sentence_transformers.models.Dense"}, "one Pooling"),
        (1, {"path": "../1_Pooling"}, "no such subfolder"),
        (1, {"path": "/etc"}, "no such subfolder"),
        (1, {"path": "config.json"}, "not a folder"),
    ],
)
def test_a_module_that_cannot_be_used(refusal, folder, index, change, cause):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= change
    write_json(folder / "modules.json", modules)
    assert cause in refusal(folder)


def test_weights_that_disagree_with_the_config(refusal, folder):
    update(folder / "config.json", vocab_size=2**24)
    assert 'word_embeddings.weight" has the shape [14,32], but config.json' in refusal(folder)
    update(tiny.encoder(folder) / "config.json", num_hidden_layers=3)
    assert 'no tensor "encoder.layer.2.' in refusal(folder)
    path = tiny.encoder(folder) / "model.safetensors"
    save_file({name: x.astype(np.int8) for name, x in load_file(path).items()}, path)
    assert "is i8, but only f32" in refusal(folder)
    path.write_bytes(LFS_POINTER)
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("model.safetensors", "pytorch_model.bin", "writes model.safetensors"),
        ("2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "writes model.safetensors"),
        ("model.safetensors", "weights", "no model.safetensors"),
        ("tokenizer.json", "vocab.txt", "(HUB_NAME).save_pretrained"),
        ("config.json", "other.json", "no config.json"),
        ("config.json", "adapter_config.json", "merge_and_unload"),
        ("1_Pooling/config.json", "1_Pooling/other.json", "no config.json"),
        ("tokenizer_config.json", "sentence_roberta_config.json", "rename it"),
    ],
)
def test_a_missing_file_comes_with_advice(refusal, folder, old, new, advice):
    (folder / old).rename(folder / new)
    assert advice in refusal(folder)


def test_another_architecture_is_told_how_to_export(refusal, tmp_path):
    assert "optimum-cli export onnx" in refusal(tiny.encoder(tmp_path, "distilbert"))


def test_a_head_is_never_dropped_in_silence(refusal, tmp_path):
    update(tiny.encoder(tmp_path) / "config.json", architectures=["BertForTokenClassification"])
    assert '"architectures" is ["BertForTokenClassification"]' in refusal(tmp_path)


def test_an_added_token_that_the_tokenizer_lacks(refusal, folder):
    update(folder / "added_tokens.json", covid19=99)
    assert '"covid19" is not among the added tokens' in refusal(folder)


def test_a_length_with_no_room_for_text(refusal, folder):
    update(folder / "sentence_bert_config.json", max_seq_length=2)
    assert "leaves no room" in refusal(folder)


def test_a_class_that_disagrees_with_the_tokenizers_steps(s, refusal, folder):
    settings = folder / "tokenizer_config.json"
    update(settings, tokenizer_class="BertTokenizerFast")
    assert '"pre_tokenizer" is "WhitespaceSplit"' in refusal(folder)
    cased = {"clean_text": True, "handle_chinese_chars": True, "lowercase": False}
    update(
        folder / "tokenizer.json",
        pre_tokenizer={"type": "BertPreTokenizer"},
        normalizer={"type": "BertNormalizer", "strip_accents": None, **cased},
    )
    assert '"do_lower_case" is not set' in refusal(folder)
    update(settings, do_lower_case=False, strip_accents=True)
    assert '"strip_accents" is true' in refusal(folder)
    update(settings, strip_accents=None, sep_token="[PAD]")
    assert '"post_processor" puts other tokens' in refusal(folder)
    update(settings, sep_token=None)
    assert s.import_model(folder)(texts=["a"])["embeddings"].shape == (1, 20)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": ("batch", 16)}, "only texts of 16 tokens"),
        ({"shape": (4, "length")}, "only batches of 4"),
        ({"mask": "visible"}, 'the input "visible"'),
    ],
)
def test_an_onnx_file_that_a_tokenizer_cannot_feed(s, refusal, tmp_path, options, cause):
    message = refusal(tiny.add_onnx_encoder(tiny.encoder(tmp_path, "other"), **options))
    assert cause in message and "import the ONNX file itself" in message
    assert "input_ids" in s.import_model(tmp_path / "onnx/model.onnx").parameters


def test_an_onnx_file_that_does_not_give_what_the_folder_needs(refusal, tmp_path):
    update(tiny.add_onnx_encoder(tiny.encoder(tmp_path, "other")) / "config.json", hidden_size=8)
    assert "the last of 8" in refusal(tmp_path)
    assert 'no output "logits"' in refusal(tiny.encoder(tmp_path, "other", labels=1))


def test_other_json_is_not_taken_for_a_tokenizer(refusal, folder):
    assert "not a tokenizer, but a model's config.json" in refusal(folder / "config.json")
    assert "but a tokenizer_config.json" in refusal(folder / "tokenizer_config.json")


def test_a_tokenizer_that_was_saved_without_its_vocabulary(refusal, folder):
    path = folder / "tokenizer.json"
    saved = json.loads(path.read_text())
    saved["model"]["vocab"] = {token["content"]: token["id"] for token in saved["added_tokens"]}
    write_json(path, saved)
    message = refusal(folder)
    assert message.startswith("INVALID_FILE") and "has only special tokens" in message
