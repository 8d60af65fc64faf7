"""The op suites pass on the stand-in driver, and NVIDIA's compiler takes the kernels they used."""

import collections
import concurrent.futures
import os
import re
import subprocess
import sys

import pytest
from gpu import nvrtc, stand_in
from gpu.sample import SAMPLE
from serving import ROOT

ENTRY = re.compile(r"__launch_bounds__\(THREADS\) (\w+)\(")
ARCHITECTURES = ("sm_80", "sm_90")


def run_on_stand_in(cache, *arguments):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--device=cuda:0",
        "-nauto",
        "--dist=worksteal",
    ]
    variables = os.environ | stand_in.environment(cache)
    subprocess.run([*command, *arguments], cwd=ROOT, env=variables, check=True)


def variants_in(cache):
    """The sources, by their template and by whether their dtypes are left until the launch."""
    variants = collections.defaultdict(list)
    for path in sorted(cache.glob("*.cu")):
        source = path.read_text()
        variants[ENTRY.search(source)[1], "View<ANY" in source].append(source)
    return variants


def every_form():
    files = (ROOT / "src/backend/cuda/kernels").glob("*.cu")
    templates = {name for path in files for name in ENTRY.findall(path.read_text())}
    # A merge moves entries, which have no dtype to specialise on.
    return {(name, any_dtype) for name in templates for any_dtype in (False, True)} - {
        ("sort_merge", False)
    }


def compile_all(sources):
    jobs = [(source, architecture) for source in sources for architecture in ARCHITECTURES]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        for cubin in threads.map(lambda job: nvrtc.compile_cubin(*job), jobs):
            assert cubin.startswith(b"\x7fELF")
    print(f"{len(sources)} variants compiled for {' and '.join(ARCHITECTURES)}")


@pytest.mark.ci
def test_a_sample_passes_and_every_template_compiles(tmp_path):
    run_on_stand_in(tmp_path, *SAMPLE)
    variants = variants_in(tmp_path)
    assert set(variants) == every_form()
    compile_all([max(sources, key=len) for sources in variants.values()])


@pytest.mark.verify
def test_the_suites_pass_and_every_variant_compiles(tmp_path):
    run_on_stand_in(tmp_path, "tests/python/conformance", "tests/python/narrow")
    variants = variants_in(tmp_path)
    assert set(variants) == every_form()
    compile_all([source for sources in variants.values() for source in sources])


@pytest.mark.verify
def test_a_real_model_gives_pytorchs_answer(tmp_path):
    run_on_stand_in(tmp_path, "-m", "ci", "tests/python/models/test_minilm.py", "-k", "script")
