"""Finds the state in a directory from torch.distributed.checkpoint. It needs no PyTorch.

Its .metadata is a pickle that says where each value, and each chunk of a tensor, lies in the other files.
Each was written there with torch.save.
"""

import dataclasses
import importlib
import io
from pathlib import Path
from typing import Any

from ckptd._core.errors import Error
from ckptd._exchange.files import BadFileError, Files, reading, within
from ckptd._exchange.pickles import Call, read_pickle
from ckptd._exchange.torch_save import Window, read_saved, sizes_of
from ckptd._exchange.tree import Foreign, Shape, Stored

METADATA = ".metadata"
_LONGEST_LIST = 8_000_000


def _decompress(files: Files, path: Path, at: int, size: int, transforms: list[str]) -> tuple[Path, int, int]:
    if transforms != ["stream.zstd/1"]:
        raise Error(f'"{path}" was written through {transforms}. Load and save it again without that')
    try:
        zstandard = importlib.import_module("zstandard")
    except ImportError:
        raise Error(f'"{path}" is compressed. Install the zstandard package to read it') from None
    with path.open("rb") as file:
        try:
            return files.spool(zstandard.ZstdDecompressor().stream_reader(Window(file, at, size)))
        except zstandard.ZstdError as error:
            raise BadFileError(f"it cannot be decompressed ({error})") from None


class _Reader:
    """Finds the items that the metadata lists in the folder's other files."""

    def __init__(self, files: Files, folder: Path, storage_data: Call) -> None:
        self._files, self._folder = files, folder
        self._places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
        for index, place in storage_data.pairs():
            fields = index.fields()
            offset = fields.get("offset")
            self._places[fields["fqn"], None if offset is None else sizes_of(offset)] = place.fields()

    def item(self, name: str, offset: Shape | None) -> tuple[Path, Any]:
        place = self._places.get((name, offset))
        if place is None:
            part = "" if offset is None else f"the chunk at {list(offset)} of "
            raise BadFileError(f'it does not say which file holds {part}"{name}"')
        path = within(self._folder, place["relative_path"])
        at, size = sizes_of([place["offset"], place["length"]])
        with reading(path):
            self._files.number(path)
            if transforms := place.get("transform_descriptors"):
                return path, read_saved(self._files, *_decompress(self._files, path, at, size, transforms))
            return path, read_saved(self._files, path, at, size)

    def tensor(self, name: str, fields: dict[str, Any]) -> Stored | Foreign:
        properties = fields["properties"]
        # Older releases pickled the attributes, and newer ones a tuple that starts with the dtype.
        named = properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"]
        dtype = named.text.removeprefix("torch.")
        slices = []
        for chunk in fields["chunks"]:
            offset, shape = (sizes_of(chunk.fields()[key]) for key in ("offsets", "sizes"))
            if 0 in shape:
                continue
            path, part = self.item(name, offset)
            if isinstance(part, Foreign):
                return part
            if not isinstance(part, Stored) or (part.dtype, part.shape) != (dtype, shape):
                raise BadFileError(f'the chunk of "{name}" in "{path.name}" is not {dtype}{list(shape)}')
            slices.append(dataclasses.replace(part.slices[0], offset=offset))
        return Stored(dtype, sizes_of(fields["size"]), tuple(slices))


def _put(root: dict[Any, Any], path: tuple[str | int, ...], value: Any) -> None:
    """Sets the value at `path`, making containers on the way. A number in it is a position in a list."""
    node: Any = root
    for depth, key in enumerate(path, 1):
        if isinstance(node, list):
            if not isinstance(key, int) or not 0 <= key < _LONGEST_LIST:
                raise BadFileError(f"the path {path} has no place in a list")
            node += [None] * (key + 1 - len(node))
        else:
            node.setdefault(key, None)
        if depth == len(path):
            node[key] = value
        elif node[key] is None:
            node[key] = [] if isinstance(path[depth], int) else {}
        node = node[key]


def read_directory(files: Files, folder: Path) -> dict[Any, Any]:
    with reading(folder / METADATA):
        files.number(folder / METADATA)
        metadata = read_pickle(io.BytesIO((folder / METADATA).read_bytes()))
        if not isinstance(metadata, Call) or not metadata.name.endswith("checkpoint.metadata.Metadata"):
            raise BadFileError("it is not the metadata of a distributed checkpoint")
        fields = metadata.fields()
        reader = _Reader(files, folder, fields["storage_data"])
        paths = fields["planner_data"].fields() if isinstance(fields.get("planner_data"), Call) else {}
        root: dict[Any, Any] = {}
        for name, entry in fields["state_dict_metadata"].fields().items():
            is_tensor = entry.name.endswith(".TensorStorageMetadata")
            value = reader.tensor(name, entry.fields()) if is_tensor else reader.item(name, None)[1]
            path = paths.get(name, (name,))
            if not isinstance(path, tuple) or not path or not all(isinstance(key, str | int) for key in path):
                path = (name,)  # a custom planner keeps something else there
            _put(root, path, value)
        return root
