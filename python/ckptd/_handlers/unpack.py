"""Turns the tree that a restore has read into Python objects, new or in place."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.nodes import CODE, SKIPPED, Loaded, Node
from ckptd._core.shards import Shard
from ckptd._handlers import registry
from ckptd._handlers.base import Packing

_SCALARS = frozenset((type(None), bool, int, float, str))


class Unpacker:
    """Serves one restore. The native code calls `check` and `allocate`, and then `fill` or `build` follows.

    `packer` has described the target, and `base.Unpacking` explains the attributes. `relocate` maps each
    recorded device to the one that its new tensors go to.
    """

    def __init__(self, packer: Packing, relocate: Callable[[str], str] = str) -> None:
        self.state_dicts: Mapping[int, tuple[Any, Any]] = packer.state_dicts
        self.differences: list[str] = []
        self.last_steps: list[Callable[[], None]] = []
        self._stand_ins = packer.stand_ins
        self._relocate = relocate
        self._allow_pickle = packer.allow_pickle
        self._allocated: dict[int, Any] = {}  # by id
        self._finished: dict[tuple[int, str, bool], Any] = {}  # so that tied arrays stay one object

    def check(self, tag: str, where: str) -> None:
        """Raises unless a node with this `value:` tag can be built."""
        if handler := registry.for_tag(tag):
            obstacle = handler.obstacle(tag, self._allow_pickle)
        else:
            obstacle = f"its type {tag!r} is from a later release. Upgrade ckptd"
        if obstacle:
            raise Error(f"cannot restore {where}: {obstacle}, or leave it out with `keys`")

    def allocate(self, tag: str, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        """Memory for a stored array that has no place in the target."""
        array = registry.for_array_tag(tag).allocate(dtype, shape, strides, self._relocate(device))
        self._allocated[id(array)] = array
        return array

    def fill(self, target: Any, node: Any) -> Any:
        if _keeps_target(node) or (isinstance(node, Loaded) and node.array is target):
            return target
        return registry.for_value(target).fill(target, node, self)

    def build(self, node: Any, like: Any = None) -> Any:
        if like is not None and _keeps_target(node):
            return like
        if type(like) in _SCALARS:
            return self.build_as_stored(node, None)
        return registry.for_value(like).renew(like, node, self)

    def build_as_stored(self, node: Any, like: Any) -> Any:
        if isinstance(node, Loaded):
            return self._build_array(node)
        if isinstance(node, list):
            likes = itertools.chain(like if isinstance(like, list | tuple) else (), itertools.repeat(None))
            return list(map(self.build, node, likes))
        if isinstance(node, tuple):
            own = {} if like is None else dict(registry.children_of(like))
            keys = [self.build(key) for key, _ in node]
            return {key: self.build(item, own.get(key)) for key, (_, item) in zip(keys, node, strict=True)}
        return self._build_tagged(node, like) if isinstance(node, Node) else node

    def _build_tagged(self, node: Node, like: Any) -> Any:
        if node.tag == SKIPPED:
            return like
        if node.tag.startswith("value:"):
            self.check(node.tag, "a value")  # nothing is unpickled on the strength of an earlier check
            like = None
        handler = registry.for_tag(node.tag)
        return handler.build(node, self, like) if handler else self.build_as_stored(node.payload, like)

    def _build_array(self, loaded: Loaded) -> Any:
        if (target_of := self._stand_ins.get(id(loaded.array))) is not None:
            return target_of(loaded)
        array = self._finish(loaded) if id(loaded.array) in self._allocated else loaded.array
        return Shard(array, loaded.full_shape, loaded.offset) if loaded.full_shape else array

    def _finish(self, loaded: Loaded) -> Any:
        key = (id(loaded.array), loaded.tag, loaded.requires_grad)
        if key not in self._finished:
            loaded.device = self._relocate(loaded.device)
            self._finished[key] = registry.for_array_tag(loaded.tag).finish(loaded)
        return self._finished[key]


def _keeps_target(node: Any) -> bool:
    return isinstance(node, Node) and node.tag in (SKIPPED, CODE)
