"""The configs of a PEFT model's adapters, which go with its weights so that `ckpt export` needs no file."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptd._handlers import module_versions


def _plain(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else None


def config_text(config: Any, base: Any = None) -> str:
    """As adapter_config.json. `base` is the model that the adapter belongs to."""
    fields = {**config.to_dict(), "inference_mode": True}
    if base is not None and fields.get("task_type") is None:  # for AutoPeftModel
        fields["auto_mapping"] = {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        }
    return json.dumps(fields, indent=2, default=_plain, skipkeys=True) + "\n"


def added_to(state: Any, module: Any) -> Any:
    """The module's state dict as it is to be stored."""
    configs = getattr(module, "peft_config", None)
    if not (isinstance(configs, Mapping) and configs and isinstance(state, Mapping)):
        return state
    base = module.get_base_model() if hasattr(module, "get_base_model") else module
    texts = {str(name): config_text(each, base) for name, each in configs.items() if hasattr(each, "to_dict")}
    stored: Any = OrderedDict(state)
    stored._metadata = {**getattr(state, "_metadata", {}), module_versions.PEFT_CONFIGS: texts}
    return stored
