"""Exports a PyTorch module to an ONNX file, for `import_model`."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import pathlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from tenside._errors import InvalidArgument


@contextlib.contextmanager
def exported(module: Any, example: Any, options: Mapping[str, Any]) -> Iterator[pathlib.Path]:
    """Gives a temporary file with the module as it is in evaluation mode."""
    # Whoever has a module has imported PyTorch, which takes seconds.
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise InvalidArgument(
            f"a model is a path or a torch.nn.Module, not a {type(module).__name__}"
        )
    if example is None:
        raise InvalidArgument("a torch module needs `example`, the arguments of one call")
    keywords = dict(example) if isinstance(example, Mapping) else {}
    positional = () if isinstance(example, Mapping) else example
    if not isinstance(positional, tuple | list):
        positional = (positional,)
    call = inspect.signature(module.forward).bind(*positional, **keywords)
    options = {**_default_options(torch, call, options), **options}
    modes = {each: each.training for each in module.modules()}
    with tempfile.TemporaryDirectory(prefix="tenside-") as folder:
        path = pathlib.Path(folder) / "model.onnx"
        try:
            module.eval()
            torch.onnx.export(module, tuple(positional), str(path), kwargs=keywords, **options)
        finally:
            for each, is_training in modes.items():
                each.training = is_training
        yield path


def _default_options(
    torch: Any, call: inspect.BoundArguments, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Names the inputs as `forward` does, and lets their sizes vary."""
    # PyTorch's newer exporter needs onnxscript.
    uses_dynamo = given.get("dynamo", importlib.util.find_spec("onnxscript") is not None)
    options: dict[str, Any] = {"dynamo": uses_dynamo, "verbose": False}
    tensors = call.arguments
    is_flat = all(isinstance(value, torch.Tensor) for value in tensors.values())
    if not is_flat or not given.keys().isdisjoint(("dynamic_axes", "dynamic_shapes")):
        return options
    if uses_dynamo:
        options["dynamic_shapes"] = {
            name: dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
            for name, tensor in tensors.items()
        }
        return options
    # The older exporter cannot tell which axes the module fixes, so only the first may vary.
    names = list(given.get("input_names", tensors))
    options["input_names"] = names
    options["dynamic_axes"] = {
        name: {0: f"{name}_batch"}
        for name, tensor in zip(names, tensors.values(), strict=False)
        if tensor.ndim
    }
    if "output_names" not in given:
        options["output_names"] = ["output"]
    return options
