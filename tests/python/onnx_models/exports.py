"""Small networks of well-known architectures, with seeded weights, and their exports."""

import dataclasses
import warnings

import numpy as np


@dataclasses.dataclass
class Network:
    module: object
    # Each is a dict of arrays, in the order of the module's arguments. The first is the example.
    calls: list
    # For each input, the names of the axes that vary.
    axes: dict


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tokens(batch, length):
    """Token ids, and a mask that hides the end of the first row."""
    ids = np.random.default_rng([batch, length]).integers(3, 500, (batch, length))
    mask = np.ones_like(ids)
    mask[0, length * 2 // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def wrapped(module, forward):
    """A module whose results are a tuple of tensors, which `forward(module, *inputs)` gives."""
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, *inputs):
            return forward(self.inner, *inputs)

    return Wrapped()


def picture_network(module, sides):
    calls = [{"pixels": floats(batch, 3, *side)} for batch, side in zip([2, 3], sides, strict=True)]
    varying = {0: "batch"} if sides[0] == sides[1] else {0: "batch", 2: "height", 3: "width"}
    return Network(wrapped(module, lambda inner, x: (inner(x),)), calls, {"pixels": varying})


def from_timm(name, sides=((96, 128), (160, 96)), **options):
    import timm

    return picture_network(timm.create_model(name, **options), sides)


def mobilenet_v3():
    import torchvision

    return picture_network(torchvision.models.mobilenet_v3_small(), [(96, 128), (160, 96)])


def text_network(module):
    def forward(inner, ids, mask):
        return (inner(input_ids=ids, attention_mask=mask).last_hidden_state,)

    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    return Network(wrapped(module, forward), [tokens(2, 9), tokens(3, 21), tokens(1, 4)], axes)


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
    return text_network(BertModel(BertConfig(vocab_size=500, num_hidden_layers=2, **sizes)))


def t5_encoder():
    from transformers import T5Config, T5EncoderModel

    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "num_layers": 2}
    # The dynamo exporter fails on T5's other form of attention.
    options = {"feed_forward_proj": "gated-gelu", "attn_implementation": "eager"}
    config = T5Config(vocab_size=500, **options, **sizes)
    return text_network(T5EncoderModel(config))


def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 64, "encoder_attention_heads": 4, "encoder_ffn_dim": 128}
    module = WhisperEncoder(WhisperConfig(encoder_layers=2, max_source_positions=100, **sizes))
    calls = [{"features": floats(batch, 80, 200)} for batch in (2, 1)]
    encode = wrapped(module, lambda inner, x: (inner(x).last_hidden_state,))
    return Network(encode, calls, {"features": {0: "batch"}})


def detr():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    stages = {"hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4, "out_features": ["stage4"]}
    config = DetrConfig(
        backbone_config=ResNetConfig(embedding_size=16, **stages),
        **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in DETR_HALF},
        d_model=64,
        num_queries=10,
    )

    def forward(inner, pixels):
        found = inner(pixel_values=pixels)
        return found.logits, found.pred_boxes

    network = picture_network(None, [(96, 128), (160, 96)])
    return dataclasses.replace(network, module=wrapped(DetrForObjectDetection(config), forward))


DETR_HALF = [("layers", 2), ("ffn_dim", 128), ("attention_heads", 4)]


def llama_decoder():
    """Takes the keys and values of each of two layers, and gives them with the new tokens'."""
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=500, **heads, **sizes))
    names = ["key0", "value0", "key1", "value1"]

    def forward(inner, ids, mask, *past):
        cache = DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = inner(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def call(batch, new, past):
        mask = np.ones((batch, past + new), np.int64)
        mask[0, :2] = 0
        cached = dict(zip(names, floats(4, batch, 2, past, 16), strict=True))
        return {"input_ids": tokens(batch, new)["input_ids"], "attention_mask": mask, **cached}

    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in names}
    return Network(wrapped(module, forward), [call(2, 3, 5), call(3, 7, 11), call(1, 1, 4)], axes)


NETWORKS = {
    "resnet": lambda: from_timm("resnet18"),
    "mobilenet_v3": mobilenet_v3,
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 2, 1), ls_init_value=0.5),
    "vit": lambda: from_timm("vit_tiny_patch16_224", [(224, 224)] * 2, depth=2),
    "detr": detr,
    "bert": bert,
    "t5_encoder": t5_encoder,
    "whisper_encoder": whisper_encoder,
    "llama_decoder": llama_decoder,
}


def unsettle(module, example):
    """Gives norms and biases other values than ones and zeros, which would hide a mistake."""
    import torch

    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        module.train()(*example)
    return module.eval()


def export(name, exporter, path):
    """Writes a network with the exporter "dynamo" or "torchscript", and gives its calls."""
    import torch

    torch.manual_seed(0)
    network = NETWORKS[name]()
    example = tuple(map(torch.from_numpy, network.calls[0].values()))
    module = unsettle(network.module, example)
    if exporter == "dynamo":
        varying = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in network.axes.values()]
        options = {"dynamic_shapes": (tuple(varying),), "verbose": False}
    else:
        options = {"dynamic_axes": network.axes, "dynamo": False, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, input_names=list(network.axes), **options)
    return network.calls
