"""Every relative link of every Markdown file leads to a file, and to a heading in it."""

import collections
import functools
import re
from urllib.parse import unquote, urlsplit

import manual
from programs import ROOT

_NOT_OURS = ("build", "dist", "runs")
PAGES = sorted(
    [*ROOT.glob("*.md")]
    + [
        page
        for top in ROOT.iterdir()
        if top.is_dir() and not top.name.startswith(".") and top.name not in _NOT_OURS
        for page in top.rglob("*.md")
    ]
)


@functools.cache
def anchors(page):
    """As GitHub makes them."""
    tokens, seen, found = manual.parse(page), collections.Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def links(page):
    """Each relative one, as it is written, with its file and its anchor."""
    for token in manual.parse(page):
        for child in token.children or ():
            address = child.attrs.get("href") or child.attrs.get("src")
            if address and not (url := urlsplit(address)).scheme:
                yield address, (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def broken_links(page):
    return [
        address
        for address, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_no_link_is_broken():
    assert ROOT / "docs/tutorial.md" in PAGES
    assert [(str(page.relative_to(ROOT)), link) for page in PAGES for link in broken_links(page)] == []


def test_a_missing_file_picture_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `save` call, again\n[a](#the-save-call-again) [b](page.md#gone) ![c](gone.svg)\n\n"
        "| x |\n| --- |\n| [d](gone.md) `[e](code.md)` |\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.svg", "gone.md"]


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/*.md")) - {file for _, file, _ in links(ROOT / "README.md")} == set()
