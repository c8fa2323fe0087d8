"""What a `checkpoint_id` means: the step that it states, and the save that was made under it.

Each save records its name in its metadata, so a name leads to its own save whatever numbers it holds.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo

# A save's metadata. Stored runs have these keys, so they are for good.
_ID = "checkpoint_id"  # null for a save without a name
_PLACE = "place"
_REPEATS = "repeats"
_MOST_REPEATED_NAMES = 32

# Neither 0.25, 1e-4 nor 10k states a step.
_LABELLED_STEP = re.compile(r"(?:step|iter|iteration)[-_=. ]?(\d+)(?![\dkmb]|\.\d|e[-+]?\d)", re.IGNORECASE)
_LONE_NUMBER = re.compile(r"(?<![^-_=.])\d+(?![^-_=.])")
_LAST_NUMBER = re.compile(r"(?:^|[-_=.]|step|iter)(\d+)$")
_LAST_FRACTION = re.compile(r"\d(?:\.|e-?)\d+$")


class Name(NamedTuple):
    text: str
    """As it was given."""
    place: str
    """The path that it stands for, from the run's directory, so that the two can be moved together."""

    @property
    def labelled_step(self) -> int | None:
        """As in "step=100-loss=0.25"."""
        steps = {int(digits) for digits in _LABELLED_STEP.findall(Path(self.text).name)}
        return steps.pop() if len(steps) == 1 else None

    @property
    def last_number(self) -> int | None:
        """The number that ends it, which was the step in the release that recorded no names."""
        found = _LAST_NUMBER.search(Path(self.text).name)
        return int(found[1]) if found else None

    @property
    def step(self) -> int | None:
        """The labelled step, or else the number in "checkpoint-100", if no other could be meant."""
        if self.labelled_step is not None:
            return self.labelled_step
        name = Path(self.text).name
        has_rival = len(_LONE_NUMBER.findall(name)) > 1 or len(_LABELLED_STEP.findall(name)) > 1
        return None if has_rival or _LAST_FRACTION.search(name) else self.last_number


def parse(checkpoint_id: Any, run: Path) -> Name | int | None:
    """An integer is a step. None if there is no id, or if it is the run's own directory."""
    if not isinstance(checkpoint_id, str | os.PathLike):
        return None if checkpoint_id is None else whole_number(checkpoint_id, "checkpoint_id")
    path = Path(checkpoint_id)
    place = os.path.relpath(path.resolve(), run.resolve())
    return None if place == os.curdir else Name(_storable(str(path)), _storable(place))


def _storable(path: str) -> str:
    """Metadata is UTF-8, which a path need not be."""
    return path.encode(errors="backslashreplace").decode()


def _recorded(info: CheckpointInfo) -> dict[str, Any]:
    """Empty for a save that did not record whether it has a name."""
    return info.metadata if isinstance(info.metadata, dict) and _ID in info.metadata else {}


def _repeat_of(place: str, info: CheckpointInfo) -> int:
    return int(_recorded(info).get(_REPEATS, {}).get(place, 0))


class Register:
    """The names that one run has used.

    A name's last save may leave the ring unwritten, or be removed, while an earlier one stays. So each save
    also records how often the latest names to be used again were repeated, which shows that.
    """

    def __init__(self, saves: list[CheckpointInfo]) -> None:
        self._used = {_recorded(info).get(_PLACE) for info in saves}
        self._repeats: dict[str, int] = {}
        for info in saves:
            self._repeats.update(_recorded(info).get(_REPEATS, {}))

    def add(self, name: Name | None) -> dict[str, Any]:
        """Returns the metadata for a save. Even if that is skipped, it outdates the last one of its name."""
        repeats = dict(self._repeats)
        if name is not None and (name.place in self._used or name.place in repeats):
            repeats[name.place] = repeats.pop(name.place, 0) + 1
        metadata: dict[str, Any] = {_ID: None} if name is None else {_ID: name.text, _PLACE: name.place}
        if repeats:
            metadata[_REPEATS] = dict(list(repeats.items())[-_MOST_REPEATED_NAMES:])
        self._used.add(metadata.get(_PLACE))
        self._repeats = metadata.get(_REPEATS, {})
        return metadata


def find(name: Name, saves: list[CheckpointInfo]) -> CheckpointInfo:
    """The last of `saves`, which come oldest first, that was made under this name. It raises if in doubt."""
    # The same text will do from another working directory, and "step-1" is also RUN/step-1.
    own = [info for info in saves if _recorded(info).get(_PLACE) == name.place] or [
        info
        for info in saves
        if (recorded := _recorded(info)).get(_ID)
        and {recorded[_ID], recorded[_PLACE]} & {name.text, name.place}
    ]
    if not own:
        return _find_by_step(name, saves)
    last, place = own[-1], _recorded(own[-1])[_PLACE]
    if any(_repeat_of(place, info) > _repeat_of(place, last) for info in saves[saves.index(last) :]):
        raise Error(
            f'the last save with checkpoint_id "{name.text}" is not on disk: it has been removed, or was not '
            f"given persist=True. For the one before, give the reader step {last.step} and no checkpoint_id"
        )
    return last


def _find_by_step(name: Name, saves: list[CheckpointInfo]) -> CheckpointInfo:
    """Among the saves that have no name, or did not record it."""
    step = name.last_number
    unnamed = [info for info in saves if not _recorded(info).get(_ID)]
    found = [info for info in unnamed if info.step == step]
    if found and name.step == step:
        return found[-1]
    # "step100-loss0.25" was once saved as step 25. So was any other name that ends alike.
    unrecorded = [info for info in found if not _recorded(info)]
    if len(unrecorded) == 1 and not any(info.step == name.step for info in unnamed):
        return unrecorded[0]
    if unrecorded:
        raise Error(
            f'checkpoint_id "{name.text}" could mean several saves, whose names were not recorded. '
            "Give the reader one of the run's history() as its step, and no checkpoint_id"
        )
    raise Error(
        f'the run has no save with checkpoint_id "{name.text}". It was never made, is not on disk, or has '
        f"been removed{_listing(_recorded(info).get(_ID) for info in saves)}"
    )


def _listing(names: Iterable[str | None]) -> str:
    latest = [f'"{name}"' for name in dict.fromkeys(names) if name][-5:]
    return f". The latest names are {', '.join(latest)}" if latest else ". `ckpt ls` shows its steps"
