"""Classifies a picture with ResNet-18, from its u8 pixels on, as one stored program.

    python examples/classify_image.py photo.jpg

Needs a running server, huggingface_hub, pillow and safetensors.
"""

import argparse
from collections.abc import Mapping

import numpy as np
import tenside as ts
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image

MODEL = "timm/resnet18.a1_in1k"
# What the model's configuration says that it was trained for.
SIDE, CROP = 224, 0.95
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def classify(weights: Mapping[str, ts.Tensor], pixels: ts.Tensor) -> tuple[ts.Tensor, ts.Tensor]:
    """The best five probabilities and classes for `[batch, height, width, 3]` pixels."""

    def layer(x: ts.Tensor, conv: str, norm: str, stride: int, padding: int) -> ts.Tensor:
        x = ts.nn.conv2d(x, weights[f"{conv}.weight"], stride=stride, padding=padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, weight, bias = (weights[f"{norm}.{part}"] for part in parts)
        return ts.nn.batch_norm(x, mean, variance, weight, bias)

    def block(x: ts.Tensor, name: str, stride: int) -> ts.Tensor:
        y = ts.nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1", stride, 1))
        y = layer(y, f"{name}.conv2", f"{name}.bn2", 1, 1)
        if stride > 1:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, 0)
        return ts.nn.relu(x + y)

    x = ts.permute_dims(pixels, (0, 3, 1, 2)).astype("f32")
    x = ts.nn.interpolate(x, size=(SIDE, SIDE), mode="bicubic", antialias=True)
    x = (ts.clip(x, 0, 255) / 255 - MEAN) / STD
    x = ts.nn.max_pool2d(ts.nn.relu(layer(x, "conv1", "bn1", 2, 3)), 3, stride=2, padding=1)
    for stage in range(1, 5):
        x = block(block(x, f"layer{stage}.0", min(stage, 2)), f"layer{stage}.1", 1)
    logits = ts.nn.linear(ts.mean(x, axis=(2, 3)), weights["fc.weight"], weights["fc.bias"])
    return ts.top_k(ts.nn.softmax(logits, dim=-1), 5)


def store(session: ts.Session) -> ts.Program:
    weights = session.upload_file(hf_hub_download(MODEL, "model.safetensors"), prefix="resnet/")
    return session.program(lambda pixels: classify(weights, pixels), name="resnet/classify")


def middle_of(image: Image.Image) -> NDArray[np.uint8]:
    """A batch of one square."""
    side = round(min(image.size) * CROP)
    left, top = ((length - side) // 2 for length in image.size)
    return np.asarray(image.convert("RGB"))[None, top : top + side, left : left + side]


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Shows a picture's five likeliest ImageNet classes."
    )
    parser.add_argument("picture")
    parser.add_argument("--server")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    with ts.connect(arguments.server) as client, client.session(device=arguments.device) as session:
        probabilities, classes = store(session)(middle_of(Image.open(arguments.picture)))
    for probability, number in zip(probabilities[0], classes[0], strict=True):
        print(f"{probability:.3f}  class {number}")


if __name__ == "__main__":
    main()
