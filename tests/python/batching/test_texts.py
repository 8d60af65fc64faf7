"""Calls of text models share a batch, whatever the number and the lengths of their texts."""

import numpy as np
import pytest
import tenside as ts
from model_folders import tiny_folders as tiny
from tiny_files import WORDS
from wire import decode, strings


def texts(seed):
    rng = np.random.default_rng(seed)
    return strings([" ".join(rng.choice(WORDS, rng.integers(14))) for _ in range(1 + seed % 3)])


CALLS = [{"inputs": {"texts": texts(seed)}} for seed in range(24)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "folder"


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_each_call_gets_the_bits_that_it_gets_alone(served, folder, model_type):
    tiny.add_modules(tiny.encoder(folder, model_type), tiny.POOLINGS, normalize=True)
    served.s.import_model(folder, name="shared/m")
    assert served.verdict() == "yes"
    odd = [strings("a single text"), strings([]), strings(["a b c " * 1000])]
    responses = served.assert_as_alone(CALLS + [{"inputs": {"texts": x}} for x in odd])
    counts = [response.outputs["embeddings"].shape[0] for response in responses]
    assert counts == [1, 2, 3] * 8 + [1, 0, 1]


def test_a_prompt_and_a_query_stay_with_their_call(served, folder, tmp_path):
    prompts = {"one": "the ferry ", "two": "six at "}
    tiny.update(tiny.embedder(folder) / "config_sentence_transformers.json", prompts=prompts)
    served.s.import_model(folder, name="shared/m")
    served.s.import_model(tiny.encoder(tmp_path / "ranker", labels=1), name="shared/rank")
    calls = [{"inputs": {"texts": texts(0), "prompt_name": x}} for x in prompts]
    calls += [CALLS[0]]
    for query in ["the ferry", "ferry the"]:
        calls.append({"program": "shared/rank", "inputs": {"texts": texts(0), "query": query}})
    responses = served.assert_as_alone(calls * 8)
    assert len({response.SerializeToString() for response in responses}) == len(calls)
    served.assert_as_alone(calls[3:] * 8)


def test_an_error_has_the_index_of_the_text_in_its_own_call(served, folder):
    served.s.import_model(tiny.embedder(folder), name="shared/m")
    bad = [strings(["a", b"\xff"]), strings([["a"]]), np.zeros(1, np.float32)]
    calls = CALLS[:12] + [{"inputs": {"texts": x}} for x in bad] + CALLS[12:]
    alone = [served.together([call])[0] for call in calls]
    assert [failure[0] for failure in alone[12:15]] == [
        "INVALID_DATA",
        "INVALID_SHAPE",
        "INVALID_DTYPE",
    ]
    assert "item 1" in alone[12][1]
    for _ in served.until_batched(len(calls)):
        assert served.together(calls) == alone
        served.together(CALLS)


def test_the_steps_after_the_network_run_on_each_calls_own_arguments(served, folder):
    embed = served.s.import_model(tiny.embedder(folder), name="shared/m")
    table = np.random.default_rng(0).standard_normal((300, 20), np.float32)
    docs = served.s.upload(table, name="shared/docs")

    def search(texts, factor):
        return ts.top_k(embed(texts=texts)["embeddings"] @ docs.T * factor, 5)

    served.s.program(search, name="shared/p", types={"factor": "f32[]"})
    assert served.verdict("shared/p") == "yes"
    calls = [{"texts": texts(seed), "factor": np.float32(seed)} for seed in range(24)]
    served.assert_as_alone([{"program": "shared/p", "inputs": inputs} for inputs in calls])

    served.s.program(lambda x: ts.mean(embed(texts=x)["embeddings"], axis=0), name="shared/p")
    assert served.verdict("shared/p").endswith("it mixes rows")


def test_a_kept_result_has_storage_for_its_own_rows_alone(served, folder):
    served.s.import_model(tiny.encoder(folder), name="shared/m")
    wanted = [decode(x.outputs["embeddings"]) for x in served.assert_as_alone(CALLS)]
    with served.caller.session() as session:
        calls = [{**call, "caller": session, "keep": {"embeddings": ""}} for call in CALLS]
        for _ in served.until_batched(len(calls)):
            for response, own in zip(served.together(calls), wanted, strict=True):
                handle = response.tensors["embeddings"]
                assert handle.storage_bytes == own.nbytes
                assert session.download(handle.name).tobytes() == own.tobytes()


def test_a_network_whose_bits_depend_on_the_group_is_not_batched(served, folder, tmp_path):
    served.s.import_model(tiny.encoder(folder), name="shared/m", dtype="f16")
    assert served.verdict().endswith("its bits could change in a batch")
    served.assert_as_alone(CALLS, batches=False)

    tiny.add_onnx_encoder(folder)
    (folder / "model.safetensors").unlink()
    served.s.import_model(folder, name="shared/m")
    assert "ONNX file" in served.verdict()
    served.assert_as_alone(CALLS, batches=False)


@pytest.mark.ci
def test_on_a_gpu_texts_are_batched_if_the_model_opts_in(serving, on_lavapipe, folder):
    served = serving("--device=wgpu:0", start=on_lavapipe)
    served.s.import_model(tiny.encoder(folder), name="shared/m", batch_on_gpu=True)
    assert served.verdict() == "yes"
    for _ in served.until_batched(6):
        for response, call in zip(served.together(CALLS[:6]), CALLS, strict=False):
            wanted = tiny.means(folder, [text.decode() for text in call["inputs"]["texts"]])
            np.testing.assert_allclose(decode(response.outputs["embeddings"]), wanted, atol=1e-4)
