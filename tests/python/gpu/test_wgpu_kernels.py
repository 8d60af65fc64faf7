"""The op suites and real models give the right answers on `wgpu:0`, over lavapipe."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from gpu import lavapipe
from gpu.sample import SAMPLE
from serving import ROOT
from wire import step


def run_on_lavapipe(*arguments, variables=(), **options):
    command = [sys.executable, "-m", "pytest", "-q", "--device=wgpu:0", *arguments]
    variables = os.environ | lavapipe.environment() | dict(variables)
    subprocess.run(command, cwd=ROOT, env=variables, check=True, **options)


def forms_used_by(tests, folder):
    """Runs tests. Gives each template compiled, and whether it was specialised."""
    logging, log = {"TENSIDE_LOG_LEVEL": "debug", "TENSIDE_LOG_FORMAT": "json"}, folder / "log"
    with open(log, "a") as stderr:
        # Each worker has its own server, since lavapipe compiles for a device on one thread.
        spread = ("-nauto", "--dist=worksteal", "--capture=sys")
        run_on_lavapipe(*spread, *tests, variables=logging, stderr=stderr)
    lines = [json.loads(line) for line in log.read_text().splitlines() if '"template"' in line]
    print(f"{len(lines)} compilations")
    return {(line["template"], line["launch.specialised"]) for line in lines}


def every_form():
    files = (ROOT / "crates/gpu/src/wgpu/kernels").glob("*.wgsl")
    templates = {path.stem for path in files if re.search(r"^fn run\(", path.read_text(), re.M)}
    # A merge moves entries, which have no dtype to specialise on.
    return {(name, form) for name in templates for form in (False, True)} - {("sort_merge", True)}


@pytest.mark.ci
def test_a_sample_that_uses_every_template_passes(tmp_path):
    # lavapipe takes half a second to compile a variant, and each dtype brings its own.
    assert forms_used_by([*SAMPLE, "--dtypes=f32,bf16,i32,bool"], tmp_path) == every_form()


@pytest.mark.verify
def test_the_suites_pass(tmp_path):
    suites = ["tests/python/conformance", "tests/python/narrow"]
    assert forms_used_by(suites, tmp_path) == every_form()


@pytest.mark.verify
def test_the_minilm_examples_give_the_answers_that_they_give_on_the_cpu():
    run_on_lavapipe("-m", "ci", "tests/python/models/test_minilm.py")


@pytest.mark.verify
@pytest.mark.parametrize(("dtype", "rows"), [("f32", 80_000), ("f16", 160_000), ("q8_0", 160_000)])
def test_a_search_finds_the_top_ten_that_the_cpu_finds(on_lavapipe, dtype, rows):
    caller, found = on_lavapipe(), {}
    table = [
        step("random_normal", "table", shape=[rows, 384], seed=1),
        step("to_dtype", "table", input="table", dtype=dtype),
    ]
    caller.run(table, keep={"table": "shared/table"})
    queries = np.random.default_rng(0).standard_normal((4, 384), np.float32)
    search = [
        step("matmul", "scores", a="queries", b="table", transpose_b=True),
        step("top_k", ["best", "rows"], input="scores", k=10),
    ]
    for device in ("cpu", "wgpu:0"):
        with caller.session(device=device) as session:
            moved = step("to_device", "table", input="shared/table", device=device)
            session.run([moved], keep={"table": "table"})
            found[device] = session.fetch(search, {"queries": queries})
    np.testing.assert_array_equal(found["wgpu:0"][1], found["cpu"][1])
    np.testing.assert_allclose(found["wgpu:0"][0], found["cpu"][0], rtol=1e-5)
