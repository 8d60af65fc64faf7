"""`Tokenizer` gives arrays, or traced tensors, and lives as a program does."""

import pytest
import tenside as ts
from client.checks import assert_same, eventually, refused
from serving import serve
from tiny_files import encoded, tokenizer_json, write_tokenizer

TEXTS = ["the ferry leaves at six", "", "één 山 unheard"]
NAMES = ["input_ids", "attention_mask", "token_type_ids"]


@pytest.fixture
def tokenizer(s, tmp_path):
    return s.import_tokenizer(write_tokenizer(tmp_path))


@pytest.mark.parametrize(
    ("texts", "options", "want"),
    [
        (TEXTS, {}, encoded(TEXTS)),
        (TEXTS[0], {}, encoded(TEXTS[:1])),
        ([], {}, encoded([])),
        ("a b", dict(pairs=TEXTS), encoded(["a b"] * 3, TEXTS)),
        ("a b", dict(pairs=[]), encoded([], [])),
        (TEXTS, dict(max_length=4), encoded(TEXTS, max_length=4)),
        (TEXTS, dict(max_length=9, padding="max_length"), encoded(TEXTS, width=9)),
        (TEXTS, dict(add_special_tokens=False), encoded(TEXTS, special=False)),
    ],
)
def test_a_call_gives_a_dict_of_arrays_at_once_or_traced(s, tokenizer, texts, options, want):
    program = s.program(lambda texts: tokenizer(texts, **options), types={"texts": "string[n]"})
    on_server = s.upload(texts, dtype="string")
    for got in (tokenizer(texts, **options), tokenizer(on_server, **options), program(texts)):
        assert list(got) == NAMES and not isinstance(got["input_ids"], ts.Tensor)
        assert_same(list(got.values()), want)


def test_a_call_is_one_request(tokenizer, runs):
    tokenizer(TEXTS)
    assert len(runs) == 1


def test_max_length_may_be_computed(s, tokenizer):
    program = s.program(lambda texts, n: tokenizer(texts, max_length=n + 1)["input_ids"])
    for n in (2, 4):
        assert_same(program(TEXTS, n), encoded(TEXTS, max_length=n + 1)[0])


def test_decode_gives_a_text_for_each_line(s, tokenizer):
    ids = tokenizer(TEXTS)["input_ids"]
    want = ["the ferry leaves at six", "", "één 山"]
    assert tokenizer.decode(ids).tolist() == s.program(tokenizer.decode)(ids).tolist() == want
    assert tokenizer.decode(ids[1, :3].tolist(), skip_special_tokens=False) == "[CLS] [SEP] [PAD]"
    assert tokenizer.decode([]).item() == ""


def test_a_tokenizer_is_a_file_or_a_folders_here_or_in_a_volume(tmp_path):
    (tmp_path / "model.json").mkdir()
    file = write_tokenizer(tmp_path / "model.json")
    (tmp_path / "folder").symlink_to("model.json")
    (tmp_path / "Mon Tokenizer.JSON").write_text(tokenizer_json(), "utf-8-sig")
    with serve(f"--volume=v={tmp_path}") as server, ts.connect(server.address) as client:
        s = client.session()
        local = [file, file.parent, str(tmp_path / "folder"), tmp_path / "Mon Tokenizer.JSON"]
        tokenizers = [s.import_tokenizer(path) for path in local]
        for path in ("folder", "folder/tokenizer.json"):
            tokenizers.append(s.import_tokenizer(path, volume="v"))
        s.import_tokenizer(file, name="shared/tok")
        for each in [*tokenizers, client.session().get_tokenizer("shared/tok")]:
            assert_same(each(TEXTS)["input_ids"], encoded(TEXTS)[0])


def test_what_is_no_tokenizer_is_refused(s, tokenizer, tmp_path):
    (tmp_path / "vocab.txt").write_text("a")
    (tmp_path / "empty").mkdir()
    with refused(ts.InvalidArgument, "INVALID_FILE", "not a tokenizer.json"):
        s.import_tokenizer(tmp_path / "vocab.txt")
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        s.import_tokenizer(tmp_path / "empty")
    s.program(lambda x: x, name="p")
    with refused(ts.InvalidArgument, "WRONG_KIND", "no tokenizer"):
        s.get_tokenizer("p")
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", "padding"):
        tokenizer(TEXTS, padding=True)


def test_a_generated_name_lives_as_long_as_python_or_a_program_needs_it(s, tmp_path):
    def trace(tokenizer):
        return s.program(lambda texts: tokenizer(texts)["input_ids"]), tokenizer.name

    program, name = trace(s.import_tokenizer(write_tokenizer(tmp_path)))
    assert_same(program(TEXTS), encoded(TEXTS)[0])
    assert name in s
    del program
    eventually(lambda: name not in s)
    assert s.release(s.import_tokenizer(tmp_path, "named")) == 1


def test_another_session_cannot_trace_it(client, tokenizer):
    with client.session() as other, refused(ts.InvalidArgument, "INVALID_NAME", "another session"):
        other.program(lambda texts: tokenizer(texts))
