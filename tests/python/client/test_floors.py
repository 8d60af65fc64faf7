import re

from serving import ROOT


def test_the_floors_that_are_tested_are_those_that_the_package_declares():
    project = (ROOT / "clients/python/pyproject.toml").read_text().partition("[project]")[2]
    declared = re.findall(r'"([\w-]+)>=([\d.]+)"', project)
    pinned = dict(re.findall(r"(.+)==(.+)", (ROOT / "requirements/floors.txt").read_text()))
    assert len(declared) == 5
    for name, floor in declared:
        assert pinned[name.replace("_", "-")] in (floor, f"{floor}.0")
    python = re.search(r'requires-python = ">=([\d.]+)"', project)[1]
    assert f"python={python}." in (ROOT / "requirements/floors.conda.txt").read_text()
