"""The guide's job runs as it is written, and ranks as PyTorch and NumPy do."""

import json

import pytest
from commands import Commands
from pages import blocks, follow, serve_flags

pytestmark = pytest.mark.ci

PAGE = "docs/getting-started.md"

# It runs after the guide, and sees its names.
AGAINST_PYTORCH = """
import torch, transformers

model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
tokenizer.no_padding()
assert tokenizer.encode("forgot my password").ids == [101, 9471, 2026, 20786, 102]

def unit_tokens(text):
    with torch.no_grad():
        hidden = model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0].numpy()
    return hidden / np.linalg.norm(hidden, axis=1, keepdims=True)

question = "How long does a refund take?"
words = np.pad(tokenizer.encode(question).ids, (0, 9))
with ts.connect() as client, client.session() as s:
    for team, keys in {BILLING: [12, 13], SUPPORT: [20, 21], 3: []}.items():
        products = {key: unit_tokens(question) @ unit_tokens(passages[key][1]).T for key in keys}
        want = {key: product.max(axis=1).mean() for key, product in products.items()}
        ranked = sorted(want, key=want.get, reverse=True)
        got_keys, got_scores = s.get_program("shared/search")(words, team)
        assert got_keys.tolist() == (ranked or [-1, -1])
        np.testing.assert_allclose(got_scores[: len(keys)], [want[k] for k in ranked], rtol=1e-4)
"""


def test_the_job_runs_and_comes_back_after_a_restart(start, tmp_path):
    output = follow(PAGE, start().server, tmp_path, then=AGAINST_PYTORCH)
    answer, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "outputs"'))
    assert answer["outputs"]["keys"]["intValues"] == ["20", "21"]

    listen, _, *flags = serve_flags(blocks(PAGE, "shell")[-1][1])
    assert listen == "--listen"
    restarted = start(*flags, listen=[f"unix://{tmp_path}/s"], cwd=tmp_path)
    [call] = [text for _, text in blocks(PAGE, "sh") if text.startswith("tenside run")]
    request = "\n".join(call.splitlines()[1:-1])
    again = Commands(restarted, restarted.server.address).text("run", "-", input=request)
    assert json.loads(again)["outputs"]["keys"] == answer["outputs"]["keys"]
