"""Outside the checkout, the README's commands work and the packages do the guide's job."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import serving
from pages import assert_is_readme_answer, download_readme_model, follow, in_readme
from serving import ROOT

pytestmark = pytest.mark.verify

TOOLS = ROOT / ".tools"
UV = TOOLS / "uv/bin/uv"
CRATES = ["tenside", *(f"tenside-{folder.name}" for folder in (ROOT / "crates").iterdir())]


def run(*command, **options):
    subprocess.run([*map(str, command)], check=True, **options)


def lend_build(target, profile, *withheld):
    """Copies what the checkout has compiled, to save minutes. Cargo rebuilds what does not fit."""
    if (built := ROOT / "target" / profile).exists():
        ignore = shutil.ignore_patterns("incremental", *withheld)
        shutil.copytree(built, target / profile, ignore=ignore)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository whose one commit is the working tree, less what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--quiet", "--no-gpg-sign", "--message=Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def build_flags(tmp_path_factory):
    """One folder for both installs, and the profile whose dependencies the checkout has built."""
    target = tmp_path_factory.mktemp("target")
    folder = "release" if serving.BINARY.parent.name == "release" else "debug"
    profile = folder.replace("debug", "dev")
    lend_build(target, folder, "tenside*", "libtenside*", "examples")
    # What is under test is the packaging, so Tenside's own code is left unoptimised.
    unoptimised = [f"--config=profile.{profile}.package.{name}.opt-level=0" for name in CRATES]
    yield [f"--target-dir={target}", f"--profile={profile}", *unoptimised]
    shutil.rmtree(target)


@pytest.fixture(scope="module", params=["crate", "git"])
def binary(request, repository, build_flags, tmp_path_factory):
    place = tmp_path_factory.mktemp("server")
    if request.param == "crate":
        run("cargo", "package", "--locked", "--no-verify", f"--target-dir={place}", cwd=repository)
        unpacked = {}
        for crate in place.glob("package/*.crate"):
            with tarfile.open(crate) as archive:
                archive.extractall(place, filter="data")
            unpacked[crate.stem.rpartition("-")[0]] = place / crate.stem
        assert sorted(unpacked) == sorted(CRATES)
        source = ["--path", unpacked.pop("tenside")]
        # These stand in for the registry, so the lock file's entries for them cannot hold.
        source += [f'--config=patch.crates-io.{name}.path="{at}"' for name, at in unpacked.items()]
    else:
        source = ["--locked", "--git", repository.as_uri(), "tenside"]
    run("cargo", "install", f"--root={place}", *build_flags, *source, cwd=place)
    return place / "bin/tenside"


@pytest.fixture(scope="module")
def clients(repository, tmp_path_factory):
    """The `bin` folder of an environment for each source."""
    place = tmp_path_factory.mktemp("clients")
    run(UV, "build", "--system-certs", "-o", place, repository / "clients/python", cwd=place)
    [wheel] = place.glob("*.whl")
    packed = {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "service_pb2.pyi", "LICENSE-MIT", "LICENSE-APACHE"} <= packed

    url = f"tenside @ git+{repository.as_uri()}#subdirectory=clients/python"
    for name, source in {"wheel": wheel, "git": url}.items():
        run(UV, "venv", f"--python={sys.executable}", name, cwd=place)
        options = ["--system-certs", f"--python={place / name}", f"-c{ROOT}/requirements/dev.txt"]
        run(UV, "pip", "install", *options, source, "huggingface_hub", cwd=place)
    return {name: place / name / "bin" for name in ("wheel", "git")}


@pytest.mark.parametrize("client", ["wheel", "git"])
def test_an_installed_pair_does_the_job(binary, clients, client, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "BINARY", binary)
    folders = [binary.parent, clients[client], TOOLS / "programs/bin", os.defpath]
    path = os.pathsep.join(map(str, folders))
    with serving.serve(cwd=tmp_path) as server:
        variables = {"PATH": path, "PYTHONPATH": ""}
        output = follow(
            "docs/getting-started.md", server, tmp_path, variables, "print(ts.__file__)"
        )
    assert output.splitlines()[-1].startswith(str(clients[client].parent))


@pytest.fixture
def newcomer(repository, tmp_path):
    """Options that run a command in a fresh clone, without what make and pytest have set."""
    clone = tmp_path / "clone"
    run("git", "clone", "--quiet", repository, clone)
    # Cargo judges by file times. These files are the checkout's, so that its build fits them.
    for path in clone.rglob("*"):
        name = path.relative_to(clone)
        if name.parts[0] != ".git":
            os.utime(path, ns=((ROOT / name).stat().st_mtime_ns,) * 2)
    ours = ("TENSIDE_", "PYTEST_", "MAKE", "MFLAGS", "ARGS", "CARGO_TARGET_DIR")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    folders = [folder for folder in os.get_exec_path() if not folder.startswith(str(TOOLS))]
    yield {"cwd": clone, "env": variables | {"PATH": os.pathsep.join(folders)}, "shell": True}
    shutil.rmtree(clone)


def test_the_readme_starts_a_server_from_a_fresh_clone(newcomer):
    lend_build(newcomer["cwd"] / "target", "release")
    download_readme_model(newcomer["cwd"])
    start, call = in_readme("cargo run"), in_readme("grpcurl")
    # The usual port may be taken.
    newcomer["env"]["TENSIDE_LISTEN"] = "127.0.0.1:0"
    with subprocess.Popen(f"exec {start}", stdout=subprocess.PIPE, text=True, **newcomer) as server:
        try:
            ready, _, address = server.stdout.readline().strip().rpartition(" ")
            assert ready == "listening on"
            call = call.replace("127.0.0.1:50051", address)
            answer = subprocess.check_output(call, shell=True, text=True)
        finally:
            server.kill()
    embeddings = json.loads(answer)["outputs"]["embeddings"]
    assert_is_readme_answer(embeddings["shape"], embeddings["values"])


def test_the_readme_runs_the_tests_in_a_fresh_clone(newcomer):
    lend_build(newcomer["cwd"] / "target", "debug")
    # Every Python test is collected. To run them all from a fresh clone is the job of .ci/run.
    newcomer["env"]["PYTEST_ADDOPTS"] = "-k manual"
    assert subprocess.call(in_readme("make test"), **newcomer) == 0
