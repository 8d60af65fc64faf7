"""The snippets of the pages on text, the store, serving and security run as they are written."""

import json
import os
import subprocess

import certificates
import pytest
import tenside as ts
from model_folders.tiny_folders import embedder
from pages import CHECKOUT, blocks, follow, serve_flags
from serving import serve
from tiny_files import pixels, png, write_tokenizer


def shell(text, folder, address=""):
    variables = os.environ | CHECKOUT | {"TENSIDE_SERVER": address}
    command = ["bash", "-e", "-c", text]
    return subprocess.check_output(command, cwd=folder, env=variables, text=True, timeout=60)


def serve_on_loopback(page, folder):
    """Starts the page's first server, with free ports of loopback in place of its own."""
    flags = serve_flags(blocks(page, "shell")[0][1])
    at = flags.index("--listen")
    del flags[at : at + 2]
    return serve(*(flag.replace("0.0.0.0:9464", "127.0.0.1:0") for flag in flags), cwd=folder)


def test_the_page_on_text_and_pictures(alone, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "photo.png").write_bytes(png(pixels(30, 40)))
    follow("docs/text-and-pictures.md", alone.server, tmp_path)


def test_a_server_starts_from_the_backup(alone, start, tmp_path):
    [(_, commands)] = blocks("docs/tables.md", "shell")
    backup, restore = commands.splitlines()
    with ts.connect(alone.server.address) as client:
        client.create_table("shared/docs", columns={"team": "i32"}).upsert(key=[7], team=[2])
    shell(backup, tmp_path, alone.server.address)
    with ts.connect(start(*serve_flags(restore), cwd=tmp_path).server.address) as client:
        assert client.get_table("shared/docs").get([7])["team"].tolist() == [2]


def test_the_serving_pages_server_answers_only_with_its_token(tmp_path):
    embedder(tmp_path / "minilm")
    [(_, make_tokens)] = blocks("docs/serving.md", "sh")
    shell(make_tokens, tmp_path)
    token = (tmp_path / "tokens").read_text().split()[-1]
    with serve_on_loopback("docs/serving.md", tmp_path) as server:
        call = f"tenside run shared/embed --text texts=ferry --token {token}"
        assert "embeddings" in json.loads(shell(call, tmp_path, server.address))["outputs"]
        with pytest.raises(ts.Unauthenticated), ts.connect(server.address) as client:
            client.get_program("shared/embed")


def test_the_security_pages_token_file_gives_its_roles(tmp_path):
    [(_, tokens)] = blocks("docs/security.md", "text")
    (tmp_path / "tokens").write_text(tokens)
    writer, reader = (line.split()[2] for line in tokens.splitlines()[1:])
    authority = certificates.authority(tmp_path)
    issued = authority.issue()
    issued.cert.rename(tmp_path / "cert.pem")
    issued.key.rename(tmp_path / "key.pem")
    create = f"tenside table create shared/t --column n=i32 --ca-cert {authority.cert} --token"
    with serve_on_loopback("docs/security.md", tmp_path) as server:
        assert "role" in shell(f"! {create} {reader} 2>&1", tmp_path, server.address)
        shell(f"{create} {writer}", tmp_path, server.address)
