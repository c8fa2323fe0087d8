"""The reference pages say what the code says."""

import ast
import dataclasses
import functools
import re
import runpy

import manual
import pytest
from programs import ROOT, ckpt

SOURCE_FOLDERS = ("cli", "common", "daemon", "exchange", "libclient", "python", "remote", "store")


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts/api_reference.py"))


def test_the_api_page_is_current(reference):
    assert reference["PAGE"].read_text() == reference["page"](), "run scripts/api_reference.py"


def test_every_public_name_and_field_is_described(reference):
    missing = []
    for name, value in reference["entries"]():
        text = ast.get_docstring(reference["definition"](value)) or ""
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        missing += [name] * (not text)
        missing += [f"{name}.{field.name}" for field in fields if f"`{field.name}`" not in text]
    assert not missing


@functools.cache
def sources():
    """Each file's text, with adjacent string literals joined."""
    paths = [path for top in SOURCE_FOLDERS for path in (ROOT / top).rglob("*")]
    texts = [path.read_text() for path in paths if path.suffix in (".cpp", ".hpp", ".py")]
    return [re.sub(r'"\s*\n\s*f?"', "", text) for text in texts]


def is_in_the_source(message):
    """Its fragments must stand in one file, in order."""
    pattern = re.compile(".*?".join(re.escape(part.strip()) for part in message.split("...")), re.DOTALL)
    return any(pattern.search(text) for text in sources())


def test_each_quoted_error_is_one_that_the_code_has():
    tokens = manual.parse("docs/errors.md")
    first_cells = [
        tokens[index + 2]
        for index, token in enumerate(tokens)
        if token.type == "tr_open" and tokens[index + 1].type == "td_open"
    ]
    quotes = [child.content for cell in first_cells for child in cell.children if child.type == "code_inline"]
    assert len(quotes) == len(first_cells) > 0
    assert [quote for quote in quotes if not is_in_the_source(quote)] == []


def test_operations_lists_every_verb():
    verbs = re.findall(r"^  ([a-z][a-z-]+)  ", ckpt("--help").stdout, re.MULTILINE)
    page = (ROOT / "docs/operations.md").read_text()
    listed = re.findall(r"`([a-z-]+)", "".join(re.findall(r"^\| (`.*?) \| ", page, re.MULTILINE)))
    assert "ls" in verbs
    assert set(verbs) - set(listed) == set()


def test_each_config_in_the_manual_is_valid(tmp_path):
    tokens = [token for page in ROOT.glob("docs/*.md") for token in manual.parse(page)]
    configs = [token.content for token in tokens if token.info == "toml"]
    assert configs
    for config in configs:
        (tmp_path / "shown.toml").write_text(config)
        ckpt("config", tmp_path / "shown.toml")
