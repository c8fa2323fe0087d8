"""`ckptd.PerRank`: a value that belongs to one rank alone."""

from typing import Any

from ckptd._core.nodes import PER_RANK, Node
from ckptd._core.shards import PerRank
from ckptd._handlers.base import Handler, Packing, Unpacking


class PerRankHandler(Handler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, PerRank)

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(PER_RANK, value.value)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        target.value = unpacker.fill(target.value, node)
        return target

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        """A state dict gets back the bare value, as a new tree does."""
        return unpacker.build(node, like.value)


HANDLER = PerRankHandler()
