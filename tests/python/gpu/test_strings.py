"""Strings stay on the CPU in a session whose device is a GPU."""

import pytest
import tenside as ts
from tiny_files import encoded, pixels, png, write_tokenizer

pytestmark = pytest.mark.ci

TEXTS = ["the ferry leaves", "at six"]


@pytest.fixture
def s(on_lavapipe):
    address = on_lavapipe("--max-message-size=64KiB").server.address
    with ts.connect(address) as client, client.session(device="wgpu:0") as session:
        yield session


def test_strings_are_made_on_the_cpu_and_cannot_be_moved(s):
    for texts in (s.upload(TEXTS), ts.asarray(TEXTS), s.upload(TEXTS * 5000)):
        assert (texts.device, texts[[1]].item(), (texts == "at six")[1].item()) == (
            "cpu",
            "at six",
            True,
        )
    with pytest.raises(ts.InvalidArgument, match="strings"):
        texts.to_device("wgpu:0")


def test_tokens_and_pixels_can_go_on_to_the_gpu(s, tmp_path):
    tokenizer, picture = s.import_tokenizer(write_tokenizer(tmp_path)), pixels(3, 4)
    assert tokenizer.decode(tokenizer(TEXTS)["input_ids"]).tolist() == TEXTS

    def totals(texts, file):
        inputs = tokenizer(texts)["input_ids"], ts.decode_image(file)
        return tuple(ts.sum(x.to_device("wgpu:0")) for x in inputs)

    ids, total = s.program(totals)(TEXTS, png(picture), keep={1: None})
    assert (ids, total.item(), total.device) == (encoded(TEXTS)[0].sum(), picture.sum(), "wgpu:0")
