"""Published tokenizers give the ids and the texts that Hugging Face's `tokenizers` gives.

The two have different versions of Unicode's tables. So an NFKC normalizer differs on 171 recent
characters, such as U+32FF, and SmolLM2's digit splitter on 323 rare numerals.
"""

import pytest
import tenside as ts
from text.sample_texts import PAIRS, TEXTS

pytestmark = pytest.mark.ci

# WordPiece, byte-level BPE with and without special tokens, and Unigram.
REPOSITORIES = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
]


@pytest.fixture(scope="module", params=REPOSITORIES)
def both(request, server):
    """Tenside's tokenizer, and the reference."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download(request.param, "tokenizer.json")
    reference = Tokenizer.from_file(path)
    reference.no_padding()
    with ts.connect(server.address) as client, client.session() as s:
        yield s.import_tokenizer(path), reference


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("max_length", [None, 16, 33])
@pytest.mark.parametrize("paired", [False, True])
def test_the_ids_are_the_same(both, paired, max_length, special):
    tokenizer, reference = both
    reference.no_truncation()
    if max_length:
        reference.enable_truncation(max_length)
    items = [tuple(pair) for pair in PAIRS] if paired else [(text,) for text in TEXTS]
    if paired and max_length:
        # The reference also builds every pairing of what it cuts off, which takes quadratic time.
        items = [pair for pair in items if len(pair[0]) * len(pair[1]) < 5_000_000]
    got = tokenizer(*zip(*items, strict=True), max_length=max_length, add_special_tokens=special)
    for row, item in enumerate(items):
        want = reference.encode(*item, add_special_tokens=special)
        mask = got["attention_mask"][row] == 1
        found = [got[name][row][mask].tolist() for name in ("input_ids", "token_type_ids")]
        assert found == [want.ids, want.type_ids], repr(item)[:200]


@pytest.mark.parametrize("skip", [True, False])
def test_the_decoded_texts_are_the_same(both, skip):
    tokenizer, reference = both
    reference.no_truncation()
    for text in TEXTS:
        ids = reference.encode(text).ids
        want = reference.decode(ids, skip_special_tokens=skip)
        assert tokenizer.decode(ids, skip_special_tokens=skip).item() == want, repr(text)[:200]
