"""Finds out which differences from a checkpoint a module's own loader deals with, and changes nothing.

Only the loader knows whether it resizes a buffer or renames a key. So it is tried on a copy of its module,
whose tensors are on the meta device and take no memory.
"""

import contextlib
import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._handlers import module_versions, registry, wrappers
from ckptd._handlers.kinds import tensors
from ckptd._handlers.module_loading import ModuleLoader, call_loader, load_hooks

_Outline = tuple[str, tuple[int, ...]] | None  # a tensor's dtype and shape. None for any other value


def _outline_of(value: Any) -> _Outline:
    if not is_torch(value, "Tensor") or tensors.is_lazy(value) or value.is_nested or value.is_quantized:
        return None
    return str(value.dtype).removeprefix("torch."), tuple(value.shape)


def _on_meta(outline: tuple[str, tuple[int, ...]]) -> Any:
    torch = imported("torch")
    return torch.empty(outline[1], dtype=getattr(torch, outline[0]), device="meta")


def _copy_on_meta(module: Any) -> Any:
    """None where the copy's loader could reach the original, as a hook does that closes over it."""
    torch = imported("torch")
    twins = {}
    for each in module.modules():
        loaders = [
            *load_hooks(each),
            *each._load_state_dict_post_hooks.values(),
            vars(each).get("_load_from_state_dict"),
            vars(each).get("load_state_dict"),
        ]
        for loader in loaders:
            cells = [cell.cell_contents for cell in getattr(loader, "__closure__", None) or ()]
            if any(isinstance(held, torch.nn.Module | torch.Tensor) for held in cells):
                return None
        for value in (*each._parameters.values(), *each._buffers.values(), *vars(each).values()):
            if outline := _outline_of(value):
                twin, is_parameter = _on_meta(outline), isinstance(value, torch.nn.Parameter)
                twins[id(value)] = torch.nn.Parameter(twin, value.requires_grad) if is_parameter else twin
    return copy.deepcopy(module, twins)


class _Trial:
    """One load of a copy of a submodule. Its keys are those within that submodule."""

    def __init__(self, module: Any, saved: Mapping[str, _Outline], versions: Mapping[str, Any]) -> None:
        self.ran = False
        """Whether each loader came to its end, though it may have refused some keys."""
        self.succeeded = False
        self.refused: set[str] = set()
        self.after: dict[str, _Outline] = {}
        # A loader may fail on tensors without values in any way. That only leaves the question open.
        with contextlib.suppress(Exception), warnings.catch_warnings(), imported("torch").device("meta"):
            warnings.simplefilter("ignore")
            if (twin := _copy_on_meta(module)) is not None:
                self._run(ModuleLoader(twin), saved, versions)

    def _run(self, loader: ModuleLoader, saved: Mapping[str, _Outline], versions: Mapping[str, Any]) -> None:
        def note(_: Any, keys: Any) -> None:
            self.ran = True
            self.refused.update(map(loader.names.of_key, [*keys.missing_keys, *keys.unexpected_keys]))

        own = loader.module.state_dict()
        plain = loader.names.of_state(own)
        state: Any = OrderedDict(
            (key, _on_meta(each) if each else plain.get(key)) for key, each in saved.items()
        )
        state._metadata = versions
        loader.module.register_load_state_dict_post_hook(note)
        with contextlib.suppress(Exception):
            call_loader(loader.module, loader.as_actual(state, own))
            self.succeeded = True
        after = loader.names.of_state(loader.module.state_dict())
        self.after = {key: _outline_of(value) for key, value in after.items()}

    def accepts(self, key: str, saved: _Outline, own: _Outline, is_buffer: bool) -> bool:
        """For a tensor that the checkpoint has with another dtype or shape."""
        if saved is None or own is None:
            return False
        if self.after.get(key) == saved:
            return True
        if saved[0] != own[0]:
            return False  # PyTorch would round it
        return (self.succeeded and key not in self.refused) if self.ran else is_buffer


def _former_keys(loader: ModuleLoader, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """The saved keys that still have a wrapper's prefix, each with the key that it stands for."""
    found: dict[str, str] = {}
    for key in saved.keys() - own.keys():
        for plain in (loader.names.of_key(key), wrappers.without_likely_prefixes(key)):
            if plain in own and plain not in saved:
                found.setdefault(key, plain)
    return found if len(set(found.values())) == len(found) else {}


def answer(module: Any, own: Mapping[str, Any], question: Any) -> list[Any]:
    """For the planner, when the checkpoint differs from `own`. libclient/restore/modules.hpp has the form."""
    loader = ModuleLoader(module)
    tag, pairs = question
    saved: dict[str, _Outline] = {key: outline and (outline[0], tuple(outline[1])) for key, outline in pairs}
    renames = _former_keys(loader, saved, own)
    saved = {renames.get(key, key): outline for key, outline in saved.items()}
    has = {key: _outline_of(value) for key, value in own.items() if isinstance(key, str)}

    by_loader: dict[str | None, list[str]] = defaultdict(list)
    for key in {**saved, **has}:
        by_loader[loader.custom_prefix_of(key)].append(key)
    by_loader.pop(None, None)
    kind, text = registry.split_tag(tag)
    versions: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for path, entry in module_versions.decode(text if kind == "OrderedDict" else "").items():
        prefix = loader.custom_prefix_of(f"{path}." if path else "")
        versions[prefix][path[len(prefix or "") :]] = entry

    accepted = []
    for prefix, keys in by_loader.items():
        assert prefix is not None
        odd = [
            key for key in keys if key not in saved or key not in has or has[key] not in (None, saved[key])
        ]
        within = {key.removeprefix(prefix): saved[key] for key in keys if key in saved}
        if not odd or not within:
            continue
        trial = _Trial(loader.custom[prefix], within, versions[prefix])
        for key in odd:
            name = key.removeprefix(prefix)
            if key in saved and key in has:
                is_buffer = key in loader.tensors and not is_torch(loader.tensors[key], "nn.Parameter")
                accepted += [key] if trial.accepts(name, saved[key], has[key], is_buffer) else []
            elif trial.ran and name not in trial.refused:
                accepted.append(key)
    return [renames, accepted]
