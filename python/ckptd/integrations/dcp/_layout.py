"""Where the items of torch.distributed.checkpoint lie in a state tree.

Tensors are nested as they were in the state dict. Other values lie at the root under their flat names, since
ranks' trees are merged key by key only where they hold tensors. An index says what there is, because DCP
plans a load before it reads.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import WriteItem

from ckptd._core.nodes import SHARDS, Node
from ckptd._core.shards import Shard
from ckptd._handlers.classes import class_name
from ckptd._handlers.kinds import tensor_subclasses

INDEX = "dcp_index"  # each flat name's Entry, as JSON

Path = tuple[str | int, ...]


def subclass_of(tensor: torch.Tensor | None) -> str | None:
    """The name of its class, if it is made of other tensors, as a quantized one is."""
    return class_name(type(tensor)) if tensor_subclasses.HANDLER.matches(tensor) else None


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Such a subclass need not implement `detach`."""
    return tensor if subclass_of(tensor) else tensor.detach()


class Entry(NamedTuple):
    """One item of the index. `path` is where it lay in the state dict before DCP flattened that."""

    path: Path
    dtype: str | None = None  # None for what is no tensor
    shape: tuple[int, ...] = ()
    subclass: str | None = None  # of a tensor that is stored as its inner tensors

    @classmethod
    def of(cls, item: WriteItem, paths: Any, tensor: torch.Tensor | None = None) -> "Entry":
        """`paths` is the plan's `planner_data`. The default planner keeps each name's path there."""
        name = item.index.fqn
        path = paths.get(name) if isinstance(paths, Mapping) else None
        if not isinstance(path, tuple) or ".".join(map(str, path)) != name:
            path = (name,)
        if (data := item.tensor_data) is None:
            return cls(path)
        dtype = data.properties.dtype if tensor is None else tensor.dtype
        return cls(path, str(dtype).removeprefix("torch."), tuple(data.size), subclass_of(tensor))

    @classmethod
    def parse(cls, text: str) -> "Entry":
        path, dtype, shape, *subclass = json.loads(text)
        return cls(tuple(path), dtype, tuple(shape), *subclass)

    @property
    def place(self) -> Path:
        """Where it lies in the stored tree."""
        return self.path if self.dtype else (".".join(map(str, self.path)),)

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = vars(torch)[self.dtype or ""]
        return dtype


def metadata_of(index: Mapping[str, Entry]) -> Metadata:
    """Each tensor is one chunk, so each box of the reader makes one request, and ckptd reshards."""
    described: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
    for name, entry in index.items():
        size = torch.Size(entry.shape)
        whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        described[name] = (
            TensorStorageMetadata(TensorProperties(entry.torch_dtype), size, [whole])
            if entry.dtype
            else BytesStorageMetadata()
        )
    return Metadata(described, planner_data={name: entry.path for name, entry in index.items()})


def node_of(entry: Entry, boxes: list[tuple[torch.Tensor, torch.Size]]) -> Any:
    """What the tree holds for one rank's boxes of a tensor, which come each with its offset."""
    if len(boxes) == 1 and boxes[0][0].shape == entry.shape:
        return boxes[0][0]
    shards = [Shard(tensor, entry.shape, offset) for tensor, offset in boxes]
    return shards[0] if len(shards) == 1 else Node(SHARDS, shards)


def tensors_in(node: Any) -> list[torch.Tensor]:
    """The boxes of a restored `node_of`."""
    return [
        part.local if isinstance(part, Shard) else part for part in (node if type(node) is list else [node])
    ]


def put(tree: dict[Any, Any], place: Path, value: Any) -> None:
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
    tree[place[-1]] = value


def get(tree: Any, place: Path) -> Any:
    for key in place:
        tree = tree[key]
    return tree


def _key(place: Path) -> str:
    return "/".join(map(str, place))


def select(into: dict[Any, Any], wanted: Iterable[Entry], others: list[Entry]) -> list[str] | None:
    """The `keys` that restore `into`, which holds what is `wanted`, and leave the `others` unread."""
    if not others:
        return None
    split = {entry.place[0] for entry in others}
    keys = {_key(entry.place if entry.place[0] in split else entry.place[:1]) for entry in wanted}
    for entry in others:
        key = _key(entry.place)
        if any(key[:end] in keys for end, character in enumerate(key) if character in "./"):
            put(into, entry.place, None)  # the key "weight" selects "weight.scale" too, which needs a place
    return [INDEX, *keys]
