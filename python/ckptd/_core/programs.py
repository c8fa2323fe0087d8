"""Finds the programs that were installed with this package, which need not be on the PATH."""

import functools
import importlib.metadata
import os


@functools.cache
def daemon_program() -> bytes:
    """The path of `ckptd`. Empty if the package was installed without it."""
    try:
        files = importlib.metadata.files("ckptd") or []
    except importlib.metadata.PackageNotFoundError:
        return b""
    paths = (str(file.locate()) for file in files if file.name == "ckptd")
    return next((os.fsencode(path) for path in paths if os.access(path, os.X_OK)), b"")
