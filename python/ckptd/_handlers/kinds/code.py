"""What stands in for a function, or another static value, within a JAX pytree. Only its name is stored."""

import dataclasses
from typing import Any, NoReturn

from ckptd._core.errors import Error
from ckptd._core.nodes import CODE, Node
from ckptd._handlers.base import Handler, Packing


@dataclasses.dataclass(frozen=True)
class NotStored:
    """A restore keeps the target's own value. Without a target, it gives this."""

    name: str

    @classmethod
    def of(cls, value: Any) -> "NotStored":
        return cls(str(getattr(value, "__name__", type(value).__name__)))

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Error(
            f"a checkpoint holds no code, so {self.name!r} is missing. Restore into a pytree that has it"
        )


class CodeHandler(Handler):
    tags = (CODE,)

    def matches(self, value: Any) -> bool:
        return isinstance(value, NotStored)

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(CODE, value.name)

    def decode(self, tag: str, payload: Any) -> Any:
        return NotStored(payload)


HANDLER = CodeHandler()
