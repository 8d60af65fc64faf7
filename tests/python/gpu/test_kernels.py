"""The op suites pass on the stand-in driver, and NVIDIA's compiler takes the kernels they used."""

import collections
import concurrent.futures
import hashlib
import os
import pathlib
import re
import subprocess
import sys
import time

import pytest
from gpu import nvrtc, stand_in
from gpu.sample import SAMPLE
from serving import ROOT

ENTRY = re.compile(r"__launch_bounds__\(THREADS(?:, \d+)?\) (\w+)\(")
# Its members may be of both forms.
GROUP = "launch_group"
ARCHITECTURES = ("sm_80", "sm_90")


def run_on_stand_in(*arguments):
    """Gives the sources used, by their template and by whether dtypes are left until the launch."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--device=cuda:0",
        "-nauto",
        "--dist=worksteal",
    ]
    variables, start = os.environ | stand_in.environment(), time.time()
    subprocess.run([*command, *arguments], cwd=ROOT, env=variables, check=True)
    variants = collections.defaultdict(list)
    for path in sorted(pathlib.Path(variables["STAND_IN_CACHE"]).glob("*.cu")):
        if path.stat().st_mtime >= start:
            source = path.read_text()
            name = ENTRY.search(source)[1]
            variants[name, name == GROUP or "View<ANY" in source].append(source)
    return variants


def every_form():
    files = (ROOT / "crates/gpu/src/cuda/kernels").glob("*.cu")
    templates = {name for path in files for name in ENTRY.findall(path.read_text())}
    forms = {(name, any_dtype) for name in templates for any_dtype in (False, True)}
    # A merge moves entries, which have no dtype to specialise on.
    return forms - {("sort_merge", False)} | {(GROUP, True)}


def compile_once(source, architecture):
    """Keeps the machine code, as a build would."""
    inputs = f"{nvrtc.version()} {nvrtc.OPTIONS} {architecture} {source}"
    cubin = stand_in.BUILD / "cubins" / hashlib.sha256(inputs.encode()).hexdigest()
    if not cubin.exists():
        cubin.parent.mkdir(exist_ok=True)
        cubin.write_bytes(nvrtc.compile_cubin(source, architecture))
    return cubin.read_bytes()


def compile_all(sources):
    jobs = [(source, architecture) for source in sources for architecture in ARCHITECTURES]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        for cubin in threads.map(lambda job: compile_once(*job), jobs):
            assert cubin.startswith(b"\x7fELF")
    print(f"{len(sources)} variants compiled for {' and '.join(ARCHITECTURES)}")


@pytest.mark.verify
def test_a_sample_passes_and_every_template_compiles():
    variants = run_on_stand_in(*SAMPLE)
    assert set(variants) == every_form()
    compile_all([max(sources, key=len) for sources in variants.values()])


@pytest.mark.verify
def test_the_suites_pass_and_every_variant_compiles():
    variants = run_on_stand_in("tests/python/conformance", "tests/python/narrow")
    assert set(variants) == every_form()
    compile_all([source for sources in variants.values() for source in sources])


@pytest.mark.verify
def test_a_real_model_gives_pytorchs_answer():
    assert run_on_stand_in("-m", "ci", "tests/python/models/test_minilm.py", "-k", "script")
