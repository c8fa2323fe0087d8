"""The files that an import reads, and errors that name them."""

import contextlib
import shutil
import stat
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ckptd._core.errors import CorruptCheckpoint, Error


class BadFileError(Exception):
    """Says what is wrong with a file. `reading` adds its name."""


class Files(contextlib.ExitStack):
    """Numbers the files that a `Slice` may refer to. Leaving its context removes the temporary one."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Path, tuple[int, tuple[int, int, int]]] = {}
        self._spool: tuple[Path, IO[bytes]] | None = None

    def number(self, path: Path) -> int:
        if path not in self._seen:
            self._seen[path] = len(self._seen), _version(path)
        return self._seen[path][0]

    def spool(self, stream: IO[bytes]) -> tuple[Path, int, int]:
        """Copies what was compressed into a temporary file. Returns that file, the position and the size."""
        if self._spool is None:
            made = self.enter_context(tempfile.NamedTemporaryFile(prefix="ckptd-import-"))  # noqa: SIM115
            self._spool = Path(made.name), made
        path, out = self._spool
        at = out.tell()
        shutil.copyfileobj(stream, out)
        out.flush()
        return path, at, out.tell() - at

    def paths(self) -> list[Path]:
        """In the order of their numbers. Raises if one has changed since it got its number."""
        for path, (_, version) in self._seen.items():
            if _version(path) != version and (self._spool is None or path != self._spool[0]):
                raise Error(f'"{path}" changed while it was being read. Wait until it is complete')
        return list(self._seen)


def _version(path: Path) -> tuple[int, int, int]:
    """Changes when the file is written or replaced."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Error(f'"{path}" is not a regular file. Save its content to one')
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure within into an Error that names the file."""
    cure = "Correct it, or copy or download it again"
    try:
        yield
    except FileNotFoundError:
        raise Error(f'"{path}" is missing. Check the name, or copy or download it again') from None
    except OSError as error:
        raise Error(f'cannot read "{path}": {error.strerror or error}') from None
    except (BadFileError, zipfile.BadZipFile, zlib.error, EOFError) as problem:
        raise CorruptCheckpoint(f'cannot use "{path}": {problem}. {cure}') from None
    # A pickle may hold any value at any place, so a malformed one can raise any of these.
    except (ValueError, LookupError, AttributeError, TypeError, RuntimeError, struct.error) as error:
        raise CorruptCheckpoint(
            f'cannot use "{path}": it is not laid out as PyTorch writes it ({error!r:.200}). {cure}'
        ) from error


def within(folder: Path, name: Any) -> Path:
    """A file that an index names. It may be a link, as in Hugging Face's cache."""
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise BadFileError(f'it names "{name}", which is not a file within its folder')
    return folder / path
