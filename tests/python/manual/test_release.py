"""The last release's Python client, manual and stored files work against this server.

The release's own tests of them are taken from git's history, and run on this binary.
"""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from serving import BINARY, ROOT

pytestmark = pytest.mark.verify

SUITES = {
    "client": ["client"],
    "guide": ["manual/test_getting_started.py"],
    "pages": ["manual/test_pages.py", "service/test_grpcurl.py"],
    "command line": ["cli"],
    "stored files": ["files/test_preload.py", "service/test_stored_programs.py"],
}
NPZ = "load an `.npz` with a member that is not an array"
# The release's tests that must now fail, each with the words in the changelog that say why.
CHANGED = {
    "client": {
        "test_only_the_arrays_of_an_archive_are_read[load]": NPZ,
        "test_what_is_not_a_weight_file_is_named_for_what_it_is"
        r"[load-m.zip-<lambda>-no \\.npy file]": NPZ,
        "test_the_client_is_released_with_the_server": "API revision 2",
    },
    "command line": {
        "test_every_kind_of_call_states_the_revision_that_it_needs": "`LoadStream`",
        "test_the_help_and_the_manual_list_every_command": "`tenside import`",
        "test_a_program_shows_its_steps_as_text": "says whether a program batches",
    },
}
# The release's tests start several servers in one folder, and expect each to be empty.
OLD_BEHAVIOUR = {"TENSIDE_STORE": "memory"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    commit = (ROOT / "proto/released.commit").read_text().strip()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    # The stand-in for CUDA must have every function that this server calls.
    shutil.rmtree(folder / "tests/cuda_stand_in")
    shutil.copytree(ROOT / "tests/cuda_stand_in", folder / "tests/cuda_stand_in")
    shutil.copy(ROOT / "tests/python/gpu/stand_in.py", folder / "tests/python/gpu")
    return folder


@pytest.mark.parametrize("suite", SUITES)
def test_only_what_the_changelog_lists_has_changed(release, suite, tmp_path):
    report = tmp_path / "report.xml"
    paths = [f"tests/python/{path}" for path in SUITES[suite]]
    flags = ["-m", "not verify and not soak", "--tb=short", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", *flags, *paths]
    # The release's pytest.ini puts its own client on the path.
    variables = os.environ | OLD_BEHAVIOUR | {"TENSIDE_TEST_BINARY": str(BINARY), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=release, env=variables, timeout=1800)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)

    cases = list(ElementTree.parse(report).iter("testcase"))
    outcomes = ("failure", "error", "skipped")
    failed = [case.get("name") for case in cases if any(part.tag in outcomes for part in case)]
    assert sorted(failed) == sorted(CHANGED.get(suite, {}))
    assert len(cases) > len(failed)


def test_the_changelog_has_each_change():
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    entries = [entry for tests in CHANGED.values() for entry in tests.values()]
    assert [entry for entry in [*entries, "`--store memory`"] if entry not in changelog] == []
