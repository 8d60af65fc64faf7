"""The guide's job runs as it is written, and ranks as PyTorch does."""

import json
import subprocess

import pytest
from pages import blocks, follow, serve_flags

pytestmark = pytest.mark.ci

PAGE = "docs/getting-started.md"

# It runs after the guide, and sees its names.
AGAINST_PYTORCH = """
import numpy as np, torch, transformers

model = transformers.AutoModelForSequenceClassification.from_pretrained("marco").eval()
tokenizer = transformers.AutoTokenizer.from_pretrained("marco")
texts = {key: text for key, _, text in passages}
texts[11] = "You now get your money back in a single day."

def score(text):
    with torch.no_grad():
        return model(**tokenizer(question, text, return_tensors="pt")).logits.item()

question = "How long does a refund take?"
with ts.connect() as client:
    for team, keys in {BILLING: [11, 12], SUPPORT: [20, 21], 3: []}.items():
        got = client.get_program("shared/ask")(question, team)
        wanted = sorted((texts[key] for key in keys), key=score, reverse=True)
        assert got["texts"].tolist() == wanted
        np.testing.assert_allclose(got["scores"], [score(text) for text in wanted], atol=1e-3)
"""


def test_the_job_runs_and_comes_back_after_a_restart(start, tmp_path):
    first = start(f"--store={tmp_path}/tenside-store").server
    output = follow(PAGE, first, tmp_path, then=AGAINST_PYTORCH)
    answer, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "outputs"'))
    assert answer["outputs"]["texts"]["stringValues"] == [
        "Reset your password from the sign-in page.",
        "To get your money back, open a ticket.",
    ]

    first.process.kill()
    first.process.wait()
    listen, _, *flags = serve_flags(blocks(PAGE, "shell")[-1][1])
    assert listen == "--listen"
    restarted = start(*flags, listen=[f"unix://{tmp_path}/s"], cwd=tmp_path).server
    [call] = [text for _, text in blocks(PAGE, "sh") if text.startswith("grpcurl")]
    call = call.replace("127.0.0.1:50051", restarted.address)
    again = subprocess.check_output(call, shell=True, text=True, timeout=60)
    assert json.loads(again)["outputs"] == answer["outputs"]
