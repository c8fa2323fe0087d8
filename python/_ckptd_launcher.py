"""The `ckpt` and `ckptd` commands of a self-contained wheel, whose programs must lie beside their libraries.

It is outside the package, which would take longer to import than most commands take to run.
"""

import os
import sys


def _become(name: str, arguments: list[str]) -> None:
    program = os.path.join(os.path.dirname(__file__), "ckptd.scripts", name)
    os.execv(program, [sys.argv[0], *arguments])


def ckpt() -> None:
    arguments = sys.argv[1:]
    # After `pip install --user`, nothing else says which Python has the package.
    if arguments[:1] == ["selftest"] and not any(word.startswith("--python") for word in arguments):
        arguments[1:1] = ["--python", sys.executable]
    _become("ckpt", arguments)


def ckptd() -> None:
    _become("ckptd", sys.argv[1:])
