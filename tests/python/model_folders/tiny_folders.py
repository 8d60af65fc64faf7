"""Writes tiny model folders with NumPy, and works out what their programs should give."""

import json
import math

import numpy as np
from imports import onnx_files
from imports.onnx_files import field
from safetensors.numpy import load_file, save_file
from tiny_files import PAD, VOCABULARY, encoded, write_tokenizer

WIDTH, HEADS, POSITIONS = 32, 4, 16
TEXTS = ["the ferry leaves at six", "", "a", "één 山 unknown [PAD] c", "a b c " * 20, "six at the"]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def write_json(path, content):
    onnx_files.write(path, json.dumps(content).encode())


def update(path, **settings):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | settings)


def layer(name, *shape, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    weight = rng.normal(size=shape) / math.sqrt(shape[-1]) + (len(shape) == 1)
    tensors = {f"{name}.weight": weight, f"{name}.bias": 0.1 * rng.normal(size=shape[0])}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def encoder(folder, model_type="bert", labels=None, width=WIDTH):
    """A folder with no modules. With `labels`, it is a BERT that classifies."""
    inner = width * 3 // 2
    shapes = {
        "embeddings.word_embeddings": (len(VOCABULARY), width),
        "embeddings.position_embeddings": (POSITIONS, width),
        "embeddings.token_type_embeddings": (2, width),
        "embeddings.LayerNorm": (width,),
        "pooler.dense": (width, width),
    }
    for prefix in ["encoder.layer.0.", "encoder.layer.1."]:
        for name in ["self.query", "self.key", "self.value", "output.dense"]:
            shapes[f"{prefix}attention.{name}"] = (width, width)
        shapes[f"{prefix}intermediate.dense"] = (inner, width)
        shapes[f"{prefix}output.dense"] = (width, inner)
        shapes[f"{prefix}attention.output.LayerNorm"] = (width,)
        shapes[f"{prefix}output.LayerNorm"] = (width,)
    config = {
        "model_type": model_type,
        "vocab_size": len(VOCABULARY),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": HEADS,
        "num_hidden_layers": 2,
        "max_position_embeddings": POSITIONS,
        "pad_token_id": PAD,
    }
    if labels:
        shapes["classifier"] = (labels, width)
        config["architectures"] = ["BertForSequenceClassification"]
        config["id2label"] = {str(nth): f"label {nth}" for nth in range(labels)}
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    update(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    weights = {}
    for name, shape in shapes.items():
        weights |= layer(name, *shape, seed=0)
    save_file(weights, folder / "model.safetensors")
    return folder


def add_modules(folder, pooling="mean", dense=None, normalize=False, width=WIDTH):
    """`dense` is the width that a Dense module gives."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    settings = {"embedding_dimension": width, "pooling_mode": pooling}
    write_json(folder / "1_Pooling/config.json", settings)
    if dense:
        modules.append(("Dense", "2_Dense"))
        write_json(folder / "2_Dense/config.json", {"in_features": width, "out_features": dense})
        save_file(layer("linear", dense, width, seed=1), folder / "2_Dense/model.safetensors")
    if normalize:
        modules.append(("Normalize", "3_Normalize"))
    listed = [
        {"name": str(nth), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for nth, (kind, path) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    return folder


def embedder(folder):
    return add_modules(encoder(folder), dense=20, normalize=True)


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def token_vectors(folder, text, pair=None, max_length=POSITIONS):
    """What the encoder gives for one text, in f64."""
    weights = load_file(folder / "model.safetensors")
    is_bert = json.loads((folder / "config.json").read_text())["model_type"] == "bert"
    max_length = min(max_length, POSITIONS if is_bert else POSITIONS - PAD - 1)
    [ids], _, [types] = encoded([text], None if pair is None else [pair], max_length)
    places = np.arange(len(ids)) if is_bert else np.cumsum(ids != PAD) * (ids != PAD) + PAD

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tables = {"word": ids, "token_type": types, "position": places}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in tables.items())
    x = norm("embeddings", x.astype(np.float64))
    for prefix in ["encoder.layer.0.", "encoder.layer.1."]:
        query, key, value = (
            linear(weights, f"{prefix}attention.self.{name}", x).reshape(len(x), HEADS, -1)
            for name in ["query", "key", "value"]
        )
        shares = np.exp(np.einsum("qhd,khd->hqk", query, key) / math.sqrt(WIDTH / HEADS))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(2, keepdims=True), value)
        mixed = linear(weights, f"{prefix}attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{prefix}attention.output", x + mixed)
        inner = linear(weights, f"{prefix}intermediate.dense", x)
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(f"{prefix}output", x + linear(weights, f"{prefix}output.dense", inner))
    return x


def pooled(vectors, mode="mean"):
    return {
        "cls": vectors[0],
        "max": vectors.max(0),
        "mean": vectors.mean(0),
        "mean_sqrt_len_tokens": vectors.sum(0) / math.sqrt(len(vectors)),
        "weightedmean": np.average(vectors, 0, np.arange(len(vectors)) + 1),
        "lasttoken": vectors[-1],
    }[mode]


def means(folder, texts=TEXTS, **options):
    return np.array([pooled(token_vectors(folder, text, **options)) for text in texts])


def logits(folder, text, pair=None):
    weights = load_file(folder / "model.safetensors")
    first = token_vectors(folder, text, pair)[0]
    return linear(weights, "classifier", np.tanh(linear(weights, "pooler.dense", first)))


def integers(name, *shape):
    """An i64 input of an ONNX model."""
    sizes = [field(1 if isinstance(size, int) else 2, size) for size in shape]
    return field(1, name) + field(2, field(1, field(1, 7) + field(2, field(1, *sizes))))


TABLE = layer("table", len(VOCABULARY), WIDTH, seed=2)["table.weight"]


def add_onnx_encoder(folder, shape=("batch", "length"), mask="attention_mask", quantises=False):
    """A token's vector is its row of TABLE, or that row's 8-bit code, times the mask."""
    node = onnx_files.node
    rows = [node("Gather", ["table", "input_ids"], "found")]
    if quantises:
        rows += [node("DynamicQuantizeLinear", ["found"], "codes") + field(2, "scale", "zero")]
    nodes = [
        *rows,
        node("Cast", ["codes" if quantises else "found"], "rows", to=1),
        node("Unsqueeze", [mask, "last"], "column"),
        node("Cast", ["column"], "factors", to=1),
        node("Mul", ["rows", "factors"], "last_hidden_state"),
    ]
    weights = [onnx_files.tensor("table", TABLE), onnx_files.tensor("last", np.array([2]))]
    inputs = [integers(name, *shape) for name in [mask, "input_ids"]]
    outputs = [onnx_files.value("last_hidden_state", *shape, WIDTH)]
    onnx_files.write(folder / "onnx/model.onnx", onnx_files.model(nodes, weights, inputs, outputs))
    return folder


def picture_model(folder, shape=("batch", 3, "height", "width"), **settings):
    """Its network gives its input as `pixels`, and each channel's mean as `logits`."""
    node = onnx_files.node
    nodes = [
        node("Identity", ["pixel_values"], "pixels"),
        node("GlobalAveragePool", ["pixel_values"], "means"),
        node("Flatten", ["means"], "logits"),
    ]
    inputs = [onnx_files.value("pixel_values", *shape)]
    outputs = [field(1, "pixels"), field(1, "logits")]
    onnx_files.write(folder / "model.onnx", onnx_files.model(nodes, [], inputs, outputs))
    write_json(folder / "preprocessor_config.json", settings)
    return folder
