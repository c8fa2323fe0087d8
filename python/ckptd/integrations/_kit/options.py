"""The options of `Checkpointer` that users may give an adapter."""

from collections.abc import Mapping
from typing import Any

from ckptd._core.errors import Error

_NAMES = ("config", "run_id", "settings", "allow_pickle")
_SET_BY_FRAMEWORK = {"policy": ("every", "schedule"), "retention": ("keep_last", "keep_best")}
KEEP_ALL = 2**62
REMOTE_KEEP_LAST = 5


def checked(options: Any, deciders: str, own: tuple[str, ...] = ()) -> dict[str, Any]:
    """`deciders` are what schedules and keeps the saves in this framework. The adapter also takes `own`."""
    names = (*_NAMES, *own)
    if not isinstance(options, Mapping) or not options.keys() <= set(names):
        raise Error(f"ckptd_options must be a dict with some of {', '.join(names)}, not {options!r}")
    config = options.get("config") or {}
    if not isinstance(config, Mapping) or not all(isinstance(table, Mapping) for table in config.values()):
        raise Error(f"the config in ckptd_options must be a dict of tables, not {config!r}")
    for table, keys in _SET_BY_FRAMEWORK.items():
        for key in config.get(table, {}).keys() & keys:
            raise Error(f"ckptd_options cannot set {table}.{key}. {deciders} decide that")
    return {**options, "config": config}


def with_retention(config: Mapping[str, Any], remote_keep_last: int, **retention: Any) -> dict[str, Any]:
    """The config of a run whose saves the framework schedules. By default, it removes none of them."""
    result = dict(config)
    result["policy"] = {**config.get("policy", {}), "every": "off"}
    result["retention"] = {
        "max_size": "off",
        "keep_last": KEEP_ALL,
        **config.get("retention", {}),
        **retention,
    }
    if "remote" in config:
        result["remote"] = {"keep_last": remote_keep_last, **config["remote"]}
    return result
