"""Finds the handler for a value, and for a stored tag."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from ckptd._handlers.base import ArrayHandler, ContainerHandler, FrameworkArrayHandler, Handler

_H = TypeVar("_H", bound=Handler)
_MOST_CACHED_TYPES = 4096  # some libraries make a class for each object, which a cache would keep alive

_handlers: list[Handler] = []  # the last matches every value
_by_tag: dict[str, Handler] = {}
_array_makers: list[FrameworkArrayHandler] = []
_by_type: dict[type, Handler] = {}
_by_family_and_type: dict[type, dict[type, Any]] = defaultdict(dict)


def add(handler: Handler) -> None:
    """It gets the values that no earlier handler matches."""
    _handlers.append(handler)
    _by_tag.update(dict.fromkeys(handler.tags, handler))
    if isinstance(handler, FrameworkArrayHandler):
        _array_makers.append(handler)
    forget_types()


def forget_types() -> None:
    """Call it when a handler has changed what it matches."""
    _by_type.clear()
    _by_family_and_type.clear()


def _remember(cache: dict[type, Any], value: Any, handler: Handler | None) -> None:
    if value.__class__ is type(value):  # proxies of one type pass for instances of many
        if len(cache) >= _MOST_CACHED_TYPES:
            cache.clear()
        cache[type(value)] = handler


def for_value(value: Any) -> Handler:
    handler = _by_type.get(type(value))
    if handler is None:
        handler = next(each for each in _handlers if each.matches(value))
        # After a refusal, the user may give the class what it lacks and try again.
        if handler is not _handlers[-1]:
            _remember(_by_type, value, handler)
    return handler


def in_family(value: Any, family: type[_H]) -> _H | None:
    """The first handler of that base class that matches, even if another one stores the value.

    So a dataclass with a `state_dict` method can still be searched as a container.
    """
    cache = _by_family_and_type[family]
    try:
        handler: _H | None = cache[type(value)]
    except KeyError:
        handler = next((each for each in _handlers if isinstance(each, family) and each.matches(value)), None)
        _remember(cache, value, handler)
    return handler


def for_container(value: Any) -> ContainerHandler | None:
    return in_family(value, ContainerHandler)  # type: ignore[type-abstract]


def for_array(value: Any) -> ArrayHandler | None:
    return in_family(value, ArrayHandler)  # type: ignore[type-abstract]


def children_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a container. Anything else has none."""
    container = for_container(value)
    return container.children(value) if container else ()


def round_trips(value: Any) -> bool:
    """See `Handler.round_trips`."""
    return for_value(value).round_trips(value)


def split_tag(tag: str) -> tuple[str, str]:
    """The kind and the name: "value:enum:art:Colour" is of the kind "value:enum", and names "art:Colour"."""
    kind, _, name = tag.removeprefix("value:").partition(":")
    return f"value:{kind}" if tag.startswith("value:") else kind, name


def for_tag(tag: str) -> Handler | None:
    return _by_tag.get(split_tag(tag)[0])


def for_array_tag(tag: str) -> FrameworkArrayHandler:
    return next(each for each in _array_makers if each.owns(tag))
