"""PyTorch's ShardedTensor, which the sharded state dicts of FSDP1 hold."""

from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.nodes import SHARDS, Loaded, Node
from ckptd._handlers.base import Handler, Packing, Unpacking
from ckptd._handlers.kinds import shards


class ShardedTensorHandler(Handler):
    def matches(self, value: Any) -> bool:
        module = imported("torch.distributed._shard.sharded_tensor")
        return module is not None and isinstance(value, module.ShardedTensor)

    def pack(self, value: Any, packer: Packing) -> object:
        shape = tuple(value.size())
        parts = [(shard.tensor, shard.metadata.shard_offsets) for shard in value.local_shards()]
        if not parts:  # there are more ranks than rows
            parts = [(imported("torch").empty([0] * len(shape), dtype=value.dtype), [0] * len(shape))]
        boxes = [shards.pack_box(local, shape, offset, packer) for local, offset in parts]
        return boxes[0] if len(boxes) == 1 else Node(SHARDS, boxes)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        boxes = node.payload if isinstance(node, Node) and node.tag == SHARDS else [node]
        own = {shard.tensor.data_ptr() for shard in target.local_shards()}
        is_filled = all(
            isinstance(box, Loaded) and (box.array.numel() == 0 or box.array.data_ptr() in own)
            for box in boxes
        )
        return target if is_filled else unpacker.build(node)

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        return self.fill(like, node, unpacker)

    def round_trips(self, value: Any) -> bool:
        return True  # as for a DTensor


HANDLER = ShardedTensorHandler()
