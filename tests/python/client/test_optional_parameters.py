"""A model's optional parameters go by keyword, in a call and in a trace."""

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, refused
from model_folders.tiny_folders import add_modules, encoder, update


@pytest.fixture
def embed(s, tmp_path):
    settings = add_modules(encoder(tmp_path)) / "config_sentence_transformers.json"
    update(settings, prompts={"query": "a "})
    return s.import_model(tmp_path, "embed")


def test_they_are_in_the_signature(embed):
    assert (embed.parameters, embed.optional_parameters) == (("texts",), ("prompt_name",))
    assert embed.types == {"texts": "string[batch]", "prompt_name": "string[]"}
    assert "(texts: string[batch], prompt_name: string[] = None)" in repr(embed)
    with refused(ts.InvalidArgument, "INVALID_PROGRAM", r"takes \(texts, prompt_name=None\)"):
        embed(["six"], "query")


def test_one_may_be_given_left_out_or_none(s, embed):
    plain, prompted = embed(["six", "a six"])["embeddings"]
    assert not np.allclose(plain, prompted)
    for options, want in [
        ({}, plain),
        ({"prompt_name": None}, plain),
        ({"prompt_name": "query"}, prompted),
    ]:
        traced = s.program(lambda text, options=options: embed(text, **options))
        for got in (embed("six", **options), traced("six")):
            assert_same(got["embeddings"][0], want)
    choose = s.program(lambda name: embed(texts=["six"], prompt_name=name)["embeddings"][0])
    assert_same([choose("query"), choose("")], [prompted, plain])
