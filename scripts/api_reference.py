"""Writes docs/api.md from the docstrings of the installed package."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ckptd

PAGE = Path(__file__).parents[1] / "docs/api.md"
# These come first. The other names follow in alphabetical order.
MOST_USED = ["Checkpointer", "Save", "Restored", "load", "CheckpointInfo"]
WIDTH = 100

HEAD = """\
# Python API

<!-- Made by scripts/api_reference.py. Edit the docstrings, and run that. -->

These are the public names of `ckptd`, with the text that `help()` shows.
[Saving and restoring state](state.md) shows how they fit together, and [Integrations](integrations.md) has
the adapters.

In the signatures, `PathLike` is a string or a path. `Step` is a step's number, a `CheckpointInfo`, `"best"`,
`"healthy"`, or `None` for the newest.
"""


def entries() -> Iterator[tuple[str, Any]]:
    """Each public name, followed by its public methods and properties."""
    for name in MOST_USED + sorted(set(ckptd.__all__) - set(MOST_USED), key=str.lower):
        value = getattr(ckptd, name)
        yield name, value
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if not key.startswith("_") and inspect.isfunction(function_of(member)):
                yield f"{name}.{key}", member


def function_of(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "__func__", member)


def definition(value: Any) -> Any:
    """From the source, where annotations read the same under every Python, and no docstring is made up."""
    return ast.parse(textwrap.dedent(inspect.getsource(function_of(value)))).body[0]


def call(name: str, function: ast.FunctionDef) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    parameters = [parameter(*each) for each in zip(given.args, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        parameters.append("*" + (ast.unparse(given.vararg) if given.vararg else ""))
    parameters += map(parameter, given.kwonlyargs, given.kw_defaults)
    parameters += [f"**{ast.unparse(given.kwarg)}"] if given.kwarg else []
    parameters = [each for each in parameters if each not in ("self", "cls")]
    line = f"{name}({', '.join(parameters)}){result(function, ' ->')}"
    if len(line) <= WIDTH:
        return line
    return "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), ")", result(function, " ->")])


def result(function: ast.FunctionDef, arrow: str) -> str:
    annotation = ast.unparse(function.returns).strip("'") if function.returns else "None"
    return "" if annotation == "None" else f"{arrow} {annotation}"


def signature(name: str, value: Any) -> str:
    node = definition(value)
    if isinstance(value, property | functools.cached_property):
        return name + result(node, ":")
    if not inspect.isclass(value):
        return call(name, node)
    if issubclass(value, Exception):
        return f"class {name}({value.__bases__[0].__name__})"
    for each in node.body:
        if isinstance(each, ast.FunctionDef) and each.name == "__init__":
            return call(name, each)
    fields = "".join(f"\n    {ast.unparse(each)}" for each in node.body if isinstance(each, ast.AnnAssign))
    return f"class {name}:{fields}" if fields else f"{name}()"


def page() -> str:
    index = ", ".join(f"[`{name}`](#{name.lower()})" for name, _ in entries() if "." not in name)
    sections = [HEAD, textwrap.fill(index, 120) + "\n"]
    for name, value in entries():
        text = ast.get_docstring(definition(value)) or ""
        level = "###" if "." in name else "##"
        sections.append(f"{level} {name}\n\n```text\n{signature(name, value)}\n```\n\n{text}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
