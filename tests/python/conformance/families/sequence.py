"""Attention, rotary embedding and the LSTM cell."""

import numpy as np
from conformance.dtypes import FLOATS, name_of, wide
from conformance.expectations import Close
from conformance.families.unary import sigmoid
from conformance.table import bad_attribute, bad_dtype, bad_program, bad_shape, cases_of


def split_heads(x, heads):
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def pack_heads(x):
    x = x.swapaxes(-2, -3)
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def attention(query, key, value, mask=None, heads=0, causal=False, causal_offset=None, scale=None):
    q, k, v = wide(query), wide(key), wide(value)
    if heads:
        key_heads = k.shape[-1] // (q.shape[-1] // heads)
        q, k, v = split_heads(q, heads), split_heads(k, key_heads), split_heads(v, key_heads)
    k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], axis=-3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + wide(mask)
    if causal:
        i, j = np.indices(scores.shape[-2:])
        offset = k.shape[-2] - q.shape[-2] if causal_offset is None else causal_offset
        scores = np.where(j - i <= offset, scores, -np.inf)
    best = np.max(scores, -1, keepdims=True, initial=-np.inf)
    shares = np.exp(scores - best)
    shares = np.where(best == -np.inf, 0, shares / shares.sum(-1, keepdims=True))
    finish = pack_heads if heads else np.asarray
    return Close(finish(shares @ v), name_of(query), finish(shares @ np.abs(v)))


@cases_of("attention", attention, FLOATS)
def attention_cases(draw):
    def split(queries, keys, size=8, value_size=8, heads=(2, 4), key_heads=(2, 4)):
        return dict(
            query=draw(*heads, queries, size),
            key=draw(*key_heads, keys, size),
            value=draw(*key_heads, keys, value_size),
        )

    def packed(queries, keys, batch=(2,)):
        key, value = draw(*batch, keys, 2 * 5), draw(*batch, keys, 2 * 3)
        return dict(query=draw(*batch, queries, 6 * 5), key=key, value=value, heads=6)

    yield split(5, 5)
    yield split(3, 19, size=17, value_size=35)
    yield split(1, 67, key_heads=(2, 2))
    yield split(5, 7, key_heads=(1, 1))
    yield split(5, 7, heads=(3,), key_heads=(3,))
    yield split(5, 7, heads=(3, 1, 4), key_heads=(2, 2))
    yield from (split(0, 5), split(5, 0), split(5, 5, heads=(0, 4), key_heads=(0, 4)))
    yield from (packed(5, 7), packed(5, 7, batch=()))
    yield dict(packed(5, 7), causal=True, mask=draw.mask(2, 6, 5, 7))
    for scale in [0.0, -0.7, 2.0]:
        yield dict(split(5, 7), scale=scale)
    for queries, keys in [(7, 7), (1, 8), (3, 19), (9, 4)]:
        yield dict(split(queries, keys), causal=True)
    for offset in [0, 3, -2, 2**63 - 1, -(2**63)]:
        yield dict(split(5, 7), causal=True, causal_offset=offset)
    for shape in [(5, 7), (2, 1, 1, 7), (4, 5, 1), (2, 4, 5, 7), (7,), ()]:
        yield dict(split(5, 7, key_heads=(2, 2)), mask=draw.mask(*shape))
        additive = np.where(draw.mask(*shape), draw(*shape), draw.of(-np.inf))
        yield dict(split(5, 7), mask=additive, causal=len(shape) == 2)
    yield dict(split(5, 7), mask=draw.other("f32")(5, 7))
    # Scores that would overflow without the shift by the largest.
    yield dict(query=draw.small(2, 5, 8), key=draw.small(2, 67, 8), value=draw(2, 67, 8), scale=8.0)
    poisoned = split(3, 7)
    poisoned["query"][0, 0, 1, 2] = np.nan
    yield poisoned
    if draw.bulk:
        yield dict(split(301, 613, 40, 24, (1, 4), (1, 2)), causal=True)
        yield split(1, 4099, 64, 64, (4,), (1,))
        # Whole tiles of keys are hidden, the first among them.
        window = np.abs(np.arange(1100) - 7 * np.arange(150)[:, None]) < 20
        yield dict(split(150, 1100, 16, 16, (2,), (2,)), mask=window)

    good = split(5, 7)
    yield bad_shape(**dict(good, key=draw(2, 4, 7, 9)))
    yield bad_shape(**dict(good, value=draw(2, 4, 6, 8)))
    yield bad_shape(**split(5, 7, key_heads=(2, 3)))
    yield bad_shape(**split(5, 7, key_heads=(3, 4)))
    yield bad_shape(**good, mask=draw.mask(5, 6))
    yield bad_shape(**dict(packed(5, 7), heads=4))
    yield bad_shape(query=draw(), key=draw(), value=draw())
    yield bad_dtype(**dict(good, key=draw.mismatched(2, 4, 7, 8)))
    yield bad_dtype(**good, mask=draw.other("i32")(5, 7))
    yield bad_attribute(**dict(packed(5, 7), heads=-1))
    yield bad_program(query=good["query"], key=good["key"])


def rope(input, positions, layout, base=None, frequencies=None):
    x, size = wide(input), input.shape[-1]
    rates = wide(frequencies) if base is None else base ** (-np.arange(0, size, 2) / size)
    pairs, angles = np.arange(len(rates)), positions.astype(float)[..., None] * rates
    interleaved = layout == "ROPE_LAYOUT_INTERLEAVED"
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    wanted, scale = x.copy(), np.abs(x)
    wanted[..., first], wanted[..., second] = turned.real, turned.imag
    scale[..., first] = scale[..., second] = np.abs(turned)
    return Close(wanted, name_of(input), scale)


@cases_of("rope", rope, FLOATS)
def rope_cases(draw):
    for layout in ["ROPE_LAYOUT_HALF_SPLIT", "ROPE_LAYOUT_INTERLEAVED"]:
        usual = dict(layout=layout, base=10_000.0)
        yield dict(usual, input=draw(2, 3, 5, 38), positions=np.arange(5))
        yield dict(usual, input=draw(2, 5, 3, 8), positions=draw.indices(99, 2, 5, 1, dtype="i32"))
        yield dict(usual, input=draw(5, 8), positions=draw.indices(200, 5, dtype="u8"))
        yield dict(usual, input=draw(5, 8), positions=draw(5), base=3.0)
        yield dict(usual, input=draw(2), positions=np.array(7))
        yield dict(usual, input=draw(0, 8), positions=np.arange(0))
        # Late in a long context, an angle held in f32 or narrower would be far off.
        yield dict(usual, input=draw(5, 64), positions=np.arange(3000, 3005))
        for count, dtype in [(19, draw.dtype), (3, "f32"), (0, "f32")]:
            rates = dict(frequencies=draw.other(dtype)(count), layout=layout)
            yield dict(rates, input=draw(3, 5, 38), positions=np.arange(5))
        yield dict(input=draw(5, 7), positions=np.arange(5), frequencies=draw(3), layout=layout)
        if draw.bulk:
            yield dict(usual, input=draw(2 * draw.bulk, 523, 66), positions=np.arange(523))
    good = dict(usual, input=draw(5, 8), positions=np.arange(5))
    yield bad_shape(**dict(good, input=draw(5, 7)))
    yield bad_shape(**dict(good, positions=np.arange(4)))
    yield bad_shape(**dict(good, positions=np.zeros((2, 5), int)))
    yield bad_shape(**dict(good, base=None, frequencies=draw(5)))
    yield bad_shape(**dict(good, input=draw(), positions=np.array(0)))
    yield bad_dtype(**dict(good, positions=draw.mask(5)))
    yield bad_attribute(**dict(good, layout=None))
    yield bad_attribute(**dict(good, base=None))
    yield bad_attribute(**dict(good, base=-1.0))


def lstm_cell(gates, cell):
    i, f, g, o = np.split(wide(gates), 4, axis=-1)
    kept, added = sigmoid(f) * wide(cell), sigmoid(i) * np.tanh(g)
    scale, dtype = np.abs(kept) + np.abs(added), name_of(gates)
    hidden = Close(sigmoid(o) * np.tanh(kept + added), dtype, sigmoid(o) * np.tanh(scale))
    return hidden, Close(kept + added, dtype, scale)


@cases_of("lstm_cell", lstm_cell, FLOATS, outputs=2)
def lstm_cell_cases(draw):
    for *batch, size in [(3, 19), (1,), (2, 3, 5), (0, 3), (3, 0), (131 * draw.bulk + 1, 133)]:
        yield dict(gates=draw(*batch, 4 * size), cell=draw(*batch, size))
    yield dict(gates=draw.of(100 * draw.rng.standard_normal((3, 76))), cell=draw(3, 19))
    yield bad_shape(gates=draw(3, 10), cell=draw(3, 2))
    yield bad_shape(gates=draw(3, 8), cell=draw(2, 2))
    yield bad_shape(gates=draw(), cell=draw())
    yield bad_dtype(gates=draw(3, 8), cell=draw.mismatched(3, 2))
