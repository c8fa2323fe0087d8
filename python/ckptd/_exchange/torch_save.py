"""Finds the values and the tensors' bytes in what `torch.save` wrote. It needs no PyTorch."""

import dataclasses
import io
import json
import os
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ckptd import _native
from ckptd._core.errors import Error
from ckptd._exchange.files import BadFileError, Files, reading, within
from ckptd._exchange.pickles import DICT, PERSISTENT, Call, Name, read_pickle
from ckptd._exchange.tree import Foreign, Shape, Slice, Stored
from ckptd._handlers.kinds import tensors, torch_values
from ckptd._handlers.kinds.torch_values import Described

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_VALUES = 8_000_000
_MOST_BYTES = 1 << 30

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    # Of quantized tensors, which are left out.
    **dict.fromkeys(("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"),
    "QInt32": "int32",
}
_DICTS: dict[str, Callable[[], dict[Any, Any]]] = {
    DICT: dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": dict,
}
_NUMPY_SCALARS = dict(
    zip(["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"], "?bBhHiIqQefd", strict=True)
)
_TENSORS_LEFT_OUT = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor",
    "torch._utils._rebuild_qtensor": "a quantized tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "a tensor without data",
}

# A storage's file number, position and size in bytes, by its key.
Locate = Callable[[str], tuple[int, int, int]]


class Window(io.RawIOBase):
    """A part of an open file."""

    def __init__(self, file: IO[bytes], at: int, size: int) -> None:
        self._file, self._at, self._size, self._position = file, at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._size - self._position)]
        count = os.preadv(self._file.fileno(), [view], self._at + self._position) if view else 0
        self._position += count
        return count


def _item_bytes(dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return max(int(bits or 8) // 8, 1)


def _storage_dtype(storage_class: Name) -> str:
    return _STORAGES[storage_class.text.rpartition(".")[2].removesuffix("Storage")]


def sizes_of(value: Any) -> Shape:
    """The checked numbers of a pickled tuple or torch.Size."""
    sizes = tuple(value.arguments[0] if isinstance(value, Call) else value)
    if not all(type(size) is int and 0 <= size < 2**62 for size in sizes):
        raise BadFileError("a tensor's size, stride or offset is not a whole number from 0 up")
    return sizes


class _Builder:
    """Turns a pickle into plain values, `Stored` and `Foreign`."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._values = self._bytes = 0

    def build(self, node: Any) -> Any:
        # A small pickle can refer to its own parts so often that it expands beyond any memory.
        self._values += 1
        self._bytes += len(node) if isinstance(node, str | bytes | bytearray) else 0
        if self._values > _MOST_VALUES or self._bytes > _MOST_BYTES:
            raise BadFileError("it holds more than a checkpoint may")
        if isinstance(node, list | tuple):
            return type(node)([self.build(item) for item in node])
        if isinstance(node, Name):
            dtype = node.text.removeprefix("torch.")
            known = node.text.startswith("torch.") and dtype in _native.DTYPES
            return Described(torch_values.CONSTANT, dtype) if known else Foreign(node.text)
        return self._call(node) if isinstance(node, Call) else node

    def _call(self, call: Call) -> Any:
        arguments = call.arguments
        if call.name in _DICTS:
            made = _DICTS[call.name]()
            # Python 2 passed the entries as a list, and a Counter passes them as a dict.
            first = arguments[0] if arguments and isinstance(arguments[0], list | Call) else []
            for key, item in (first.pairs() if isinstance(first, Call) else first) + call.pairs():
                made[self.build(key)] = self.build(item)
            if isinstance(made, OrderedDict) and isinstance(call.state, Call):
                vars(made)["_metadata"] = self.build(call.state.fields().get("_metadata"))
            return (
                Foreign("a dict keyed by objects")
                if any(isinstance(k, Stored | Foreign) for k in made)
                else made
            )
        match call.name.removeprefix("torch._utils."):
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return self._tensor(call)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                data = self.build(arguments[0])
                if isinstance(data, Foreign):
                    return data
                return dataclasses.replace(data, tag=tensors.PARAMETER_TAG, requires_grad=bool(arguments[1]))
            case "_rebuild_device_tensor_from_cpu_tensor":
                return self.build(arguments[0])
            case "torch._tensor._rebuild_from_type_v2":
                # A wrapper such as DTensor has no bytes of its own.
                data = self.build(Call(arguments[0].text, arguments[2]))
                return data if isinstance(data, Stored) else Foreign(arguments[1].text)
            case "torch.Size":
                return Described(torch_values.SIZE, sizes_of(call))
            case "torch.device":
                return Described(torch_values.DEVICE, ":".join(map(str, self.build(arguments))))
            case "_codecs.encode":
                return str.encode(self.build(arguments[0]), "latin-1")
            case "builtins.bytes" | "builtins.bytearray":
                data = b"".join(self.build(arguments[:1]))
                return data if call.name == "builtins.bytes" else bytearray(data)
            case "builtins.set" | "builtins.frozenset":
                items = self.build(arguments[0] if arguments else call.items)
                return set(items) if call.name == "builtins.set" else frozenset(items)
            case "builtins.complex":
                return complex(*arguments)
            case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar":
                dtype, data = arguments[0], self.build(arguments[1])
                if (
                    isinstance(data, bytes)
                    and dtype.arguments[0] in _NUMPY_SCALARS
                    and dtype.state[1] in "<|"
                ):
                    return struct.unpack("<" + _NUMPY_SCALARS[dtype.arguments[0]], data)[0]
        return Foreign(
            _TENSORS_LEFT_OUT.get(call.name, "a NumPy array" if call.name.startswith("numpy.") else call.name)
        )

    def _tensor(self, call: Call) -> Stored | Foreign:
        """From the arguments of one of the versions of `torch._utils._rebuild_tensor`."""
        storage, first, size, stride, *rest = call.arguments
        _, storage_class, key, _, count, *view = storage.arguments
        dtype = _storage_dtype(storage_class)
        file, at, size_bytes = self._locate(key)
        if size_bytes != count * _item_bytes(dtype):
            raise BadFileError(f"storage {key} has {size_bytes} bytes, but should hold {count} of {dtype}")
        if call.name.endswith("v3"):
            dtype = rest.pop(2).text.removeprefix("torch.")
        if dtype not in _native.DTYPES:
            return Foreign(f"a tensor of {dtype}")
        if len(rest) > 2 and rest[2] is not None and any(rest[2].fields().values()):
            return Foreign("a conjugated or negated view")
        if view and view[0] is not None:
            first += view[0][1]
        item = _item_bytes(dtype)
        shape, strides, (first,) = sizes_of(size), sizes_of(stride), sizes_of([first])
        last = first + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * item > size_bytes:
            raise BadFileError(f"a tensor of shape {list(shape)} reaches beyond storage {key}")
        place = Slice(
            file, at + first * item, (0,) * len(shape), shape, tuple(step * item for step in strides)
        )
        return Stored(dtype, shape, (place,), requires_grad=bool(rest and rest[0]))


def _build(pickle: Any, locate: Locate) -> Any:
    try:
        return _Builder(locate).build(pickle)
    except RecursionError:
        raise BadFileError("it is nested too deeply, or contains itself") from None


def _check_crc(stream: IO[bytes], record: zipfile.ZipInfo) -> None:
    if record.CRC == 0:  # PyTorch can be told to compute none
        return
    crc = 0
    for done in range(0, record.file_size, 1 << 20):
        crc = zlib.crc32(stream.read(min(1 << 20, record.file_size - done)), crc)
    if crc != record.CRC:
        raise BadFileError(f'the record "{record.filename}" fails its checksum')


def _read_zip(files: Files, path: Path, start: int, stream: IO[bytes]) -> Any:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise BadFileError("it is truncated or damaged: the zip archive's directory cannot be read") from None
    records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in records:
        raise BadFileError("it is a zip archive, but not one from torch.save")
    places: dict[str, tuple[int, int, int]] = {}

    def locate(key: str) -> tuple[int, int, int]:
        if key in places:
            return places[key]
        record = records.get(f"data/{key}")
        if record is None:
            raise BadFileError(f"it lacks storage {key}")
        if record.compress_type == zipfile.ZIP_STORED:
            stream.seek(record.header_offset)
            magic, name_bytes, extra_bytes = struct.unpack("<4s22xHH", stream.read(30))
            if magic != ZIP_MAGIC:
                raise BadFileError(f'the header of the record "{record.filename}" is damaged')
            at = stream.seek(name_bytes + extra_bytes, os.SEEK_CUR)
            _check_crc(stream, record)
            places[key] = files.number(path), start + at, record.file_size
        else:
            with archive.open(record) as compressed:
                spool, at, size = files.spool(compressed)
            places[key] = files.number(spool), at, size
        return places[key]

    def content(name: str) -> bytes:
        record = records[name]
        if record.CRC == 0:
            del record.CRC  # zipfile then checks none
        return archive.read(record)

    if "byteorder" in records and content("byteorder") != b"little":
        raise Error(f'"{path}" is from a big-endian machine. Load and save it again with PyTorch')
    return _build(read_pickle(io.BytesIO(content("data.pkl"))), locate)


def _storage_dtypes(pickle: Any) -> dict[str, str]:
    dtypes, seen, todo = {}, set(), [pickle]
    while todo:
        node = todo.pop()
        if not isinstance(node, Call | list | tuple) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Call) and node.name == PERSISTENT and node.arguments[0] == "storage":
            dtypes[node.arguments[2]] = _storage_dtype(node.arguments[1])
        todo += [node.arguments, node.state, node.items] if isinstance(node, Call) else node
    return dtypes


def _read_legacy(file: int, start: int, size: int, stream: IO[bytes]) -> Any:
    """Before PyTorch 1.6: five pickles, and then each storage after its number of elements."""
    try:
        magic = read_pickle(stream)
    except BadFileError:
        magic = None
    if magic != _LEGACY_MAGIC:
        raise BadFileError("it is not a file from torch.save" if size > 0 else "it is empty")
    _, machine, pickle, keys = (read_pickle(stream) for _ in range(4))
    if not machine.fields()["little_endian"]:
        raise BadFileError("it is from a big-endian machine")
    dtypes, places = _storage_dtypes(pickle), {}
    for key in keys:
        at = stream.tell() + 8
        size_bytes = int.from_bytes(stream.read(8), "little") * _item_bytes(dtypes[key])
        if at + size_bytes > size:
            raise BadFileError(f"it is truncated within storage {key}")
        places[key] = file, start + at, size_bytes
        stream.seek(at + size_bytes)
    return _build(pickle, places.__getitem__)


def read_saved(files: Files, path: Path, start: int = 0, size: int | None = None) -> Any:
    """What one `torch.save` wrote into the file, or into that part of it."""
    number = files.number(path)
    with path.open("rb") as file:
        available = os.fstat(file.fileno()).st_size - start
        size = available if size is None else size
        if size > available:
            raise BadFileError(f"it is truncated: at least {size - available} bytes are missing")
        stream = io.BufferedReader(Window(file, start, size))
        if stream.peek(4).startswith(ZIP_MAGIC):
            return _read_zip(files, path, start, stream)
        return _read_legacy(number, start, size, stream)


def read_file(files: Files, path: Path) -> Any:
    with reading(path):
        return read_saved(files, path)


def read_shards(files: Files, index: Path) -> dict[str, Any]:
    """The files of a pytorch_model.bin.index.json."""
    with reading(index):
        files.number(index)
        try:
            weights = json.loads(index.read_bytes())["weight_map"]
        except ValueError as error:
            raise BadFileError(f"it is not valid JSON ({error})") from None
        names = dict.fromkeys(weights.values())
        shards = {name: read_file(files, within(index.parent, name)) for name in names}
        listed, held = set(weights.items()), {(key, name) for name in shards for key in shards[name]}
        for key, name in sorted(listed ^ held):
            if (key, name) in listed:
                raise BadFileError(f'it puts "{key}" in "{name}", which lacks it')
            raise BadFileError(f'"{name}" holds "{key}", which the index does not list for that file')
        return {key: shards[name][key] for key, name in weights.items()}
