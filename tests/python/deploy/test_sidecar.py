"""The real server starts with the sidecar's settings, and serves as the manifest expects."""

import io

import numpy as np
import pytest
from deploy.local_pod import LocalPod
from deploy.programs import output
from serving import BINARY
from wire import connect

from deploy import manifests

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_the_probes_pass_and_the_model_server_gets_through(variant, tmp_path_factory):
    spec = manifests.sidecar(variant)["Deployment/model-server"]["spec"]["template"]["spec"]
    [tenside], [model_server] = spec["initContainers"], spec["containers"]
    weights, file = np.arange(4, dtype=np.float32), io.BytesIO()
    np.save(file, weights)
    sources = {"models": {"weights.npy": file.getvalue()}}
    # A socket's path has to be short.
    pod = LocalPod("pod", spec, tenside, tmp_path_factory.mktemp("pod"), sources)

    # The second start finds the socket that a killed container left.
    for _ in range(2):
        with pod.running(), connect(f"{pod.address}:50051") as client:
            assert pod.passes("readiness") and pod.passes("liveness")
            client.call("Load", volume="models", path="weights.npy", prefix="shared/")
            client.call("Save", volume="scratch", path="out.npy", tensors={"w": "shared/weights"})
            np.testing.assert_array_equal(np.load(pod.mounts["/scratch"] / "out.npy"), weights)
            assert "shared/weights" in output(BINARY, "ls", env=pod.variables(model_server))
            pod.process.kill()


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_writing_over_a_loaded_file_changes_no_answer(variant, tmp_path_factory):
    spec = manifests.sidecar(variant)["Deployment/model-server"]["spec"]["template"]["spec"]
    [tenside] = spec["initContainers"]
    pod = LocalPod("pod", spec, tenside, tmp_path_factory.mktemp("pod"), {"models": {}})
    path = pod.mounts["/models"] / "weights.npy"
    weights = np.arange(100_000, dtype=np.float32)
    np.save(path, weights)

    with pod.running(), connect(f"{pod.address}:50051") as client:
        client.call("Load", volume="models", path="weights.npy", prefix="shared/")
        for replacement in (weights + 1, weights[:1]):
            np.save(path, replacement)
            np.testing.assert_array_equal(client.download("shared/weights"), weights)
