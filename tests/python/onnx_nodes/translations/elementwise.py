"""Elementwise ops and conversions."""

import functools

import numpy as np
from onnx_nodes.builder import name_of, needs, translates

UNARY = {
    **{op: op.lower() for op in ["Abs", "Ceil", "Cos", "Erf", "Exp", "Expm1", "Floor", "IsNaN"]},
    **{op: op.lower() for op in ["Log", "Log1p", "Reciprocal", "Relu", "Round", "Sigmoid"]},
    **{op: op.lower() for op in ["Sign", "Sin", "Sqrt", "Tanh"]},
    "Identity": "copy",
    "Neg": "negative",
    "Not": "logical_not",
}
BINARY = {
    **{op: op.lower() for op in ["Add", "Equal", "Greater", "Less"]},
    **{op: f"logical_{op.lower()}" for op in ["And", "Or", "Xor"]},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Sub": "subtract",
    "Sum": "add",
}


@translates(*UNARY)
def unary(g, x):
    return g.step(UNARY[g.op_type], input=x)


@translates(*BINARY)
def binary(g, *operands):
    return functools.reduce(lambda a, b: g.step(BINARY[g.op_type], a=a, b=b), operands)


@translates("Mean")
def mean(g, *operands):
    return g.mean(input=g.stack(inputs=operands), axes=[0])


@translates("Div")
def divide(g, a, b):
    if not a.is_integer:
        return g.divide(a=a, b=b)
    size = g.floor_divide(a=g.abs(input=a), b=g.abs(input=b))
    return g.multiply(a=size, b=g.multiply(a=g.sign(input=a), b=g.sign(input=b)))


@translates("Mod")
def modulo(g, a, b, fmod=0):
    needs(not fmod, "C's remainder, which has the dividend's sign")
    return g.remainder(a=a, b=b)


@translates("Pow")
def power(g, a, b):
    if a.dtype == b.dtype:
        return g.pow(a=a, b=b)
    wide = g.pow(a=g.to_dtype(input=a, dtype="f64"), b=g.to_dtype(input=b, dtype="f64"))
    return g.to_dtype(input=wide, like=a)


@translates("Where")
def where(g, condition, a, b):
    return g.where(condition=condition, a=a, b=b)


@translates("Clip")
def clip(g, x, low=None, high=None):
    return g.clip(input=x, min=low, max=high)


@translates("IsInf")
def is_infinite(g, x, detect_negative=1, detect_positive=1):
    wanted = [-np.inf] * detect_negative + [np.inf] * detect_positive
    return g.logical_or(a=g.equal(a=x, b_value=wanted[0]), b=g.equal(a=x, b_value=wanted[-1]))


@translates("LeakyRelu")
def leaky_relu(g, x, alpha=None):
    return g.leaky_relu(input=x, negative_slope=alpha)


@translates("PRelu")
def prelu(g, x, slope):
    return g.where(condition=g.less(a=x, b_value=0), a=g.multiply(a=x, b=slope), b=x)


@translates("Elu")
def elu(g, x, alpha=None):
    return g.elu(input=x, alpha=alpha)


@translates("Selu")
def selu(g, x, alpha=1.6732632423543772, gamma=1.0507009873554805):
    return g.multiply(a=g.elu(input=x, alpha=alpha), b_value=gamma)


@translates("Gelu")
def gelu(g, x, approximate="none"):
    return g.gelu(input=x, approximate=approximate == "tanh")


@translates("Swish")
def swish(g, x, alpha=1.0):
    return g.divide(a=g.silu(input=g.multiply(a=x, b_value=alpha)), b_value=alpha)


@translates("HardSigmoid")
def hard_sigmoid(g, x, alpha=0.2, beta=0.5):
    line = g.add(a=g.multiply(a=x, b_value=alpha), b_value=beta)
    return g.clip(input=line, min_value=0, max_value=1)


def dtype_of(number):
    from onnx import helper

    return name_of(helper.tensor_dtype_to_np_dtype(number))


def convert(g, x, dtype, saturate):
    needs(dtype != "f4e2m1fn" or x.shape[-1] % 2 == 0, "4-bit floats in rows of odd length")
    return g.to_dtype(input=x, dtype=dtype, saturate=bool(saturate) and dtype.startswith("f8"))


@translates("Cast")
def cast(g, x, to, saturate=1, round_mode=None):
    return convert(g, x, dtype_of(to), saturate)


@translates("CastLike")
def cast_like(g, x, like, saturate=1):
    return convert(g, x, like.dtype, saturate)


@translates("BitCast")
def bitcast(g, x, to):
    return g.bitcast(input=x, dtype=dtype_of(to))
