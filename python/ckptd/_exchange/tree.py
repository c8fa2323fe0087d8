"""A state whose tensors lie in files, and its description for `ckpt import` (exchange/described.cpp)."""

import contextlib
import json
import os
import shutil
import stat
import struct
import tempfile
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ckptd._errors import CorruptCheckpoint, Error
from ckptd._exchange.optimizers import is_optimizer
from ckptd._exchange.pickles import FaultError
from ckptd._handlers import values as _values

_TAGS: dict[type, str] = {tuple: "tuple", OrderedDict: "OrderedDict", Counter: "Counter"}
_MOST_LEVELS = 128

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slice:
    """Where one box of a tensor lies. `at` and `strides` are in bytes."""

    file: int
    at: int
    offset: Shape
    shape: Shape
    strides: Shape


@dataclass(frozen=True, slots=True)
class Stored:
    dtype: str
    shape: Shape
    slices: tuple[Slice, ...]
    requires_grad: bool = False
    tag: str = "torch"


@dataclass(frozen=True, slots=True)
class Tagged:
    """A value in the form that a save gives it, which needs no PyTorch."""

    tag: str
    payload: str | Shape


@dataclass(frozen=True, slots=True)
class Foreign:
    """What cannot be rebuilt without running code."""

    what: str


class Files(contextlib.ExitStack):
    """The files that slices refer to, by number."""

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
        for path, (_, version) in self._seen.items():
            if _version(path) != version and (self._spool is None or path != self._spool[0]):
                raise Error(f'"{path}" changed while it was being read. Wait until it is complete')
        return list(self._seen)


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Error(f'"{path}" is not a regular file. Save its content to one')
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    """Puts the file's name to whatever reading it runs into."""
    cure = "Correct it, or copy or download it again"
    try:
        yield
    except FileNotFoundError:
        raise Error(f'"{path}" is missing. Check the name, or copy or download it again') from None
    except OSError as error:
        raise Error(f'cannot read "{path}": {error.strerror or error}') from None
    except (FaultError, zipfile.BadZipFile, zlib.error, EOFError) as fault:
        raise CorruptCheckpoint(f'cannot use "{path}": {fault}. {cure}') from None
    # A pickle may hold anything anywhere, so that a wrong one shows as any of these.
    except (ValueError, LookupError, AttributeError, TypeError, RuntimeError, struct.error) as error:
        raise CorruptCheckpoint(
            f'cannot use "{path}": it is not laid out as PyTorch writes it ({error!r:.200}). {cure}'
        ) from error


def within(folder: Path, name: Any) -> Path:
    """A file that an index names. It may be a link, as in Hugging Face's cache."""
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise FaultError(f'it names "{name}", which is not a file within its folder')
    return folder / path


class Description:
    def __init__(self, tree: Any) -> None:
        self.left_out: list[str] = []
        self.tensors: list[Any] = []
        self._numbers: dict[object, int] = {}
        self._tree = self._node(tree, ())

    def to_json(self, kind: str, origin: Path, files: list[Path]) -> bytes:
        fields = {
            "format": kind,
            "origin": os.fsencode(origin).hex(),
            "files": [os.fsencode(path).hex() for path in files],
            "tensors": self.tensors,
            "tree": self._tree,
        }
        return json.dumps(fields).encode()

    def _node(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _MOST_LEVELS:
            raise FaultError(f"it is nested more than {_MOST_LEVELS} levels deep")
        if isinstance(value, Stored):
            return ["tensor", value.tag, self._number(value, path), value.requires_grad]
        if isinstance(value, dict):
            node = ["dict", "optimizer:Optimizer" if is_optimizer(value) else _TAGS.get(type(value), "")]
            for key, item in value.items():
                content = self._node(item, (*path, key))
                if not isinstance(item, Foreign):
                    node += [self._node(key, path), content]
            return node
        if isinstance(value, list | tuple):
            items = (self._node(item, (*path, index)) for index, item in enumerate(value))
            return ["list", _TAGS.get(type(value), ""), *items]
        if isinstance(value, Foreign):
            self.left_out.append(f"{_spell(path)} ({value.what})")
            return None
        if value is None or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return value
        if isinstance(value, str):
            return ["string", "", value.encode(errors="surrogatepass").hex()]
        if isinstance(value, bytes):
            return ["bytes", "", value.hex()]
        if isinstance(value, float):
            return ["real", "", struct.pack("<d", value).hex()]
        packed: Any = value if isinstance(value, Tagged) else _values.pack(value)
        kind, _, *content = self._node(packed.payload, path)
        return [kind, packed.tag, *content]

    def _number(self, tensor: Stored, path: tuple[Any, ...]) -> int:
        """Views of the same bytes are tied."""
        identity = (tensor.dtype, tensor.shape, tensor.slices) if 0 not in tensor.shape else object()
        if identity not in self._numbers:
            self._numbers[identity] = len(self.tensors)
            slices = [[s.file, s.at, s.offset, s.shape, s.strides] for s in tensor.slices]
            self.tensors.append([_spell(path), tensor.dtype, tensor.shape, slices])
        return self._numbers[identity]


def _spell(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path)).encode(errors="backslashreplace").decode() or "the whole"
