"""The Accelerator's methods that ckptd overrides."""

import logging
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
from accelerate import DistributedType

from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo
from ckptd._handlers import zero
from ckptd.integrations._kit import checkpointers, folders, named_saves, options, ranks, resuming
from ckptd.integrations.accelerate import _compat, _state
from ckptd.integrations.accelerate._roll_call import RollCall

_NAMES = ("model", "pytorch_model", "optimizer", "scheduler", "sampler", "scaler", "dl_state_dict")
_STOCK_FILES = named_saves.StockFiles(
    "random_states_*.pkl",
    (
        *(name + end for name in _NAMES for end in ("", ".*", "_[0-9]*", "_fsdp*")),
        "custom_checkpoint_*.pkl",
        "latest",
        "zero_to_*.py",
    ),
)
_LOAD_FLAGS = {"strict", "map_location", "load_module_strict", *_state.ENGINE_FLAGS}
_AUTOMATIC = "checkpoints"  # the directory of the folders that Accelerate names itself
_logger = logging.getLogger("accelerate.accelerator")


def _number(folder: Path) -> int | None:
    found = re.search(r"(?<![\d.])\d{1,18}$", folder.name)
    return int(found[0]) if found else None


def _numbered_folders(directory: Path) -> list[Path]:
    found = [path for path in directory.glob("*") if path.is_dir() and _number(path) is not None]
    return sorted(found, key=lambda path: _number(path) or 0)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `save_state` returns once the state is in shared memory."""

    ckptd_options: Mapping[str, Any] = {}
    """`config` (a dict), `run_id`, `settings` and `allow_pickle`, as `Checkpointer` takes them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ckptd_roll_call = RollCall()
        self._ckptd_stats: dict[str, float] = {}

    def log(self, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """As the stock one. The first call after a save adds `Checkpointer.stats`, at the caller's step."""
        stats, self._ckptd_stats = self._ckptd_stats, {}
        super().log({**stats, **values}, *args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        self._checked_options()
        _compat.mend_positions(_compat.prepared_by(self).loaders)
        return prepared

    def _checked_options(self) -> dict[str, Any]:
        engines = filter(zero.is_engine, _compat.prepared_by(self).models)
        cases = {
            "Megatron-LM": self.distributed_type == DistributedType.MEGATRON_LM,
            f"{self.device.type} devices": self.device.type not in ("cpu", "cuda"),
            **{f"DeepSpeed with {what}": True for what in map(zero.not_covered, engines) if what},
        }
        if what := next((what for what, applies in cases.items() if applies), None):
            raise Error(f"ckptd's Accelerator does not cover {what}. Use the stock one for this job")
        given = options.checked(self.ckptd_options, "The calls of save_state")
        if self.project_configuration.save_on_each_node and "shared" not in given["config"].get(
            "storage", {}
        ):
            raise Error(
                "with save_on_each_node, say whether the nodes share the directory: "
                "set storage.shared in the config of ckptd_options"
            )
        return given

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """As the stock one, but all processes must call it. The save becomes durable in the background."""
        project, given = self.project_configuration, self._checked_options()
        self._ckptd_roll_call.take()
        without_frozen = bool(kwargs.pop("exclude_frozen_parameters", False))
        if kwargs:
            raise Error(f"save_state cannot pass on {', '.join(kwargs)}. Use register_for_checkpointing")
        if project.automatic_checkpoint_naming:
            root = Path(self.project_dir).resolve()
            output_dir = os.path.join(self.project_dir, _AUTOMATIC, f"checkpoint_{self.save_iteration}")
            folder = Path(output_dir).resolve()
            if ranks.on_first_rank(folder.exists):
                raise ValueError(f"{folder} exists already. Resume, or set project_configuration.iteration")
        else:
            folder = Path(output_dir).resolve()
            root = folder.parent

        def state() -> dict[str, Any]:
            if _compat.prepared_by(self).save_hooks:
                folder.mkdir(parents=True, exist_ok=True)
            return _state.parts(self, _state.call_save_hooks(self, os.fspath(output_dir)), without_frozen)

        run = named_saves.open_run(root, given)
        run.save(folder, _number(folder), state, _STOCK_FILES, without_frozen=without_frozen)

        if run.keeps_folders and project.automatic_checkpoint_naming and project.total_limit is not None:
            others = [other for other in _numbered_folders(folder.parent) if other != folder]
            for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
                if folders.has_extras(old):
                    run.wait()  # the run cannot bring those files back
                named_saves.remove(old)
        ranks.on_first_rank(lambda: None)  # scripts count on every rank seeing the folder afterwards
        self._ckptd_stats = checkpointers.stats_to_log(run.checkpointer)
        project.iteration += 1
        return Path(output_dir)

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        """As the stock one, whose folders it loads too. Without a folder, it falls back from a lost save."""
        given, trains = self._checked_options(), bool(_compat.prepared_by(self).optimizers)

        def load_stock(folder: Any) -> None:
            extra = {} if load_kwargs is None else {"load_kwargs": load_kwargs}
            accelerate.Accelerator.load_state(self, folder, **extra, **kwargs)

        def read(source: resuming.Source) -> None:
            if unknown := kwargs.keys() - _LOAD_FLAGS:
                raise Error(f"load_state cannot pass on {', '.join(unknown)} for a save through ckptd")
            self._read(source, kwargs)

        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            saves = resuming.Saves(Path(self.project_dir).resolve(), given, trains)
            candidates = saves.up_to_last_folder()
            if stock := self._prepare_automatic_resume(saves, candidates):
                return load_stock(stock)
            return saves.load(candidates, read, None)
        folder = None if input_dir is None else Path(input_dir).expanduser().resolve()
        if folder is None or ranks.on_first_rank(lambda: _STOCK_FILES.are_in(folder)):
            return load_stock(input_dir)
        saves = resuming.Saves(resuming.root_of(folder), given, trains)
        if own := saves.find(folder):
            return saves.load(own, read, folder)
        if ranks.on_first_rank(lambda: folders.Marker.read(folder) is None):
            return load_stock(input_dir)  # which says what it lacks
        raise Error(saves.give_up(folder))

    def _prepare_automatic_resume(
        self, saves: resuming.Saves, candidates: list[CheckpointInfo]
    ) -> Path | None:
        """Clears away the folders of lost saves. Returns the newest if it is the stock Accelerator's."""
        directory = Path(self.project_dir).resolve() / _AUTOMATIC
        newest = _number(saves.folder_of(candidates[-1])) if candidates else None

        def later_folders() -> list[tuple[Path, bool]]:
            found = _numbered_folders(directory)
            later = [path for path in found if newest is None or (_number(path) or 0) > newest]
            return [(path, _STOCK_FILES.are_in(path)) for path in later]

        stock = None
        for folder, is_stock in reversed(ranks.on_first_rank(later_folders)):
            if is_stock:
                stock, newest = folder, _number(folder)
                break
            if not saves.find(folder):
                warnings.warn(saves.give_up(folder), stacklevel=3)
        if newest is None:
            raise FileNotFoundError(f"{directory} holds no state to load")
        self.project_configuration.iteration = max(self.project_configuration.iteration, newest + 1)
        return stock

    def _read(self, source: resuming.Source, flags: Mapping[str, Any]) -> None:
        saved = source.info.metadata
        into = _state.parts(self, _state.call_load_hooks(self, str(source.folder)), saved["without_frozen"])
        counts = [sum(name.startswith("registered") for name in names) for names in (saved["parts"], into)]
        if counts[0] != counts[1]:
            raise Error(
                f'"{source.folder}" holds {counts[0]} registered objects, and this job has {counts[1]}'
            )
        keys = _state.select(into, flags)
        is_whole = set(keys) >= set(saved["parts"])
        strict = flags.get("strict", flags.get("load_module_strict", True))
        restored = source.read(into, None if is_whole else keys, strict)
        _logger.info("Resumed step %d from %s", restored.step, restored.source)
