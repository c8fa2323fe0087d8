"""Groups of trainers, for sweeps."""

import inspect
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd import _native
from ckptd._core.arguments import to_json
from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd._output import RunOutput


@dataclass(frozen=True)
class Suite:
    """A group within a `Collection`. The ids of its `trainers` all get `name` and a `/` in front."""

    name: str
    trainers: Iterable[Any]

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "trainers", tuple(_members(self.trainers))
        )  # a generator could be read only once


def _members(trainers: Any) -> Iterable[Any]:
    """A lone collection or suite counts as one member, since iterating over a collection gives its ids."""
    return [trainers] if isinstance(trainers, Collection | Suite) else trainers


def _flatten(item: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Collection):
        yield from ((prefix + run_id, trainer) for run_id, trainer in item.items())
    elif isinstance(item, Suite):
        for child in item.trainers:
            yield from _flatten(child, f"{prefix}{item.name}/")
    elif not hasattr(item, "run_id") or not callable(getattr(item, "train", None)):
        raise Error(
            f"a collection cannot take a {type(item).__qualname__}: "
            "only suites, collections, and trainers with a `run_id` and a `train` method"
        )
    elif not isinstance(item.run_id, str):
        raise Error(f"the run id of a {type(item).__qualname__} is {item.run_id!r}, not a string")
    else:
        yield prefix + item.run_id, item


class Collection:
    """A sweep: several trainers that run in turn, each with its own run below `root`.

    Run the sweep again after an interruption, and it skips those that had finished. Iterating gives the ids.

    A trainer is any object with a `run_id` and a `train(use_cache)` method. Its run is in `root / run_id`,
    which `train` also gets if it has a `directory` parameter. It may have `settings`, the same that it passes
    to `Checkpointer`. With `retain_models_in_memory=False`, each trainer's snapshots are freed after its
    turn, and its `unload_model` method is called if it has one.
    """

    def __init__(
        self, root: PathLike, trainers: Iterable[Any] = (), *, retain_models_in_memory: bool = True
    ) -> None:
        self.root = Path(root)
        self.retain_models_in_memory = retain_models_in_memory
        self._trainers: dict[str, Any] = {}
        self.merge(*_members(trainers))

    def merge(self, *items: Any) -> "Collection":
        """Adds trainers, suites and other collections, all or none, and returns this collection."""
        more = [entry for item in items for entry in _flatten(item, "")]
        _native.check_run_ids([*self._trainers, *(run_id for run_id, _ in more)])
        self._trainers.update(more)
        return self

    def train(self, use_cache: bool = True) -> dict[str, Any]:
        """Trains each in turn, and returns what each `train` returned.

        With `use_cache`, it skips the finished runs whose recorded settings still match.
        """
        results = {}
        for run_id, trainer in self.items():
            directory = self.root / run_id
            settings = to_json(getattr(trainer, "settings", None), "settings", lenient=True)
            if not (use_cache and _native.is_cached(os.fsencode(directory), settings)):
                takes_directory = "directory" in inspect.signature(trainer.train).parameters
                where = {"directory": directory} if takes_directory else {}
                results[run_id] = trainer.train(use_cache=use_cache, **where)
            if not self.retain_models_in_memory:
                if isinstance(results.get(run_id), RunOutput):
                    results[run_id] = results[run_id].replace(state=None)  # it would keep the model alive
                getattr(trainer, "unload_model", lambda: None)()
                _native.free_ring(os.fsencode(directory))
        return results

    def get_trainer(self, run_id: str) -> Any:
        """The trainer with this id. Raises if there is none."""
        if run_id not in self._trainers:
            raise Error(f"the collection has no trainer with the run id {run_id!r}")
        return self._trainers[run_id]

    def keys(self) -> list[str]:
        """The ids, in order."""
        return list(self._trainers)

    def values(self) -> list[Any]:
        """The trainers, in order."""
        return list(self._trainers.values())

    def items(self) -> list[tuple[str, Any]]:
        """Each id with its trainer, in order."""
        return list(self._trainers.items())

    def __len__(self) -> int:
        return len(self._trainers)

    def __iter__(self) -> Iterator[str]:
        return iter(self._trainers)
