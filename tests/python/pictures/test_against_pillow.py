"""Every kind of file decodes and resizes to the pixels that Pillow gives."""

import numpy as np
import pytest
import tenside as ts
from pictures.picture_files import photographs, picture_files, upright
from tiny_files import centred, resized_size

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("ignore:Palette images")]


@pytest.fixture
def s(server):
    with ts.connect(server.address) as client, client.session() as session:
        yield session


@pytest.fixture(scope="module")
def files():
    """Each file's name, bytes, allowed difference, and Pillow's picture."""
    return [(*entry, upright(entry[1])) for entry in picture_files() + photographs()]


def differs(got, want, allowed):
    return got.shape != want.shape or np.abs(got.astype(int) - want).max() > allowed


def test_every_file_decodes_to_pillows_pixels(s, files):
    decode = s.program(lambda file: ts.decode_image(file))
    wrong = [
        name
        for name, file, allowed, picture in files
        if differs(decode(file), np.asarray(picture), allowed)
    ]
    assert wrong == [] and len(files) > 300


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("size", "fit", "resize_to"),
    [
        ((24, 37), "stretch", ()),
        ((31, 20), "crop", ()),
        ((28, 28), "crop", (32,)),
        ((28, 28), "crop", (23, 35)),
        ((41, 50), "letterbox", ()),
    ],
)
def test_a_batch_is_resized_as_pillow_resizes(s, files, size, fit, resize_to, filter):
    from PIL import Image

    options = dict(fit=fit, resize_to=resize_to or None, filter=filter, fill=114)
    got = ts.decode_images([file for _, file, _, _ in files], size, **options)
    assert got.sizes.numpy().tolist() == [[each.height, each.width] for *_, each in files]
    wrong = []
    for (name, _, allowed, picture), fitted in zip(files, got.pixels.numpy(), strict=True):
        height, width = resized_size(picture.size[::-1], size, fit, resize_to)
        resized = picture.resize((width, height), Image.Resampling[filter.upper()])
        if differs(fitted, centred(np.asarray(resized), size, 114), allowed):
            wrong.append(name)
    assert wrong == []
