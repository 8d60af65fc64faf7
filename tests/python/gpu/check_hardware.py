#!/usr/bin/env python3
"""Checks the CUDA and wgpu backends on this machine's first GPU. It is the GPU bundle's `check`.

Every stage runs, whatever happens to the others, and each leaves a log.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib.util
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).absolute().parent
SUITES = ["tests/python/conformance", "tests/python/narrow"]
SANITIZERS = {
    "memcheck": ["--track-stream-ordered-races=all"],
    "racecheck": [],
    "synccheck": [],
}
# The suites and the sanitizers run side by side, and then the benchmark alone.
SUITE_SECONDS, BENCHMARK_SECONDS = 300, 180


class Failed(Exception):
    """A stage did not pass."""


def prepare_environment():
    paths = [ROOT / "tests/python", ROOT / "clients/python/src", ROOT / "packages"]
    sys.path[:0] = map(str, paths)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ["TENSIDE_TEST_BINARY"] = str(ROOT / "bin/tenside")
    os.environ["PATH"] += ":/usr/local/cuda/bin"
    # NVRTC and cuBLASLt may be those that came with PyTorch.
    nvidia = importlib.util.find_spec("nvidia")
    folders = (
        [f"{folder}/cu13/lib" for folder in nvidia.submodule_search_locations] if nvidia else []
    )
    folders = [os.environ.get("LD_LIBRARY_PATH"), *folders, "/usr/local/cuda/lib64"]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


@contextlib.contextmanager
def started(command, **options):
    """A process, which is ended afterwards with all that it has started."""
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, log, seconds):
    with started(command, stdout=log, stderr=log) as process:
        if status := process.wait(seconds):
            raise Failed(f"{command[2]} exited with {status}")


def check_is_hardware(address, device, log):
    from wire import connect

    with connect(address) as caller:
        [info] = [each for each in caller.call("GetServerInfo").devices if each.name == device]
    print(f"========= {device} is {info.description}", file=log, flush=True)
    if info.software and "TENSIDE_BENCH_REHEARSAL" not in os.environ:
        raise Failed(f"{device} is {info.description}")


def test_on_one_server(arguments, log, seconds, wrapper=(), device="cuda:0"):
    """Tests share the server, so each kernel is compiled once."""
    with tempfile.TemporaryDirectory() as folder:
        socket, pid = pathlib.Path(folder, "socket"), pathlib.Path(folder, "pid")
        serve = [ROOT / "bin/tenside", "serve", f"--listen=unix://{socket}", f"--device={device}"]
        noting_pid = ["/bin/sh", "-c", 'echo $$ > "$0"; exec "$@"', pid]
        with started([*wrapper, *noting_pid, *serve], stdout=log, stderr=log) as server:
            deadline = time.monotonic() + seconds
            while not socket.exists():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failed("the server did not start")
                time.sleep(0.1)
            pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            where = [
                f"--device={device}",
                f"--server=unix://{socket}",
                f"--basetemp={folder}/tests",
            ]
            try:
                if device != "cuda:0":
                    check_is_hardware(f"unix://{socket}", device, log)
                run([*pytest, *where, *arguments], log, deadline - time.monotonic())
            finally:
                # A sanitizer sums up when its program ends in the usual way.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid.read_text()), signal.SIGTERM)
                status = server.wait(10)
            if status:
                raise Failed(f"{[*wrapper, 'the server'][0]} exited with {status}")


def stages(options):
    """Those that run side by side. Each takes its log."""
    from gpu.sample import SAMPLE

    seconds, cores = SUITE_SECONDS * options.patience, len(os.sched_getaffinity(0))
    test = functools.partial(test_on_one_server, seconds=seconds)
    suites = [*(options.tests or SUITES), f"-n{min(cores // 2, 8)}", "--dist=worksteal"]
    yield "conformance", functools.partial(test, suites)
    yield "wgpu", functools.partial(test, suites, device="wgpu:0")
    for tool, flags in SANITIZERS.items():
        wrapper = ["compute-sanitizer", f"--tool={tool}", *flags, "--error-exitcode=9"]
        sample = [*(options.tests or SAMPLE), f"-n{cores // 5}"]
        yield tool, functools.partial(test, sample, wrapper=[*wrapper, "--target-processes=all"])


def benchmark(options, log):
    command = [sys.executable, "-m", "bench", "gpu", f"--build={ROOT / 'bin'}", "--rounds=3"]
    run(command, log, BENCHMARK_SECONDS * options.patience)


def attempt(logs, name, stage):
    """Runs a stage, and gives its line of the summary and what else is worth showing."""
    path, start, verdict = logs / f"{name}.log", time.monotonic(), "passed"
    path.unlink(missing_ok=True)
    with open(path, "a") as log:
        try:
            stage(log)
        except subprocess.TimeoutExpired:
            verdict = "FAILED: it ran out of time"
        except (Failed, OSError) as failure:
            verdict = f"FAILED: {failure}"
    lines = path.read_text(errors="replace").splitlines()
    notable = [line for line in lines if line.startswith(("FAILED", "ERROR", "========="))]
    shown = lines if name == "benchmark" else [*notable[:200], *lines[-8:]]
    return f"{name} {verdict} ({time.monotonic() - start:.0f} s)", shown


def describe_gpu():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(query, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "no GPU that nvidia-smi knows of"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="in place of the suites and the sample")
    parser.add_argument("--logs", type=pathlib.Path, default=ROOT / "logs")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    prepare_environment()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(lambda each: attempt(options.logs, *each), stages(options)))
    outcomes.append(attempt(options.logs, "benchmark", functools.partial(benchmark, options)))

    for verdict, lines in outcomes:
        print(f"\n# {verdict}", *lines, sep="\n")
    verdicts = [verdict for verdict, _ in outcomes]
    commit = (ROOT / "COMMIT").read_text().strip()
    print(f"\n# Commit {commit} on {describe_gpu()}", *verdicts, sep="\n")
    sys.exit(any("FAILED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
