"""Hands a state whose tensors lie in files to `ckpt import`, as JSON. exchange/described.cpp reads it.

The handlers decide how each value is stored, just as in a save. This only spells out what they return.
"""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptd._core.nodes import Node
from ckptd._exchange.files import BadFileError
from ckptd._exchange.tree import Foreign, Stored
from ckptd._handlers.kinds import optimizers
from ckptd._handlers.pack import Packer

_MOST_LEVELS = 128

_Path = tuple[Any, ...]


class Description:
    """Of `tree`, which is to lie at the path `under` in the state. It changes `tree`'s optimizers."""

    def __init__(self, tree: Any, under: str) -> None:
        self.left_out: list[str] = []
        self.tensors: list[Any] = []
        self._tensor_numbers: dict[object, int] = {}
        self._packer = Packer(None, allow_pickle=False, target=False)
        dicts = list(_dicts(tree, "".join(f"{level}." for level in under.split("/") if level)))
        for _, each in dicts:
            if optimizers.is_state_dict(each):
                optimizers.name_parameters_by_path(each, dicts)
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

    def _node(self, value: Any, path: _Path) -> Any:
        if len(path) > _MOST_LEVELS:
            raise BadFileError(f"it is nested more than {_MOST_LEVELS} levels deep")
        if isinstance(value, Stored):
            return ["tensor", value.tag, self._tensor_number(value, path), value.requires_grad]
        if isinstance(value, Foreign):
            self.left_out.append(f"{_path_text(path)} ({value.what})")
            return None
        if value is None or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return value
        is_optimizer = optimizers.is_state_dict(value)
        packed = optimizers.pack_state_dict(value) if is_optimizer else self._packer(value, False)
        tag, payload = (packed.tag, packed.payload) if isinstance(packed, Node) else ("", packed)
        kind, content = self._content(payload, path)
        return [kind, tag, *content]

    def _content(self, payload: Any, path: _Path) -> tuple[str, list[Any]]:
        if isinstance(payload, dict):
            keys_and_items = []
            for key, item in payload.items():
                node = self._node(item, (*path, key))
                if not isinstance(item, Foreign):
                    keys_and_items += [self._node(key, path), node]
            return "dict", keys_and_items
        if isinstance(payload, list):
            return "list", [self._node(item, (*path, index)) for index, item in enumerate(payload)]
        # As hex, since JSON would lose lone surrogates and a NaN's bits.
        if isinstance(payload, str):
            return "string", [payload.encode(errors="surrogatepass").hex()]
        if isinstance(payload, float):
            return "real", [struct.pack("<d", payload).hex()]
        return "bytes", [payload.hex()]

    def _tensor_number(self, tensor: Stored, path: _Path) -> int:
        """Views of the same bytes get the same number, and so stay tied."""
        identity = (tensor.dtype, tensor.shape, tensor.slices) if 0 not in tensor.shape else object()
        if identity not in self._tensor_numbers:
            self._tensor_numbers[identity] = len(self.tensors)
            slices = [[s.file, s.at, s.offset, s.shape, s.strides] for s in tensor.slices]
            self.tensors.append([_path_text(path), tensor.dtype, tensor.shape, slices])
        return self._tensor_numbers[identity]


def _dicts(value: Any, prefix: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each dict after its dotted path, but none of those within an optimizer's state dict."""
    if isinstance(value, dict):
        yield prefix, value
    if isinstance(value, dict | list | tuple) and not optimizers.is_state_dict(value):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dicts(child, f"{prefix}{key}.")


def _path_text(path: _Path) -> str:
    return "/".join(map(str, path)).encode(errors="backslashreplace").decode() or "the whole"
