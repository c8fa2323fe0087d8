"""Takes the place of an engine's two methods.

A `CheckpointEngine` would not do. It is handed flat partitions as files, and DeepSpeed refuses another number
of ranks before it asks for any.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo, PathLike
from ckptd._handlers import zero
from ckptd._handlers.kinds.engines import Progress, Weights
from ckptd.integrations._kit import checkpointers, named_saves, objects, options, ranks, resuming

_Engine = TypeVar("_Engine")
_Loaded = tuple[str, dict[str, Any]] | tuple[None, None]

_LATEST = "latest"  # DeepSpeed's file with the tag of the last save
_STOCK_FILES = named_saves.StockFiles("*_model_states.pt", ("*_optim_states.pt",))


def attach(engine: _Engine, **ckptd_options: Any) -> _Engine:
    """Returns `engine`, whose saves now return once each rank's partitions are in shared memory.

    The options are `config` (a dict), `run_id`, `settings` and `allow_pickle`, as `Checkpointer` takes them.
    """
    if not zero.is_engine(engine):
        raise Error(
            f"attach takes the engine that deepspeed.initialize returns, not a {type(engine).__name__}"
        )
    if what := zero.not_covered(engine):
        raise Error(f"ckptd does not cover DeepSpeed with {what}. Use DeepSpeed's own checkpoints")
    methods = _Methods(engine, options.checked(ckptd_options, "The calls of save_checkpoint"))
    vars(engine).update(save_checkpoint=methods.save_checkpoint, load_checkpoint=methods.load_checkpoint)
    return engine


def _weights(engine: Any, without_frozen: bool) -> Weights:
    return Weights.without_frozen(engine) if without_frozen else Weights(engine)


def _latest_tag(root: Path) -> str | None:
    return (root / _LATEST).read_text().strip() or None if (root / _LATEST).is_file() else None


def _newest_stock_tag(root: Path) -> str | None:
    tags = [path.name for path in root.iterdir() if _STOCK_FILES.are_in(path)]
    return max(tags, key=lambda tag: [int(number) for number in re.findall(r"\d+", tag)], default=None)


class _Methods:
    """Their arguments and results are DeepSpeed's."""

    def __init__(self, engine: Any, given: Mapping[str, Any]) -> None:
        self._engine, self._options = engine, given

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if not save_dir:
            raise ValueError(f"save_dir must name a directory, and is {save_dir!r}")
        engine, root = self._engine, Path(save_dir).resolve()
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        state = {
            "model": _weights(engine, exclude_frozen_parameters),
            "optimizer": Progress(engine),
            "client_state": objects.encode(dict(client_state or {})),
        }
        notes = {"latest": bool(save_latest), "without_frozen": bool(exclude_frozen_parameters)}
        run = named_saves.open_run(root, self._options)
        run.save(root / tag, engine.global_steps, lambda: state, _STOCK_FILES, **notes)

        if save_latest and run.keeps_folders:
            (root / _LATEST).unlink(missing_ok=True)  # ext4 flushes a file that is replaced otherwise
            (root / _LATEST).write_text(tag)
        ranks.on_first_rank(lambda: None)  # scripts count on every rank seeing the folder afterwards
        if engine.monitor.enabled:
            stats = checkpointers.stats_to_log(run.checkpointer)
            engine.monitor.write_events([(*item, engine.global_samples) for item in stats.items()])
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> _Loaded:
        root = Path(load_dir).resolve()
        flags = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only

        def load_stock(own_tag: Any) -> _Loaded:
            engine = self._engine
            loaded: _Loaded = type(engine).load_checkpoint(engine, load_dir, own_tag, *flags, custom_load_fn)
            return loaded

        def read(source: resuming.Source) -> _Loaded:
            if custom_load_fn is not None:
                raise Error("custom_load_fn needs a whole state dict. Get that with ckptd.load")
            return self._read(source, *flags)

        name = ranks.on_first_rank(lambda: _latest_tag(root)) if tag is None else str(tag)
        is_stock = bool(name) and ranks.on_first_rank(lambda: _STOCK_FILES.are_in(root / str(name)))
        if (is_stock and tag is not None) or self._engine.load_universal_checkpoint():
            return load_stock(tag)
        saves = resuming.Saves(root, self._options, trains=load_optimizer_states and not load_module_only)
        if tag is not None:
            if own := saves.find(root / str(tag)):
                return saves.load(own, read, root / str(tag))
            raise Error(
                f'"{root}" has no save with the tag {tag!r}. `ckpt ls {root}` shows those that it has'
            )
        if is_stock and not saves.had_no_folder:
            return load_stock(None)
        if candidates := self._up_to_latest(saves, root, name):
            return saves.load(candidates, read, None)
        stock = name and ranks.on_first_rank(lambda: _newest_stock_tag(root))
        return load_stock(stock) if stock else (None, None)

    @staticmethod
    def _up_to_latest(saves: resuming.Saves, root: Path, name: str | None) -> list[CheckpointInfo]:
        latest = [info for info in saves.all if info.metadata.get("latest")]
        if name is None or saves.had_no_folder:
            return latest
        if own := saves.find(root / name):
            return [info for info in saves.all[: saves.all.index(own[-1])] if info in latest] + own[-1:]
        instead = f"step {latest[-1].step} is loaded" if latest else "no save through ckptd is loaded"
        warnings.warn(f'the save of "{root / name}" never reached the disk, so {instead}', stacklevel=3)
        return latest

    def _read(
        self, source: resuming.Source, strict: bool, optimizer: bool, scheduler: bool, module_only: bool
    ) -> _Loaded:
        weights, progress = (
            _weights(self._engine, source.info.metadata["without_frozen"]),
            Progress(self._engine),
        )
        into: dict[str, Any] = {"model": weights, "client_state": None}
        keys = list(into) if module_only or not (optimizer and scheduler) else None
        if not module_only:
            into["optimizer"] = progress
            keys = keys and keys + [f"optimizer/{key}" for key in progress.keys(optimizer, scheduler)]
        state = source.read(into, keys, strict).state
        weights_only = not self._options.get("allow_pickle")
        return str(source.folder), objects.decode(
            state["client_state"], weights_only, "pass allow_pickle=True to attach"
        )
