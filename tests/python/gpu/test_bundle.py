"""The GPU bundle runs with only what its machine is said to have. This is a rehearsal on the
stand-in driver and lavapipe: it shows that the script works, and nothing about a GPU."""

import os
import pathlib
import subprocess

import pytest
from gpu import lavapipe, stand_in
from gpu.check_hardware import STAGES
from gpu.sample import SAMPLE
from gpu.test_kernels import every_form
from serving import ROOT

pytestmark = pytest.mark.verify

BUNDLE = ROOT / "target/gpu-bundle.tar.gz"
PYTHON = ROOT / ".tools/gpu-host/bin/python"
ONE_TEST = f"--test={SAMPLE[0]}"
# It checks nothing, as the stand-in driver does the checking. It can be told to find a fault.
SANITIZER = """#!/bin/sh
tool=$1
while [ "${1#--}" != "$1" ]; do echo "given $1"; shift; done
"$@" && [ "$tool" != "--tool=$FAULTY_TOOL" ]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run(["tar", "xf", BUNDLE, "-C", folder], check=True)
    (folder / "compute-sanitizer").write_text(SANITIZER)
    (folder / "compute-sanitizer").chmod(0o755)
    return folder


@pytest.fixture
def start_check(folder, tmp_path):
    def start_check(*arguments, first_libraries=None, **variables):
        variables |= lavapipe.beside(stand_in.environment())
        variables |= {"PATH": f"{folder}:{os.defpath}", "TENSIDE_BENCH_REHEARSAL": "1"}
        if first_libraries:
            variables["LD_LIBRARY_PATH"] = f"{first_libraries}:{variables['LD_LIBRARY_PATH']}"
        command = [PYTHON, folder / "gpu-bundle/check", f"--logs={tmp_path}", "--patience=10"]
        return subprocess.Popen(
            [*command, *arguments], env=variables, stdout=subprocess.PIPE, text=True
        )

    return start_check


@pytest.fixture
def check(start_check):
    """Gives the exit status, the output, and each stage's verdict in the order of the summary."""

    def check(*arguments, **variables):
        process = start_check(*arguments, **variables)
        output, _ = process.communicate()
        print(output)
        summary = output.rpartition("# Commit ")[2].splitlines()[1:]
        verdicts = dict(line.rpartition(" (")[0].split(" ", 1) for line in summary)
        return process.returncode, output, verdicts

    return check


def test_it_is_small():
    assert BUNDLE.stat().st_size < 50 << 20


def test_every_stage_passes(check):
    status, output, verdicts = check(ONE_TEST, "--test=tests/python/narrow/test_blocks.py")
    assert (status, list(verdicts.items())) == (0, [(stage, "passed") for stage in STAGES])
    assert output.count("| rehearsed | rehearsed | rehearsed |") >= 18


def test_the_first_stage_runs_its_models_and_prints_as_it_goes(start_check, tmp_path):
    with start_check("models") as process:
        first = next(line for line in process.stdout if "opened a GPU" in line)
        assert "passed" not in (tmp_path / "models.log").read_text()
        assert "\n4 passed in" in process.stdout.read()
    assert process.returncode == 0 and first in (tmp_path / "models.log").read_text()


def test_all_tests_are_collected_and_need_no_other_package(check, tmp_path):
    status, _, _ = check("conformance", "memcheck", "huge", "--pytest=--collect-only")
    assert status == 0
    assert "more_than_2_to_the_32" in (tmp_path / "huge.log").read_text()


def test_a_sanitizer_sees_only_our_kernels_and_its_failure_stops_no_other_stage(check, tmp_path):
    status, _, verdicts = check("racecheck", "synccheck", ONE_TEST, FAULTY_TOOL="racecheck")
    failure = "FAILED: compute-sanitizer exited with 1"
    assert (status, verdicts) == (1, {"racecheck": failure, "synccheck": "passed"})
    lines = (tmp_path / "synccheck.log").read_text().splitlines()
    named = {line.rpartition("=")[2] for line in lines if "--kernel-name=kne=" in line}
    assert named == {name for name, _ in every_form()}


def test_a_missing_vulkan_loader_is_the_result_of_the_wgpu_stages_alone(check, tmp_path):
    # A file that is no library hides the real one.
    pathlib.Path(tmp_path, "libvulkan.so.1").touch()
    stages = ("wgpu", "wgpu-benchmark", "models")
    status, _, verdicts = check(*stages, ONE_TEST, first_libraries=tmp_path)
    lack = "not run: the Vulkan loader, libvulkan.so.1, is missing"
    assert (status, verdicts) == (1, {"wgpu": lack, "wgpu-benchmark": lack, "models": "passed"})


def test_a_stage_that_runs_out_of_time_is_ended(check):
    status, _, verdicts = check("conformance", "--patience=0.02")
    assert (status, verdicts) == (1, {"conformance": "FAILED: it ran out of time"})
