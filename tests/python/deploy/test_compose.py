"""Compose reads the files, and the real server starts with the settings that it finds."""

import json
import re

import grpc
import numpy as np
import pytest
from deploy.programs import output
from serving import ROOT

pytestmark = pytest.mark.ci

FILES = {"cpu": ["compose.yaml"], "cuda": ["compose.yaml", "compose.gpu.yaml"]}


@pytest.mark.parametrize("target", FILES)
def test_the_service_starts_and_wants_a_token(target, start, tmp_path):
    files = [f"--file={ROOT}/deploy/compose/{name}" for name in FILES[target]]
    project = json.loads(output("docker-compose", *files, "config", "--format=json"))
    service = project["services"]["tenside"]
    assert (service["build"]["context"], service["build"]["target"]) == (str(ROOT), target)
    assert re.search(rf"^FROM .* AS {target}$", (ROOT / "Dockerfile").read_text(), re.M)
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}

    [secret], [models, store] = service["secrets"], service["volumes"]
    assert store["type"] == "volume" and store["source"] in project["volumes"]
    # A new volume belongs to the image's user only at this path.
    assert f"\nVOLUME {store['target']}\n" in (ROOT / "Dockerfile").read_text()
    (tmp_path / "tokens").write_text("tester write a-token-for-this-test\n")
    variables = {
        name: value.replace(secret["target"], f"{tmp_path}/tokens")
        .replace(models["target"], str(tmp_path))
        .replace(store["target"], f"{tmp_path}/store")
        for name, value in service["environment"].items()
    }
    client = start(env=variables)
    with pytest.raises(grpc.RpcError) as caught:
        client.call("GetServerInfo")
    assert caught.value.code().name == "UNAUTHENTICATED"
    client.metadata.append(("authorization", "Bearer a-token-for-this-test"))
    client.call("GetServerInfo")
    client.upload("shared/w", np.ones(1))
    assert (tmp_path / "store/tenside.format").exists()
