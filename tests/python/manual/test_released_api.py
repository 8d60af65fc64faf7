"""`make lint` fails when the API has grown since the release and its revision has not."""

import re
import shutil
import subprocess

import pytest
from serving import ROOT

pytestmark = pytest.mark.ci

SERVER, CLIENT = "src/proto/mod.rs", "clients/python/src/tenside/_connection.py"
# A line, the text to add after it, and the name that the check must then print.
ADDITIONS = {
    "field": ("message RunRequest {", "bool novel = 999;", "field tenside.v1.RunRequest.novel"),
    "nested": ("message RunRequest {", "message Novel {}", "message tenside.v1.RunRequest.Novel"),
    "value": ("  DTYPE_UNSPECIFIED = 0;", "DTYPE_NOVEL = 999;", "tenside.v1.Dtype.DTYPE_NOVEL"),
    "method": (
        "service TensorService {",
        "rpc Novel(RunRequest) returns (RunResponse);",
        "method tenside.v1.TensorService.Novel",
    ),
}


class Checkout:
    """A copy of the files that the check reads, just after a release."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "proto", folder / "proto")
        for path in ("buf.yaml", "scripts/released-api", SERVER, CLIENT):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, folder / path)
        self.git("init")
        self.git("commit", "--allow-empty", "--no-gpg-sign", "--message=Release")
        assert self.complaint() is None
        self.released = int((folder / "proto/released.revision").read_text())

    def git(self, *words):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *words]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def complaint(self, *flags):
        command = [self.folder / "scripts/released-api", *flags]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        return done.stderr if done.returncode else None

    def add(self, after, text):
        [path] = [each for each in self.folder.rglob("*.proto") if f"\n{after}" in each.read_text()]
        path.write_text(path.read_text().replace(f"\n{after}", f"\n{after}\n{text}\n"))

    def set_revision(self, revision, paths=(SERVER, CLIENT)):
        for path in paths:
            text = (self.folder / path).read_text()
            text = re.sub(r"(REVISION(?:: u32)? = )\d+", rf"\g<1>{revision}", text)
            (self.folder / path).write_text(text)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize("kind", ADDITIONS)
def test_an_addition_needs_a_higher_revision(checkout, kind):
    after, text, name = ADDITIONS[kind]
    checkout.add(after, text)
    assert name in checkout.complaint("--check")
    checkout.set_revision(checkout.released + 1)
    assert checkout.complaint("--check") is None


def test_a_comment_is_no_addition(checkout):
    checkout.add("message RunRequest {", "// A remark.")
    assert checkout.complaint("--check") is None


def test_the_revisions_agree_and_never_fall(checkout):
    checkout.set_revision(checkout.released + 1, [SERVER])
    assert CLIENT in checkout.complaint("--check")
    checkout.set_revision(checkout.released - 1)
    assert "below the released" in checkout.complaint("--check")


def test_each_release_is_the_next_ones_baseline(checkout):
    checkout.add(*ADDITIONS["field"][:2])
    assert "has grown" in checkout.complaint()
    checkout.set_revision(checkout.released + 1)
    assert checkout.complaint() is None
    recorded = (checkout.folder / "proto/released.commit").read_text()
    assert recorded == checkout.git("rev-parse", "HEAD")
    checkout.add(*ADDITIONS["method"][:2])
    additions = checkout.complaint("--check").splitlines()[1:]
    assert additions == ["  method tenside.v1.TensorService.Novel"]


def test_make_runs_the_script():
    recipes = dict(
        re.findall(r"^([\w-]+):.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.M)
    )
    assert "scripts/released-api --check\n" in recipes["lint"]
    assert "scripts/released-api\n" in recipes["released-api"]
