"""Writes results as Markdown."""

import importlib.metadata
import os
import platform
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path


def _cpu_info() -> dict[str, str]:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def cpu_features() -> set[str]:
    cpu = _cpu_info()
    return set(cpu.get("flags", cpu.get("Features", "")).split())


def describe_machine(threads: int, rounds: int) -> str:
    cpu = _cpu_info()
    sets = [name for name in ("avx2", "avx512f", "avx512_vnni") if name in cpu_features()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return _paragraph(
        f"{cpu.get('model name', 'Unnamed CPU')} ({', '.join([platform.machine(), *sets])}), "
        f"{os.cpu_count()} logical cores, {memory:.0f} GiB, Linux {platform.release()}. "
        f"Each contender has {threads} threads, and its figure is the median of {rounds} turns."
    )


def with_version(label: str, package: str) -> str:
    return f"{label} {importlib.metadata.version(package)}"


def print_section(title: str, method: str, head: Sequence[str], rows: Iterable[list[str]]) -> None:
    """Prints each row as it comes."""
    print(f"\n## {title}\n\n{_paragraph(method)}\n\n{_row(head)}")
    print("|---|" + "--:|" * (len(head) - 1))
    for row in rows:
        print(_row(row), flush=True)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100)
