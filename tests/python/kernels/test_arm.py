"""Arm, from an x86-64 host: aarch64 Linux under qemu, and the compiler's checks for Apple silicon.

Each emulated CPU refuses the instructions that it lacks. An emulator says nothing about speed.
"""

import os
import shlex
import subprocess
import sys

import pytest
from serving import ROOT

pytestmark = pytest.mark.verify

LINUX = "aarch64-unknown-linux-gnu"
MACOS = "aarch64-apple-darwin"
# The cores of Graviton 2, and of Graviton 1 and the Raspberry Pi 4.
WITH_DOTPROD = "neoverse-n1"
WITHOUT_DOTPROD = "cortex-a72"


def run(*words, **env):
    return subprocess.run(
        words,
        cwd=ROOT,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
    )


def output_of(*words, **env):
    done = run(*words, **env)
    assert done.returncode == 0, done.stdout
    return done.stdout


KERNEL_TESTS = ["scripts/cargo-arm", "test", f"--target={LINUX}", "--package=tenside-cpu", "--lib"]
USES_DOTPROD = "dotprod_is_used_where_it_is_allowed"

OPS = "tests/python/conformance/test_ops.py"
CORNERS = [f"tests/python/conformance/test_{name}.py" for name in ("corners", "activation_limits")]
FAST_PRODUCTS = [
    "tests/python/narrow/test_products.py::test_rows_times_transposed_weights"
    f"[PRECISION_FAST-{dtype}]"
    for dtype in ("f16", "q4_k", "q8_0")
]
MATMUL = f"{OPS}::test_op_agrees_with_its_reference[matmul]"
# The whole suite is too slow under qemu. Only products depend on dotprod.
SPREADS = {
    WITH_DOTPROD: [OPS, *CORNERS, *FAST_PRODUCTS],
    WITHOUT_DOTPROD: [MATMUL, *CORNERS, *FAST_PRODUCTS],
}


def test_the_kernel_tests_pass_with_dotprod():
    output = output_of(*KERNEL_TESTS, QEMU_CPU=WITH_DOTPROD, TENSIDE_TEST_INSTRUCTION_SET="neon")
    assert f"{USES_DOTPROD} ... ok\n" in output


def test_the_kernel_tests_pass_without_dotprod():
    """They run on the portable instruction set too."""
    assert f"{USES_DOTPROD} ... ok\n" in output_of(*KERNEL_TESTS, QEMU_CPU=WITHOUT_DOTPROD)


def test_the_kernel_tests_notice_that_dotprod_is_missing():
    done = run(
        *KERNEL_TESTS, USES_DOTPROD, QEMU_CPU=WITHOUT_DOTPROD, TENSIDE_TEST_INSTRUCTION_SET="neon"
    )
    assert f"{USES_DOTPROD} ... FAILED\n" in done.stdout, done.stdout


@pytest.fixture(scope="module")
def emulated_server(tmp_path_factory):
    """A script that runs the server for aarch64, on the CPU that QEMU_CPU names."""
    output_of("scripts/cargo-arm", "build", f"--target={LINUX}", "--bin=tenside")
    words = [ROOT / "scripts/run-arm", ROOT / "target" / LINUX / "emulated/tenside"]
    script = tmp_path_factory.mktemp("arm") / "tenside"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize("cpu", SPREADS)
def test_the_op_suite_passes_on_f32(emulated_server, cpu):
    output_of(
        *(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--dtypes=f32,string"),
        *SPREADS[cpu],
        TENSIDE_TEST_BINARY=emulated_server,
        QEMU_CPU=cpu,
    )


def test_it_passes_clippy_for_apple_silicon():
    """Clippy does all that `cargo check` does, and only here does it see the NEON code."""
    output_of("scripts/cargo-arm", "clippy", f"--target={MACOS}", "--", "--deny=warnings")
