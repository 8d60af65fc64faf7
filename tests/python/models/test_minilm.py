"""all-MiniLM-L6-v2 on the server gives PyTorch's embeddings and NumPy's neighbours."""

import numpy as np
import pytest

pytestmark = pytest.mark.ci

SENTENCES = [
    "A cat sat on the mat.",
    "Hi",
    "Größere Städte haben öfter eine U-Bahn, 東京 zum Beispiel.",
    "The committee met on Tuesday to discuss the budget, which had grown again. " * 12,
    "",
    "A kitten rested on a rug.",
    "Stocks fell sharply after the announcement.",
]


def test_padded_batches_of_several_sizes_match_pytorch(s):
    import torch
    import transformers

    from examples import embed_sentences

    program = embed_sentences.store(s)
    model = transformers.AutoModel.from_pretrained(embed_sentences.MODEL).eval()
    for sentences in (SENTENCES[:1], SENTENCES[:3], SENTENCES, SENTENCES[4:] * 11):
        ids, mask = embed_sentences.tokenize(sentences)
        with torch.no_grad():
            hidden = model(torch.tensor(ids), torch.tensor(mask).long()).last_hidden_state.numpy()
        wanted = np.mean(hidden, axis=1, where=mask[..., None])
        got = program(ids, mask)
        cosines = np.sum(got * wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        print(f"{ids.shape}: least cosine {cosines.min():.7f}")
        np.testing.assert_allclose(np.linalg.norm(got, axis=1), 1, rtol=1e-5)
        assert cosines.min() >= 0.9999


def test_the_script_finds_the_sentence_that_means_the_same(run_example, server, device):
    sentences = [SENTENCES[0], *SENTENCES[-2:]]
    output = run_example(
        "embed_sentences.py", *sentences, "--server", server.address, "--device", device
    )
    itself, alike, unlike = (float(line.split()[0]) for line in output.splitlines())
    assert itself == 1 > alike > unlike + 0.3


def test_the_shell_script_finds_the_words_nearest_to_king(run_example, alone, device):
    lines = run_example("similar_words.sh", alone.server.address, device).splitlines()
    assert lines == [
        "2332 king",
        "5465 kings",
        "3035 queen",
        "3159 prince",
        "2548 royal",
        "2983 kingdom",
    ]
