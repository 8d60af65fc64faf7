"""The GPU bundle runs with only what its machine is said to have. This is a rehearsal on the
stand-in driver and lavapipe: it shows that the script works, and nothing about a GPU."""

import os
import subprocess

import pytest
from gpu import lavapipe, stand_in
from gpu.sample import SAMPLE
from serving import ROOT

pytestmark = pytest.mark.verify

BUNDLE = ROOT / "target/gpu-bundle.tar.gz"
PYTHON = ROOT / ".tools/gpu-host/bin/python"
STAGES = ("conformance", "wgpu", "memcheck", "racecheck", "synccheck", "benchmark")
# It checks nothing, as the stand-in driver does the checking. It can be told to find a fault.
SANITIZER = """#!/bin/sh
tool=$1
while [ "${1#--}" != "$1" ]; do shift; done
"$@" && [ "$tool" != "--tool=$FAULTY_TOOL" ]
"""


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run(["tar", "xf", BUNDLE, "-C", folder], check=True)
    (folder / "compute-sanitizer").write_text(SANITIZER)
    (folder / "compute-sanitizer").chmod(0o755)

    def check(*arguments, **variables):
        variables |= lavapipe.beside(stand_in.environment())
        variables |= {"PATH": f"{folder}:{os.defpath}", "TENSIDE_BENCH_REHEARSAL": "1"}
        command = [PYTHON, folder / "gpu-bundle/check", "--patience=10", *arguments]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
        print(done.stdout)
        verdicts = [line.split()[:2] for line in done.stdout.splitlines()[-len(STAGES) :]]
        return done, {stage for stage, verdict in verdicts if verdict == "passed"}

    return check


def test_it_is_small():
    assert BUNDLE.stat().st_size < 50 << 20


def test_every_stage_passes(check):
    done, passed = check(SAMPLE[0], "tests/python/narrow/test_blocks.py")
    assert (done.returncode, passed) == (0, set(STAGES))
    assert done.stdout.count("| rehearsed | rehearsed | rehearsed |") >= 18


def test_the_whole_suite_and_the_sample_need_no_other_package(check):
    done, passed = check("--", "--collect-only", "tests/python/conformance", "tests/python/narrow")
    assert (done.returncode, passed) == (0, set(STAGES))


def test_a_failing_stage_stops_no_other(check):
    done, passed = check(SAMPLE[0], FAULTY_TOOL="racecheck")
    assert (done.returncode, passed) == (1, set(STAGES) - {"racecheck"})
