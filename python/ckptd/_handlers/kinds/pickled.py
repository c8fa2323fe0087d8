"""Every value that no other handler knows. It is refused, unless the user has allowed pickles."""

import pickle
from typing import Any

from ckptd._core.nodes import Node, UnstorableError
from ckptd._handlers import registry
from ckptd._handlers.base import Packing, ValueHandler


class PickleHandler(ValueHandler):
    tags = ("value:pickle",)

    def matches(self, value: Any) -> bool:
        return True

    def pack(self, value: Any, packer: Packing) -> object:
        name = type(value).__qualname__
        if not packer.allow_pickle:
            raise UnstorableError(
                f"it is a {name}, which ckptd does not know. Give it state_dict and load_state_dict methods, "
                "teach it with ckptd.register, or pass allow_pickle=True when saving and when restoring"
            )
        try:
            return Node("value:pickle", pickle.dumps(value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnstorableError(
                f"even pickle cannot store a {name} ({error}). Use ckptd.register"
            ) from error

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        if allow_pickle:
            return None
        return "it is pickled, and unpickling runs code. If you trust the checkpoint, pass allow_pickle=True"

    def decode(self, tag: str, payload: Any) -> Any:
        return pickle.loads(payload)


HANDLER = PickleHandler()


def is_unknown(value: Any) -> bool:
    """Whether only a pickle could store it."""
    return registry.for_value(value) is HANDLER


def is_avoidable(value: Any) -> bool:
    """Whether neither the value nor any within its containers needs a pickle."""
    found, seen = [value], {id(value)}
    for each in found:
        for _, item in registry.children_of(each):
            if id(item) not in seen:
                seen.add(id(item))
                found.append(item)
    return not any(map(is_unknown, found))
