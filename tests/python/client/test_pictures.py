"""A letterbox and a centre crop are traced once, and are right for any picture."""

import numpy as np
import tenside as ts
from client.checks import assert_same, normal

SIDE = 32
SIZES = [
    *((height, width) for height in (1, 7, 31, 32, 33, 100) for width in (1, 7, 31, 32, 33, 100)),
    *[(480, 640), (641, 479), (64, 5), (64, 7), (2, 301)],
]


def resized(picture, height, width):
    """Bilinear resampling, with pixel centres at halves."""
    for axis, new in [(1, height), (2, width)]:
        old = picture.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        weights = np.maximum(1 - abs(np.clip(centres, 0, old - 1)[:, None] - np.arange(old)), 0)
        picture = np.moveaxis(np.moveaxis(picture, axis, -1) @ weights.T, -1, axis)
    return np.float32(picture)


def letterbox(picture):
    height, width = picture.shape[-2:]
    scale = ts.minimum(SIDE / height, SIDE / width)
    height, width = (ts.maximum(round(side * scale), 1) for side in (height, width))
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    fitted = ts.nn.interpolate(picture, (height, width), mode="bilinear")
    borders = (left, SIDE - width - left, top, SIDE - height - top)
    return ts.nn.pad(fitted, borders, value=0.5), scale


def centre_crop(picture):
    _, height, width = picture.shape
    short = ts.minimum(height, width)
    height, width = 36 * height // short, 36 * width // short
    picture = ts.nn.interpolate(picture, (height, width), mode="bilinear")
    top, left = round((height - SIDE) / 2), round((width - SIDE) / 2)
    return picture[:, top : top + SIDE, left : left + SIDE]


def test_a_letterbox(s, runs):
    program = s.program(letterbox)
    for size in SIZES:
        picture = normal(3, *size)
        scale = SIDE / max(size)
        height, width = (max(round(side * scale), 1) for side in size)
        top, left = (SIDE - height) // 2, (SIDE - width) // 2
        want = np.full((3, SIDE, SIDE), 0.5, np.float32)
        want[:, top : top + height, left : left + width] = resized(picture, height, width)
        assert_same(program(picture), [want, np.float64(scale)])
    assert len(runs) == len(SIZES)
    assert_same(letterbox(s.upload(picture))[0], want)


def test_a_centre_crop(s, runs):
    program = s.program(centre_crop, types={"picture": "f32[3, height, width]"})
    for size in SIZES:
        picture = normal(3, *size)
        height, width = (int(36 * side / min(size)) for side in size)
        top, left = (round((side - SIDE) / 2) for side in (height, width))
        want = resized(picture, height, width)[:, top:, left:][:, :SIDE, :SIDE]
        assert_same(program(picture), want)
    assert len(runs) == len(SIZES)
    assert_same(centre_crop(s.upload(picture)), want)
