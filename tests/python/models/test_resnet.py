"""ResNet-18 on the server, from u8 pixels, gives PyTorch's five best classes."""

import numpy as np
import pytest

pytestmark = pytest.mark.ci


@pytest.fixture
def photograph():
    from matplotlib import cbook

    return cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def pytorch_best(pixels):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = model.pretrained_cfg
    mean, std = (torch.tensor(config[key]).reshape(3, 1, 1) for key in ("mean", "std"))
    x = torch.tensor(pixels.copy()).permute(0, 3, 1, 2).float()
    x = torch.nn.functional.interpolate(x, config["input_size"][1:], mode="bicubic", antialias=True)
    with torch.no_grad():
        best = model((x.clamp(0, 255) / 255 - mean) / std).softmax(-1).topk(5)
    return best.values.numpy(), best.indices.numpy()


def test_pictures_of_several_sizes_match_pytorch(s, photograph):
    from PIL import Image

    from examples import classify_image

    program, square = classify_image.store(s), classify_image.middle_of(Image.open(photograph))
    for pixels in (square, square[:, :171, 100:333], np.concatenate([square, square[:, ::-1]])):
        (probabilities, classes), wanted = program(pixels), pytorch_best(pixels)
        np.testing.assert_array_equal(classes, wanted[1])
        np.testing.assert_allclose(probabilities, wanted[0], rtol=1e-3)


def test_the_script_prints_those_classes(run_example, photograph, server, device):
    from PIL import Image

    from examples import classify_image

    output = run_example(
        "classify_image.py", photograph, "--server", server.address, "--device", device
    )
    _, [wanted] = pytorch_best(classify_image.middle_of(Image.open(photograph)))
    assert [int(line.split()[-1]) for line in output.splitlines()] == wanted.tolist()
