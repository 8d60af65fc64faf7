"""The ONNX files of the `models` group. Each is downloaded or exported once, and then kept."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

TOOLS = Path(__file__).parent.parent / ".tools"
EXPORTS = TOOLS / "bench-models"
OCR_DETECTOR = TOOLS / "models/rapidocr/models/PP-OCRv6_det_small.onnx"

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}

SIDE = 224


def pictures(batch: int, side: int = SIDE, seed: int = 0) -> NDArray[np.float32]:
    """Patches of colour under noise. Noise alone would give every picture the same answer."""
    random = np.random.default_rng(seed)
    patches = random.standard_normal((batch, 3, side // 32, side // 32), np.float32)
    noise = random.standard_normal((batch, 3, side, side), np.float32)
    return patches.repeat(32, axis=2).repeat(32, axis=3) + noise / np.float32(2)


def pages(batch: int, side: int) -> NDArray[np.float32]:
    """Pictures of text. On any other picture, a text detector's answer is all zeros."""
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (side, side), "white")
    for top in range(8, side - 40, 48):
        ImageDraw.Draw(page).text(
            (8, top), f"This line starts at row {top}.", "black", font_size=26
        )
    pixels = np.asarray(page, np.float32).transpose(2, 0, 1) / np.float32(127.5) - np.float32(1)
    return np.ascontiguousarray(pixels + pictures(batch, side) / np.float32(20))


def tokens(batch: int, length: int) -> dict[str, NDArray[Any]]:
    ids = np.random.default_rng(0).integers(1000, 30_000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def model_file(name: str) -> Path:
    """Exporting loads PyTorch, so call this in a process that times nothing."""
    if name in MINILM_FILES:
        return Path(hf_hub_download(MINILM, MINILM_FILES[name]))
    if name == "ocr_detector":
        return OCR_DETECTOR
    path = EXPORTS / f"{name}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        # An export that is interrupted must not leave a part of a file under the final name.
        with tempfile.TemporaryDirectory(dir=EXPORTS) as folder:
            draft = Path(folder, path.name)
            _WRITERS[name](draft)
            draft.rename(path)
    return path


def export_seeded(architecture: str, path: Path) -> None:
    """Writes one of torchvision's classifiers with seeded weights."""
    import torch
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.get_model(architecture)
    _imitate_training(module, torch.from_numpy(pictures(4, seed=1)))
    _export_classifier(module, path)


def _export_trained(name: str, path: Path) -> None:
    import timm

    _export_classifier(timm.create_model(name, pretrained=True), path)


def _export_vit(path: Path) -> None:
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model("vit_base_patch16_224")
    _imitate_training(module, torch.from_numpy(pictures(1)))
    _export_classifier(module, path)


def _export_bert(path: Path) -> None:
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = BertModel(BertConfig())

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.bert(*inputs).last_hidden_state

    torch.manual_seed(0)
    module = Encoder()
    example = tokens(2, 9)
    # With nothing hidden in the example, the trace could leave the mask out.
    example["attention_mask"][0, -1] = 0
    _imitate_training(module, *map(torch.from_numpy, example.values()))
    _export(module, example, "last_hidden_state", {0: "batch", 1: "length"}, path)


def _imitate_training(module: Any, *example: Any) -> None:
    """Gives norms and biases other values than ones and zeros, and batch norms the statistics of
    the example, so that every layer's activations have an ordinary size."""
    import torch

    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.squeeze().ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        module.eval()
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                # Centred on a ReLU's corner, every layer would magnify rounding errors.
                layer.bias.add_(1)
                layer.momentum = 1.0
                layer.train()
        module(*example)


def _export_classifier(module: Any, path: Path) -> None:
    _export(module, {"pixels": pictures(1)}, "logits", {0: "batch"}, path)


def _export(
    module: Any, example: dict[str, NDArray[Any]], result: str, axes: dict[int, str], path: Path
) -> None:
    import torch

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=[result],
            dynamic_axes=dict.fromkeys([*example, result], axes),
            dynamo=False,
            opset_version=17,
        )


def _quantise(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    class Calibration:
        def __init__(self) -> None:
            self.left = [{"pixels": pictures(1, seed=seed)} for seed in range(1, 9)]

        def get_next(self) -> dict[str, NDArray[np.float32]] | None:
            return self.left.pop() if self.left else None

    prepared = path.with_name("prepared.onnx")
    quantization.quant_pre_process(source, prepared)
    quantization.quantize_static(
        prepared,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        weight_type=quantization.QuantType.QInt8,
        activation_type=quantization.QuantType.QUInt8,
    )


_WRITERS: dict[str, Callable[[Path], None]] = {
    "resnet18": lambda path: _export_trained("resnet18.a1_in1k", path),
    "resnet50": lambda path: _export_trained("resnet50.a1_in1k", path),
    "resnet50_qdq": lambda path: _quantise(model_file("resnet50"), path),
    "mobilenet_v2": lambda path: export_seeded("mobilenet_v2", path),
    "mobilenet_v3": lambda path: export_seeded("mobilenet_v3_large", path),
    "convnext": lambda path: export_seeded("convnext_tiny", path),
    "vit": _export_vit,
    "bert": _export_bert,
}
