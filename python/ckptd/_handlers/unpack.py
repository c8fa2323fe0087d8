"""Turns the tree that a restore has read into Python objects, new or in place."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.nodes import SKIPPED, Loaded, Node
from ckptd._core.shards import Shard
from ckptd._handlers import registry
from ckptd._handlers.base import Current, ValueHandler


class Unpacker:
    """Serves one restore. The native code calls `check` and `allocate`, and then `fill` or `build` follows.

    `stand_ins` are those of the `Packer` that described the target. `relocate` maps each recorded device to
    the one that its new tensors go to.
    """

    def __init__(
        self,
        stand_ins: Mapping[int, Callable[[Loaded], Any]],
        *,
        allow_pickle: bool,
        relocate: Callable[[str], str] = str,
    ) -> None:
        self._stand_ins = stand_ins
        self._relocate = relocate
        self._allow_pickle = allow_pickle
        self._allocated: dict[int, Any] = {}  # by id
        self._finished: dict[tuple[int, str, bool], Any] = {}  # so that tied arrays stay one object

    def check(self, tag: str, where: str) -> None:
        """Raises unless a node with this `value:` tag can be built."""
        handler = registry.for_tag(tag)
        if isinstance(handler, ValueHandler):
            obstacle = handler.obstacle(tag, self._allow_pickle)
        else:
            obstacle = None if handler else f"its type {tag!r} is from a later release. Upgrade ckptd"
        if obstacle:
            raise Error(f"cannot restore {where}: {obstacle}, or leave it out with `keys`")

    def allocate(self, tag: str, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        """Memory for a stored array that has no place in the target."""
        array = registry.for_array_tag(tag).allocate(dtype, shape, strides, self._relocate(device))
        self._allocated[id(array)] = array
        return array

    def fill(self, target: Any, node: Any) -> Any:
        """Returns `target`, changed in place, or the value that must take its place."""
        is_skipped = isinstance(node, Node) and node.tag == SKIPPED
        if is_skipped or (isinstance(node, Loaded) and node.array is target):
            return target
        return registry.for_value(target).fill(target, node, self)

    def build(self, node: Any, current: Current = lambda: None) -> Any:
        """A new value. Where the restore skipped a part, it takes that part of `current()`."""
        if isinstance(node, Loaded):
            return self._build_array(node)
        if isinstance(node, list):
            return [self._build_child(item, current, index) for index, item in enumerate(node)]
        if isinstance(node, tuple):
            keys = [self.build(key) for key, _ in node]
            return {
                key: self._build_child(item, current, key) for key, (_, item) in zip(keys, node, strict=True)
            }
        return self._build_tagged(node, current) if isinstance(node, Node) else node

    def _build_tagged(self, node: Node, current: Current) -> Any:
        if node.tag == SKIPPED:
            return current()
        if node.tag.startswith("value:"):
            self.check(node.tag, "a value")  # nothing is unpickled on the strength of an earlier check
        handler = registry.for_tag(node.tag)
        return handler.build(node, self, current) if handler else self.build(node.payload, current)

    def _build_child(self, node: Any, parent: Current, key: Any) -> Any:
        if not isinstance(node, Node | Loaded | list | tuple):
            return node
        return self.build(node, lambda: _child(parent(), key))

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


def _child(parent: Any, key: Any) -> Any:
    container = registry.for_container(parent)
    return container.child(parent, key) if container else parent[key]
