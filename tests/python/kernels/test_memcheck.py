"""The CPU backend's Rust tests, on the portable instruction set, under valgrind's memcheck."""

import json
import os
import re
import subprocess

import pytest
from serving import ROOT

pytestmark = pytest.mark.verify

# A failed Rust test exits with 101.
MEMORY_ERROR = 99


@pytest.fixture(scope="module")
def rust_tests():
    """The path of the crate's test binary."""
    words = ["cargo", "test", "--locked", "--package=tenside-cpu", "--features=valgrind", "--lib"]
    built = subprocess.run(
        [*words, "--no-run", "--message-format=json"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    messages = map(json.loads, built.stdout.splitlines())
    [binary] = [message["executable"] for message in messages if message.get("executable")]
    return binary


def memcheck(*words):
    # Valgrind runs one thread at a time, and a spinning one would otherwise keep its turn.
    options = ["--quiet", f"--error-exitcode={MEMORY_ERROR}", "--leak-check=no", "--fair-sched=yes"]
    return subprocess.run(
        ["valgrind", *options, *words],
        env={**os.environ, "TENSIDE_TEST_INSTRUCTION_SET": "portable"},
        capture_output=True,
        text=True,
        timeout=1800,
    )


def test_the_portable_kernels_make_no_memory_error(rust_tests):
    done = memcheck(rust_tests)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^test kernels::matmul::.* ok$", done.stdout, re.M)


def test_a_read_just_past_an_input_is_reported(rust_tests):
    done = memcheck(rust_tests, "--ignored", "a_read_just_past_an_input")
    assert done.returncode == MEMORY_ERROR, done.stdout + done.stderr
    assert "Invalid read of size 1" in done.stderr
