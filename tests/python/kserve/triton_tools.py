"""Runs the programs of the tool set `triton`: its Python, perf_analyzer and a real Triton."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import time

import grpc
from kserve.protocol import Client
from kserve.sample_models import BIAS, WEIGHT
from serving import ROOT
from wire import connect

TOOLS = ROOT / ".tools/triton"

# The inputs and outputs of some sample models, and Python from the first to the second.
MODELS = {
    "linear": (
        """max_batch_size: 64
        input { name: "features" data_type: TYPE_FP32 dims: 4 }
        output { name: "logits" data_type: TYPE_FP32 dims: 3 }""",
        f"dict(logits=np.float32(get('features') @ {WEIGHT.tolist()} + {BIAS.tolist()}))",
    ),
    "texts": (
        """input { name: "x" data_type: TYPE_STRING dims: -1 }
        output { name: "x" data_type: TYPE_STRING dims: -1 }""",
        "dict(x=get('x'))",
    ),
    "scale": (
        """input { name: "x" data_type: TYPE_FP32 dims: -1 }
        input { name: "by" data_type: TYPE_FP32 dims: 1 }
        output { name: "scaled" data_type: TYPE_FP32 dims: -1 }
        output { name: "negated" data_type: TYPE_FP32 dims: -1 }""",
        "dict(scaled=get('x') * get('by'), negated=-get('x'))",
    ),
}
MODEL_SOURCE = """
import sys
sys.path.append({packages!r})
import numpy as np
import triton_python_backend_utils as backend

def answer(request):
    get = lambda name: backend.get_input_tensor_by_name(request, name).as_numpy()
    return backend.InferenceResponse([backend.Tensor(*item) for item in {results}.items()])

class TritonPythonModel:
    def execute(self, requests):
        return [answer(request) for request in requests]
"""


def run(program, *arguments):
    """A program's exit status, and all that it printed."""
    environment = {"LD_LIBRARY_PATH": str(TOOLS / "lib"), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [TOOLS / "bin" / program, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    return done.returncode, done.stdout


def evaluate(imports, expression):
    """The value of an expression in the set's Python, by way of JSON."""
    status, output = run("python", "-c", f"import json, {imports}; print(json.dumps({expression}))")
    assert status == 0, output
    return json.loads(output)


def is_ready(client):
    with contextlib.suppress(grpc.RpcError):
        return client.call("ServerReady").ready
    return False


@contextlib.contextmanager
def real_triton(folder):
    """A Client of a Triton that has the MODELS, and whose only port is gRPC's, on loopback."""
    version, home, packages = evaluate(
        "sys, sysconfig as s", "[s.get_python_version(), sys.base_prefix, s.get_path('purelib')]"
    )
    for name, (config, results) in MODELS.items():
        (folder / "models" / name / "1").mkdir(parents=True)
        (folder / "models" / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')
        source = MODEL_SOURCE.format(packages=packages, results=results)
        (folder / "models" / name / "1/model.py").write_text(source)
    triton = pathlib.Path(packages) / "pytriton/tritonserver"
    backend = folder / "backends/python"
    backend.mkdir(parents=True)
    for part in ["backends/python", f"python_backend_stubs/{version}"]:
        for file in (triton / part).iterdir():
            (backend / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        triton / "bin/tritonserver",
        f"--model-repository={folder}/models",
        f"--backend-directory={folder}/backends",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
        f"--grpc-port={port}",
        *(f"--{kind}-address=127.0.0.1" for kind in ["grpc", "http", "metrics"]),
        *(f"--allow-{kind}=false" for kind in ["http", "metrics", "sagemaker", "vertex-ai"]),
    ]
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONHOME": home,
        "LD_LIBRARY_PATH": f"{home}/lib:{packages}/nvidia_pytriton.libs",
        # It has an S3 client, which must ask no cloud for credentials.
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with subprocess.Popen(command, env=environment) as process:
        try:
            with connect(f"127.0.0.1:{port}") as caller:
                client = Client(caller.channel)
                deadline = time.monotonic() + 120
                while not is_ready(client):
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.2)
                yield client
        finally:
            # It then ends its models' processes, and removes their shared memory.
            process.terminate()
