"""The lists that the page on development points to have what the scripts take."""

import re

from serving import ROOT


def test_the_installer_describes_every_set_of_tools():
    script = (ROOT / "scripts/install-tools").read_text()
    cases = re.findall(r"^([a-z][\w |-]*)\)$", script, re.M)
    described = re.findall(r"^#   ([\w-]+)  +\S", script, re.M)
    assert described and sorted(described) == sorted(" | ".join(cases).split(" | "))


def test_the_benchmarks_page_has_every_group_and_option():
    source = (ROOT / "bench/__main__.py").read_text()
    groups = " ".join(re.findall(r"^(?:GROUPS|ON_REQUEST) \+?= \[(.*?)\]", source, re.M | re.S))
    options = re.findall(r'"(--[\w-]+)"', source)
    listed = re.findall(r"^\| `([\w-]+)", (ROOT / "bench/README.md").read_text(), re.M)
    assert set(listed) == {*re.findall(r"\w+", groups), *options}
