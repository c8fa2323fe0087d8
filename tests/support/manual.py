"""The manual's pages, read as a user reads them: headings, links, files to save and commands to type."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt
from programs import ROOT

_MARKDOWN = MarkdownIt("commonmark").enable("table")


def parse(path):
    return _MARKDOWN.parse((ROOT / path).read_text())


@dataclass
class Block:
    language: str
    text: str
    file: str | None
    """The name under which the paragraph before it says to save it."""


def blocks(path, section=None):
    """The code blocks of a page, or of the section with that title."""
    found, title, paragraph = [], None, ""
    tokens = parse(path)
    for before, token in zip([tokens[0], *tokens], tokens, strict=False):
        if token.type == "inline":
            paragraph = token.content
            title = token.content if before.type == "heading_open" else title
        elif token.type == "fence":
            name = re.search(r"[Ss]ave\s+(?:it|this)\s+as\s+`(\S+)`:$", paragraph)
            if section in (None, title):
                found.append(Block(token.info, token.content, name and name[1]))
            paragraph = ""
    assert found, f"{path} has no code in {section}"
    return found


def save_files(blocks, folder):
    """`folder` is the home directory too. Returns the commands among the blocks."""
    for block in blocks:
        if block.file:
            path = folder / block.file.removeprefix("~/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.text)
    return [block.text for block in blocks if block.language == "sh"]
