"""OmegaConf's configs, as Hydra makes them. They are stored as dicts and lists of their resolved values."""

import copy
import importlib.util
from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.nodes import Node
from ckptd._handlers.base import Handler, Packing, Unpacking

_WITH_TYPE = "value:omegaconf"


def _is_config(value: Any) -> bool:
    library = imported("omegaconf")
    return library is not None and isinstance(value, library.Container)


def _keys(config: Any) -> list[Any]:
    return list(config.keys() if imported("omegaconf").OmegaConf.is_dict(config) else range(len(config)))


def _child(config: Any, key: Any) -> Any:
    """Its text, if it is missing or cannot be resolved."""
    library = imported("omegaconf")
    try:
        return config[key]
    except library.errors.OmegaConfBaseException:
        return library.OmegaConf.to_container(config, resolve=False)[key]


def _resolved(value: Any) -> Any:
    if not _is_config(value):
        return value
    items = {key: _resolved(_child(value, key)) for key in _keys(value)}
    if imported("omegaconf").OmegaConf.is_dict(value):
        return items
    return list(items.values()) if imported("omegaconf").OmegaConf.is_list(value) else tuple(items.values())


def _literal(value: Any) -> Any:
    """So that OmegaConf takes no text within it for an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_literal, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _can_hold(config: Any, value: Any) -> bool:
    tools = imported("omegaconf").OmegaConf
    return bool(
        tools.is_dict(config)
        if isinstance(value, dict)
        else isinstance(value, list) and tools.is_list(config)
    )


def _set(config: Any, key: Any, value: Any) -> bool:
    """For a key that it has. Returns whether that changed it."""
    library = imported("omegaconf")
    if repr(_resolved(_child(config, key))) == repr(value):
        return False
    with library.open_dict(config), library.read_write(config):
        config[key] = _literal(value)
    return True


def _assign(config: Any, value: Any) -> list[tuple[Any, Any, Any]]:
    """Leaves the interpolations, and returns each as its parent, its key and its saved value."""
    library = imported("omegaconf")
    wanted = value if isinstance(value, dict) else dict(enumerate(value))
    own = set(_keys(config))
    with library.open_dict(config), library.read_write(config):
        for key in reversed(_keys(config)):
            if key not in wanted:
                del config[key]
        for key, item in wanted.items():
            if key not in own and isinstance(value, dict):
                config[key] = _literal(item)
            elif key not in own:
                config.append(_literal(item))
    interpolations = []
    for key in own & wanted.keys():
        if library.OmegaConf.is_interpolation(config, key):
            interpolations.append((config, key, wanted[key]))
        elif _can_hold(_child(config, key), wanted[key]):
            interpolations += _assign(config[key], wanted[key])
        else:
            _set(config, key, wanted[key])
    return interpolations


def _with_values(config: Any, value: Any) -> Any:
    """`config`, changed in place, or a new one where its schema forbids that."""
    library = imported("omegaconf")
    if not isinstance(value, dict | list | tuple):
        return value
    try:
        if _can_hold(config, value):
            # An interpolation stays if it gives the saved value, which may change as others are replaced.
            left = _assign(config, value)
            while len(kept := [each for each in left if not _set(*each)]) < len(left):
                left = kept
            return config
    except library.errors.OmegaConfBaseException:
        pass
    return library.OmegaConf.create(_literal(value), flags={"allow_objects": True})


def is_unstructured(value: Any) -> bool:
    """Whether it is a config that has no dataclass as its schema."""
    return _is_config(value) and imported("omegaconf").OmegaConf.get_type(value) in (dict, list, tuple)


def with_type(config: Any) -> Node:
    """What to store for a config that must come back as one without a target."""
    tools = imported("omegaconf").OmegaConf
    return Node(_WITH_TYPE, [_resolved(config), tools.is_struct(config), tools.is_readonly(config)])


class OmegaConfHandler(Handler):
    tags = (_WITH_TYPE,)

    def matches(self, value: Any) -> bool:
        return _is_config(value)

    def pack(self, value: Any, packer: Packing) -> object:
        return _resolved(value)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        return _with_values(target, unpacker.build(node, _resolved(target)))

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        return self.fill(copy.deepcopy(like), node, unpacker)  # it may be a part of the program's own config

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        return (
            None if importlib.util.find_spec("omegaconf") else "it is an OmegaConf config. Install omegaconf"
        )

    def decode(self, tag: str, payload: Any) -> Any:
        value, is_struct, is_readonly = payload
        flags = {"struct": is_struct, "readonly": is_readonly, "allow_objects": True}
        return importlib.import_module("omegaconf").OmegaConf.create(_literal(value), flags=flags)


HANDLER = OmegaConfHandler()
