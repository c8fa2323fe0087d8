"""The attribute `_metadata` of a module's state dict, which tells each submodule's loader what wrote it.

It is stored in the dict's tag, so that the dict has the same keys for every reader.
"""

import json
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_USUAL = {"version": 1}  # of most submodules, which are listed by their path alone
PEFT_CONFIGS = "ckptd.peft_configs"  # an entry for `ckpt export`, which no loader gets to see


def _leave_out(value: Any) -> None:
    warnings.warn(f"a {type(value).__qualname__} in a state dict's _metadata is stored as None", stacklevel=1)


def encode(state: Any) -> str:
    """Empty if it has none."""
    versions = getattr(state, "_metadata", None)
    if not isinstance(versions, Mapping):
        return ""
    entries = [
        path if entry == _USUAL and type(path) is str else (path, entry) for path, entry in versions.items()
    ]
    return json.dumps(entries, separators=(",", ":"), default=_leave_out)


def decode(text: str) -> dict[str, Any]:
    entries = json.loads(text or "[]")
    versions = OrderedDict((each, dict(_USUAL)) if isinstance(each, str) else each for each in entries)
    versions.pop(PEFT_CONFIGS, None)
    return versions


def attach(state: Any, text: str) -> None:
    if text:
        state._metadata = decode(text)
