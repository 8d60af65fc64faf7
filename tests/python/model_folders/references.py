"""Compares a folder's program with sentence-transformers and transformers."""

import io
import warnings

import numpy as np


def reference_embeddings(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=8, **options)


def reference_scores(folder, query, texts):
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    return model.predict([(query, text) for text in texts], batch_size=8)


def reference_pixels(folder, files):
    """From transformers' processors that use Pillow."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    return processor(pictures, return_tensors="pt")["pixel_values"]


def assert_same_vectors(got, wanted):
    assert got.shape == wanted.shape
    lengths = [np.linalg.norm(each.astype(np.float64), axis=1) for each in (got, wanted)]
    cosines = (got.astype(np.float64) * wanted).sum(1) / (lengths[0] * lengths[1])
    print(f"least cosine {cosines.min():.10f}, greatest difference {abs(got - wanted).max():.1e}")
    assert cosines.min() >= 0.9999, np.flatnonzero(cosines < 0.9999)
    np.testing.assert_allclose(*lengths, rtol=1e-4)


def assert_same_logits(got, wanted):
    assert got.shape == wanted.shape
    print(f"greatest difference {abs(got - wanted).max():.1e}")
    np.testing.assert_allclose(got, wanted, atol=1e-3, rtol=0)


def export(model, path, example, output, axes):
    """`example` has the inputs by name, and `axes` names those of theirs that vary."""
    import torch

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[output]

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ByPosition().eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=[output],
            dynamic_axes=dict.fromkeys(example, axes),
            dynamo=False,
            opset_version=17,
        )
