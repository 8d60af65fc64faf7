"""buildah builds each target of the Dockerfile over stand-in bases. It needs root."""

import json
import os
import pathlib
import re

import pytest
from deploy.programs import Refused, background, output, wait_for
from serving import ROOT

from deploy import stand_in_bases

pytestmark = pytest.mark.verify

BASES = {
    "BUILD_BASE": stand_in_bases.BUILD,
    "CPU_BASE": stand_in_bases.RUNTIME,
    "CUDA_BASE": stand_in_bases.RUNTIME,
}


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    assert os.geteuid() == 0, "debootstrap needs root"
    buildah = stand_in_bases.Buildah(tmp_path_factory.mktemp("image"))
    try:
        stand_in_bases.make(buildah)
        yield buildah
    finally:
        # Gigabytes, with mounts among them.
        buildah("rm", "--all")
        output("rm", "-rf", "--one-file-system", buildah.folder, timeout=600)


def build(buildah, target=None):
    """Gives the build's log. The image is named after its target, or else `default`."""
    return buildah(
        *("bud", "--pull-never", "--isolation=chroot", "--layers", "--format=docker"),
        *(f"--build-arg={name}={image}" for name, image in BASES.items()),
        *([f"--target={target}"] if target else []),
        *(buildah.policy, f"--tag={target or 'default'}", ROOT),
        timeout=3600,
    )


def configuration(buildah, image):
    return json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]


def container(buildah, image):
    return buildah("from", buildah.policy, "--pull-never", image)


def megabytes(buildah, image):
    tree = pathlib.Path(buildah("mount", container(buildah, image)))
    return sum(path.lstat().st_size for path in tree.rglob("*") if not path.is_dir()) / 1e6


def test_the_check_stage_calls_the_server_as_its_own_user(buildah):
    assert "check passed: user 65532 " in build(buildah, "check")


def test_the_cpu_image_is_the_default_and_is_small(buildah, capsys):
    build(buildah, "cpu")
    build(buildah)
    assert configuration(buildah, "default") == configuration(buildah, "cpu")

    whole, base = megabytes(buildah, "cpu"), megabytes(buildah, stand_in_bases.RUNTIME)
    with capsys.disabled():
        print(f"\nthe CPU image: {whole:.1f} MB, of which {base:.1f} MB are the stand-in base")
    # This leaves half of 60 MB to a real base.
    assert whole - base < 30


def test_the_cuda_image_differs_only_in_its_base_and_device(buildah):
    build(buildah, "cpu")
    build(buildah, "cuda")
    cpu, cuda = configuration(buildah, "cpu"), configuration(buildah, "cuda")
    assert set(cuda["Env"]) ^ set(cpu["Env"]) == {"TENSIDE_DEVICE=cuda:0"}
    for field in "User", "Entrypoint", "Cmd", "Healthcheck", "ExposedPorts", "Volumes":
        assert cuda[field] == cpu[field]

    # The stand-in has no CUDA, and the server says so rather than fall back to the CPU.
    loopback = ["--listen=127.0.0.1:0", "--monitor-listen=127.0.0.1:0"]
    with pytest.raises(Refused, match=r"libcuda|libnvrtc"):
        buildah("run", container(buildah, "cuda"), *cuda["Entrypoint"], *cuda["Cmd"], *loopback)


def test_the_health_check_follows_the_server(buildah, tmp_path):
    build(buildah, "cpu")
    image = configuration(buildah, "cpu")
    kind, *check = image["Healthcheck"]["Test"]
    assert (kind, check[-1]) == ("CMD", "127.0.0.1:9464")
    assert "TENSIDE_MONITOR_LISTEN=0.0.0.0:9464" in image["Env"]

    # The container shares this machine's network, so it takes free ports on loopback.
    serve = [
        *buildah.command,
        "run",
        container(buildah, "cpu"),
        *image["Entrypoint"],
        *image["Cmd"],
    ]
    serve += ["--listen=127.0.0.1:0", "--monitor-listen=127.0.0.1:0"]
    log, checker = tmp_path / "log", container(buildah, "cpu")
    with background(serve, log, env=buildah.environment):
        found = wait_for(lambda: re.search(r"monitoring on (\S+)\n", log.read_text()), "the server")
        buildah("run", checker, *check[:-1], found[1])
    with pytest.raises(Refused):
        buildah("run", checker, *check[:-1], found[1])
