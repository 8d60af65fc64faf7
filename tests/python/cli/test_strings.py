"""The commands take texts and files as strings, and show them."""

import base64
import json

import pytest
from tiny_files import CLS, SEP, ids_of, pixels, png, write_tokenizer

ECHO = '{"fetch": ["x"]}'


@pytest.mark.parametrize("texts", [["a=b, één"], ["", "two words", "-"]])
def test_text_gives_a_string_and_repeating_it_gives_a_list(tenside, texts):
    reply = json.loads(tenside.text("run", "-", *(f"--text=x={x}" for x in texts), input=ECHO))
    output = reply["outputs"]["x"]
    assert output["stringValues"] == texts
    assert output.get("shape", []) == ([] if len(texts) == 1 else ["3"])


def test_bytes_sends_files_in_order(tenside, tmp_path):
    files = {"b.png": png(pixels(2, 3)), "a.png": png(pixels(5, 4))}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    flags = [f"--bytes=x={tmp_path / name}" for name in files]
    output = tenside.json("run", "-", *flags, input=ECHO)["outputs"]["x"]
    assert list(map(base64.b64decode, output["bytesValues"])) == list(files.values())

    decode = {"outputs": ["y", "sizes"], "decode_images": {"input": "x", "size": [1]}}
    program = json.dumps({"parameters": ["x"], "steps": [decode], "results": ["sizes"]})
    reply = json.loads(tenside.text("run", "-", *flags, input=program))
    assert reply["outputs"]["sizes"]["intValues"] == ["2", "3", "5", "4"]
    assert "gone.png" in tenside.error("run", "-", f"--bytes=x={tmp_path}/gone.png", input=ECHO)


def test_a_parameter_that_two_kinds_of_flag_give_is_refused(tenside, tmp_path):
    (tmp_path / "b").write_text("b")
    tenside.error("run", "-", "--text=x=a", f"--bytes=x={tmp_path}/b", input=ECHO)


def test_show_quotes_texts_cuts_long_ones_and_gives_the_size_of_other_bytes(tenside, alone):
    items = [b'say "hi"\n', "é".encode() * 30, b"\xff\xd8\xff", b"\x1b[31m"]
    alone.call("Create", name="shared/x", shape=[2, 2], bytes_values=items)
    facts, _, preview = tenside.text("show", "shared/x").partition("\n\n")
    assert "dtype    string" in facts.splitlines()
    assert preview.splitlines() == [
        f'[["say \\"hi\\"\\n", "{"é" * 24}"...],',
        ' [<3 bytes>, "\\u{1b}[31m"]]',
    ]
    assert "string" in tenside.text("ls")


def test_download_refuses_strings_and_writes_no_file(tenside, alone, tmp_path):
    alone.call("Create", name="shared/x", string_values=["a"])
    assert "string" in tenside.error("download", "shared/x", "-o", tmp_path / "x.npy")
    assert list(tmp_path.iterdir()) == []


def test_an_imported_tokenizer_is_shown_and_used(tenside, tmp_path):
    tenside.text("import", write_tokenizer(tmp_path), "--name=shared/tok")
    assert any(
        line.startswith("tokenizer ") for line in tenside.text("show", "shared/tok").split("\n")
    )
    tokenize = {"outputs": ["ids"], "tokenize": {"tokenizer": "shared/tok", "texts": "x"}}
    request = json.dumps({"steps": [tokenize], "fetch": ["ids"]})
    reply = json.loads(tenside.text("run", "-", "--text=x=the ferry", input=request))
    assert list(map(int, reply["outputs"]["ids"]["intValues"])) == [CLS, *ids_of("the ferry"), SEP]
