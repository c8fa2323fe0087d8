"""`ckptd.PerRank` and `ckptd.Replicated`, which say whether the ranks hold a value alike."""

from typing import Any

from ckptd._core.nodes import PER_RANK, REPLICATED, Node
from ckptd._core.shards import PerRank, Replicated
from ckptd._handlers.base import Handler, Packing, Unpacking


class MarkHandler(Handler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, PerRank | Replicated)

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(PER_RANK if isinstance(value, PerRank) else REPLICATED, value.value)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        target.value = unpacker.fill(target.value, node)
        return target

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        """A state dict gets back the bare value, as a new tree does."""
        return unpacker.build(node, like.value)


HANDLER = MarkHandler()
