"""The detector example takes a JPEG file to the boxes that Pillow and PyTorch find."""

import numpy as np
import pytest

pytestmark = pytest.mark.verify


def pytorch_detections(path):
    """Rows of a score, a box and a label, by falling score."""
    import torch
    from PIL import Image, ImageOps
    from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image
    from transformers import DetrForObjectDetection

    from examples import detect_objects as example

    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    scale = example.SIDE / max(picture.size)
    small = picture.resize([round(side * scale) for side in picture.size], Image.BILINEAR)
    corner = tuple((example.SIDE - side) // 2 for side in small.size)
    canvas = Image.new("RGB", (example.SIDE, example.SIDE), (example.GREY,) * 3)
    canvas.paste(small, corner)
    x = (np.asarray(canvas, np.float32).transpose(2, 0, 1) / 255 - example.MEAN) / example.STD

    model = DetrForObjectDetection.from_pretrained(example.MODEL).eval()
    with torch.no_grad():
        found = model(torch.from_numpy(x[None]))
    scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)
    on_canvas = box_convert(found.pred_boxes[0], "cxcywh", "xyxy") * example.SIDE
    boxes = clip_boxes_to_image((on_canvas - torch.tensor(corner * 2)) / scale, picture.size[::-1])
    kept = batched_nms(boxes, scores, classes, example.MAX_OVERLAP)
    return [
        (scores[row].item(), boxes[row].tolist(), model.config.id2label[classes[row].item()])
        for row in kept
        if scores[row] > example.MIN_SCORE
    ]


def test_the_script_prints_pytorchs_boxes_even_for_a_photo_on_its_side(
    run_example, alone, tmp_path
):
    from matplotlib import cbook
    from PIL import Image

    upright = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = tmp_path / "turned.jpg"
    Image.open(upright).rotate(90, expand=True).save(on_its_side, exif=exif, quality=95)
    for path in (upright, on_its_side):
        output = run_example("detect_objects.py", path, "--server", alone.server.address)
        wanted = pytorch_detections(path)
        assert "person" in [label for _, _, label in wanted]
        for line, (score, box, label) in zip(output.splitlines(), wanted, strict=True):
            *numbers, name = line.split(maxsplit=5)
            assert name == label
            assert float(numbers[0]) == pytest.approx(score, abs=0.01)
            assert list(map(float, numbers[1:])) == pytest.approx(box, abs=1)
