"""Reads a pickle as data. Nothing that it names is imported, looked up or called."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from ckptd._exchange.files import BadFileError


@dataclass(frozen=True, slots=True)
class Name:
    """A class, function or constant, such as `torch.float32`."""

    text: str


@dataclass(eq=False, slots=True)
class Call:
    """The object that `name(*arguments)` would make, and what would be put into it. A dict is one too."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.items[::2], self.items[1::2], strict=True))

    def fields(self) -> dict[str, Any]:
        """An instance's attributes, or those of a dict's entries whose keys are strings."""
        table = self.state if isinstance(self.state, Call) and not self.items else self
        return {key: value for key, value in table.pairs() if isinstance(key, str)}


DICT = "builtins.dict"
PERSISTENT = "a persistent id"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8", "STRING", "BINSTRING", "SHORT_BINSTRING"),
}


def _name(module: str, name: str) -> Name:
    return Name(".".join(["builtins" if module == "__builtin__" else module, name]))


def _call(function: Any, arguments: Any) -> Call:
    return Call(function.text if isinstance(function, Name) else "an object", tuple(arguments))


class _Machine:
    """Pickle's stack machine. Where the real one would make an object, this one notes a `Call`."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def take_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.below_marks.pop()
        return items

    def add(self, items: list[Any]) -> None:
        top = self.stack[-1]
        (top if isinstance(top, list) else top.items).extend(items)

    def step(self, code: str, argument: Any) -> None:
        match code:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "MARK":
                self.below_marks.append(self.stack)
                self.stack = []
            case "APPEND" | "SETITEM":
                self.add(self.take(1 if code == "APPEND" else 2))
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self.add(self.take_marked())
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self.take_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                made = argument if code in _LITERALS else self.make(code, argument)
                self.stack.append(made)

    def make(self, code: str, argument: Any) -> Any:
        match code:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.take(int(code[-1])))
            case "TUPLE":
                return tuple(self.take_marked())
            case "EMPTY_LIST" | "LIST":
                return self.take_marked() if code == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Call(DICT, items=self.take_marked() if code == "DICT" else [])
            case "EMPTY_SET":
                return Call("builtins.set")
            case "FROZENSET":
                return Call("builtins.frozenset", items=self.take_marked())
            case "GLOBAL" | "STACK_GLOBAL":
                return _name(*(self.take(2) if argument is None else argument.split(" ", 1)))
            case "REDUCE" | "NEWOBJ":
                return _call(*self.take(2))
            case "NEWOBJ_EX":
                return _call(*self.take(3)[:2])
            case "BINPERSID":
                return Call(PERSISTENT, tuple(self.stack.pop()))
            case "DUP":
                return self.stack[-1]
        if code not in _CONSTANTS:
            raise BadFileError(f"its pickle has the instruction {code}, which PyTorch does not write")
        return _CONSTANTS[code]


def read_pickle(stream: IO[bytes]) -> Any:
    """The stream's next pickle, as scalars, lists, tuples, `Name` and `Call`. It may hold cycles."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError, MemoryError) as error:
        raise BadFileError(f"its pickle is truncated or damaged ({str(error)[:100]})") from None
