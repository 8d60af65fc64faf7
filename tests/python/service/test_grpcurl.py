"""The manual's grpcurl calls run as they are written, with only the address swapped."""

import json
import subprocess

import pytest
from pages import assert_is_readme_answer, blocks, download_readme_model, in_readme

pytestmark = pytest.mark.ci

ADDRESS = "127.0.0.1:50051"


def run(script, server):
    assert ADDRESS in script
    command = ["bash", "-e", "-o", "pipefail", "-c", script.replace(ADDRESS, server.address)]
    return subprocess.check_output(command, text=True, timeout=60)


def test_the_api_pages_tour(alone):
    script = "\n".join(text for _, text in blocks("docs/api.md", "sh"))
    lines = subprocess.check_output(["jq", "-c"], input=run(script, alone.server), text=True)
    answers = [json.loads(line) for line in lines.splitlines()]
    product, *created, header, values, closed, stored, words = answers
    handles = {answer["tensor"]["name"]: answer["tensor"] for answer in created}

    assert product["outputs"]["y"]["values"] == [5, 11, 11, 25]
    assert list(handles) == ["a", "ones", "m", "t", "p", "h"]
    assert handles["t"]["strides"] == ["1", "3"]
    assert header["header"]["tensor"]["dtype"] == "DTYPE_F16"
    assert values == {"values": [5, 5, 7, 7, 9, 9]}
    assert closed == {}
    assert stored["program"]["parameterTypes"]["x"]["shape"] == [{"name": "rows"}, {"value": "4"}]
    assert words["outputs"]["y"]["stringValues"] == ["茶", "tea"]
    assert alone.call("GetServerInfo").session_count == 0


def test_the_table_pages_tour(alone):
    [(_, script)] = blocks("docs/tables.md", "sh")
    lines = subprocess.check_output(["jq", "-c"], input=run(script, alone.server), text=True)
    *written, hits = [json.loads(line) for line in lines.splitlines()]
    assert [answer["table"].get("rowCount") for answer in written] == [None, "3", "2"]
    assert hits["keys"]["intValues"] == ["8"]
    assert hits["columns"]["text"]["stringValues"] == ["north"]


def test_the_readmes_first_call_gives_the_answer_shown(start, tmp_path):
    server = start(*download_readme_model(tmp_path), cwd=tmp_path).server
    answer = json.loads(run(in_readme("grpcurl"), server))["outputs"]["embeddings"]
    assert_is_readme_answer(answer["shape"], answer["values"])
