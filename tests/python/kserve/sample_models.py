"""Small models, and what they should answer."""

import numpy as np
from imports import onnx_files
from kserve.protocol import declared
from model_folders import tiny_folders
from wire import step

WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) - 5
BIAS = np.array([1, -2, 3], np.float32)
# Whole numbers, so that every order of a sum gives the same bits.
FEATURES = np.arange(8, dtype=np.float32).reshape(2, 4)
LOGITS = FEATURES @ WEIGHT + BIAS


def model_flags(folder):
    """Writes four models, and gives the flags that import them."""
    weights = [onnx_files.tensor("w", WEIGHT), onnx_files.tensor("b", BIAS)]
    onnx_files.write(folder / "linear.onnx", onnx_files.linear(*weights, width=4))
    tiny_folders.embedder(folder / "embed")
    tiny_folders.encoder(folder / "rerank", labels=1)
    settings = tiny_folders.embedder(folder / "prompted") / "config_sentence_transformers.json"
    tiny_folders.update(settings, prompts={"query": "a "})
    folders = [f"--model={name}={folder / name}" for name in ["embed", "prompted", "rerank"]]
    return [f"--model=linear={folder}/linear.onnx", *folders]


def register(caller, model, steps, results, **parameters):
    """Stores a program as a model, and gives its version. A parameter has a type, or None."""
    types = {name: own for name, own in parameters.items() if own}
    fields = dict(steps=steps, results=results, parameters=list(parameters), parameter_types=types)
    return caller.call("RegisterProgram", name=f"shared/{model}", **fields).program.version


def register_programs(caller):
    register(caller, "echo", [], ["x"], x=None)
    register(caller, "texts", [], ["x"], x=declared("string", "n"))
    steps = [step("multiply", "scaled", a="x", b="by"), step("negative", "negated", input="x")]
    types = dict(x=declared("f32", "n"), by=declared("f32"))
    register(caller, "team/scale", steps, ["scaled", "negated"], **types)
