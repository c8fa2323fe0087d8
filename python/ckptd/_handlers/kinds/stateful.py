"""Any object with `state_dict` and `load_state_dict`, such as a scheduler or a gradient scaler."""

from typing import Any

from ckptd._core.nodes import OPEN, Node
from ckptd._handlers.base import ObjectHandler, Packing, Unpacking


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


class StatefulHandler(ObjectHandler):
    """Stores the state dict, which is also what a restore without a target gives."""

    def matches(self, value: Any) -> bool:
        return is_stateful(value)

    def state_dict(self, value: Any) -> Any:
        return value.state_dict()

    def load(self, target: Any, state: Any, unpacker: Unpacking) -> None:
        target.load_state_dict(state)

    def pack(self, value: Any, packer: Packing) -> object:
        return self.state_dict(value)

    def describe(self, target: Any, packer: Packing) -> object:
        state = self.state_dict(target)
        packer.state_dicts[id(target)] = target, state
        return self.describe_state(target, state, packer)

    def describe_state(self, target: Any, state: Any, packer: Packing) -> object:
        return Node(OPEN, state)

    def own_state(self, target: Any, unpacker: Unpacking) -> Any:
        """A state dict can be costly to get, so this is the one that described the target, if any did."""
        described = unpacker.state_dicts.get(id(target))
        return described[1] if described else self.state_dict(target)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        self.load(target, unpacker.build(node, self.own_state(target, unpacker)), unpacker)
        return target


HANDLER = StatefulHandler()
