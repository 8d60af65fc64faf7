"""A mapped file that changes gives wrong answers or SIGBUS, so no command to copy maps one."""

import re
import subprocess

from serving import BINARY, ROOT

MAPPED_VOLUME = re.compile(r"\w+=[^\s`|]+,mmap")
PATTERNS = ["README.md", "Dockerfile", "docs/*.md", "deploy/**/*", "examples/*", "examples/*/*"]


def test_nothing_shipped_or_taught_marks_a_folder_mmap():
    paths = [path for pattern in PATTERNS for path in ROOT.glob(pattern) if path.is_file()]
    texts = {str(path): path.read_text(errors="replace") for path in paths}
    texts["help"] = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    found = {place: MAPPED_VOLUME.findall(text) for place, text in texts.items()}
    assert {place: volumes for place, volumes in found.items() if volumes} == {}
