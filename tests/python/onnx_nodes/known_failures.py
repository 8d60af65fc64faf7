"""The cases in which ONNX's answer is not Tenside's, and why. Each must go on failing."""

KNOWN_FAILURES = {}
