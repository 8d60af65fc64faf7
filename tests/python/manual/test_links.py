"""Every relative link in the Markdown files leads to a file, and to a heading in it."""

import collections
import os
import pathlib
import re
from urllib.parse import unquote

from serving import ROOT

GENERATED = {"target", "node_modules"}
# The end of an inline link or picture, or the definition of a reference.
LINK = re.compile(r"\]\(\s*([^\s)]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.M)
ABSOLUTE = re.compile(r"[a-z][a-z0-9+.-]*:")


def pages_under(root):
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and x not in GENERATED)
        yield from (pathlib.Path(folder, name) for name in sorted(files) if name.endswith(".md"))


def prose_of(page):
    """The page without its blocks of code."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", prose_of(page), re.M):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def leads_somewhere(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors_of(target)


def broken_links(root):
    return [
        f"{page.relative_to(root)}: {link}"
        for page in pages_under(root)
        for link in map("".join, LINK.findall(re.sub(r"`[^`]*`", "", prose_of(page))))
        if not ABSOLUTE.match(link) and not leads_somewhere(page, link)
    ]


def test_no_link_is_broken():
    assert ROOT / "docs/api.md" in pages_under(ROOT)
    broken = broken_links(ROOT)
    assert not broken, "\n".join(broken)


def test_missing_files_and_headings_are_found(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/b.md").write_text("# A caller's `files`\n## Twice\n## Twice\n[up](../a.md)\n")
    (tmp_path / "a.md").write_text(
        "# Top\n```sh\n# comment\nf[0](x)\n```\n`g[0](x)` [web](https://example.com/c.md)\n"
        "[`ok`](docs/b.md#a-callers-files) [ok](docs/b.md#twice-1) [ok](#top) [ok](docs)\n"
        "[two\nlines](c.md) [bad](docs/b.md#top) [bad](#comment) ![bad](d.svg)\n\n[bad]: e.md\n"
    )
    wanted = ["c.md", "docs/b.md#top", "#comment", "d.svg", "e.md"]
    assert broken_links(tmp_path) == [f"a.md: {link}" for link in wanted]
