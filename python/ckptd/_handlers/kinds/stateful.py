"""Any object with `state_dict` and `load_state_dict`, such as a scheduler or a gradient scaler."""

import functools
from typing import Any

from ckptd._core.nodes import OPEN, Node
from ckptd._handlers.base import Handler, Packing, Unpacking


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


class StatefulHandler(Handler):
    """Stores the state dict, which is also what a restore without a target gives."""

    def matches(self, value: Any) -> bool:
        return is_stateful(value)

    def state_dict(self, value: Any) -> Any:
        return value.state_dict()

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)

    def pack(self, value: Any, packer: Packing) -> object:
        return self.state_dict(value)

    def describe(self, target: Any, packer: Packing) -> object:
        return Node(OPEN, self.state_dict(target))

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        self.load(target, unpacker.build(node, functools.cache(lambda: self.state_dict(target))))
        return target


HANDLER = StatefulHandler()
