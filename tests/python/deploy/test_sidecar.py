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

STORE = "store-model-server-0"
NO_FILES = {"models": {}, STORE: {}}


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_the_probes_pass_and_the_model_server_gets_through(variant, tmp_path_factory):
    spec = manifests.first_pod(variant)
    [tenside], [model_server] = spec["initContainers"], spec["containers"]
    weights, file = np.arange(4, dtype=np.float32), io.BytesIO()
    np.save(file, weights)
    sources = {"models": {"weights.npy": file.getvalue()}, STORE: {}}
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
    spec = manifests.first_pod(variant)
    [tenside] = spec["initContainers"]
    pod = LocalPod("pod", spec, tenside, tmp_path_factory.mktemp("pod"), NO_FILES)
    path = pod.mounts["/models"] / "weights.npy"
    weights = np.arange(100_000, dtype=np.float32)
    np.save(path, weights)

    with pod.running(), connect(f"{pod.address}:50051") as client:
        client.call("Load", volume="models", path="weights.npy", prefix="shared/")
        for replacement in (weights + 1, weights[:1]):
            np.save(path, replacement)
            np.testing.assert_array_equal(client.download("shared/weights"), weights)


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_a_pod_with_the_same_claim_has_what_a_killed_one_was_given(variant, tmp_path_factory):
    spec = manifests.first_pod(variant)
    [tenside] = spec["initContainers"]
    old, new = (
        LocalPod("pod", spec, tenside, tmp_path_factory.mktemp("pod"), NO_FILES) for _ in "ab"
    )
    # As on a new disk.
    (old.mounts["/var/lib/tenside"] / "lost+found").mkdir()
    with old.running(), connect(f"{old.address}:50051") as client:
        client.upload("shared/w", np.arange(3))
        old.process.kill()

    old.mounts["/var/lib/tenside"].replace(new.mounts["/var/lib/tenside"])
    with new.running(), connect(f"{new.address}:50051") as client:
        assert client.download("shared/w").tolist() == [0, 1, 2]
