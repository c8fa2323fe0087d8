"""`export_checkpoint` and `import_checkpoint`, which run `ckpt`, so that no tensor enters this process.

`ckpt` reads safetensors itself. For PyTorch's pickled files, this package finds where the tensors' bytes lie,
and passes it a description.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo, PathLike, Step, info_from
from ckptd._core.programs import daemon_program
from ckptd._exchange import dcp, torch_save
from ckptd._exchange.description import Description
from ckptd._exchange.files import Files, reading
from ckptd._handlers import peft_configs

_TORCH_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def _ckpt(verb: str, options: list[str], paths: list[PathLike], description: bytes = b"") -> Any:
    beside = os.path.dirname(os.fsdecode(daemon_program()))
    program = shutil.which("ckpt", path=beside or None) or shutil.which("ckpt")
    if program is None:
        raise Error("the program `ckpt` is missing. Install ckptd again")
    command = [program, verb, "--json", *options, "--", *paths]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            output, errors = process.communicate(description)
        except BaseException:
            process.terminate()  # on this signal, it removes what it has written
            process.wait()
            raise
    if process.returncode != 0:
        message = errors.decode(errors="replace").strip().removeprefix("ckpt: ")
        raise Error(message or f"`ckpt {verb}` ended with status {process.returncode}")
    return json.loads(output)


def _options(**values: object) -> list[str]:
    """As command-line words. A list repeats its option, and None or False leaves it out."""
    words: list[str] = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                words.append(flag if item is True else f"{flag}={item}")
    return words


def _warn(left_out: list[str], notes: list[str]) -> None:
    for message in notes + ["left out: " + ", ".join(left_out)] * bool(left_out):
        warnings.warn(message, stacklevel=3)


def export_checkpoint(
    directory: PathLike,
    output: PathLike,
    *,
    step: Step | Literal["newest"] = None,
    keys: Iterable[str] | None = None,
    format: Literal["safetensors", "huggingface", "peft", "ferrotorch"] | None = None,
    config: Any = None,
    dtype: Any = None,
    average: int | None = None,
    adapter: str | None = None,
    max_shard_size: int | str | None = None,
    ranks: int | None = None,
    shard_dim: int | None = None,
    from_rank: int | None = None,
    untie: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Writes a checkpoint's tensors as safetensors, as `ckpt export` does, and returns the files.

    It needs no daemon, and warns of whatever it leaves out.

    - `directory`: the run.
    - `output`: one file if the name ends in ".safetensors", and otherwise a folder for `from_pretrained`.
    - `step`, `keys`: which checkpoint, and which parts of it, as for `restore`. By default a folder gets the
      state's "model", and a file the whole state. `step="newest"` takes a live run's newest snapshot from
      memory, if that is newer than its checkpoints.
    - `format`: the layout, if it is not to be chosen from the output's name, the model and the options.
    - `config`: becomes config.json, or adapter_config.json. It is a file, a dict, a Hugging Face model's
      `config`, or a `PeftConfig`.
    - `dtype`: the float type to cast to: a name such as "bfloat16", or a dtype of PyTorch, NumPy or JAX.
    - `average`: takes the mean of that many regular checkpoints, up to `step`.
    - `adapter`: names one of a PEFT model's adapters.
    - `max_shard_size`: the size at which Hugging Face's layout begins another file, such as "5GB".
    - `ranks`, `shard_dim`: write ferrotorch's layout for that many ranks, split along that dimension.
    - `from_rank`: whose per-rank values to take.
    - `untie`: writes a tied tensor under each of its names.
    - `overwrite`: replaces an older export.
    """
    if isinstance(step, CheckpointInfo) and step.path is None:
        raise Error(f"step {step.step} is not durable yet. Wait for its `Save` first")
    chosen = [keys] if isinstance(keys, str) else list(keys or ())
    if keys is not None and not chosen:
        raise Error("keys must list one or more paths, such as ['model']")
    with contextlib.ExitStack() as stack:
        if not isinstance(config, str | os.PathLike | None):
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".json"))
            file.write(_config_text(config))
            file.flush()
            config = file.name
        options = _options(
            step=step.path if isinstance(step, CheckpointInfo) else step,
            keys=[key or "/" for key in chosen],
            format=format,
            config=config,
            dtype=None if dtype is None else _dtype_name(dtype),
            average=None if average is None else whole_number(average, "average"),
            adapter=adapter,
            max_shard_size=max_shard_size,
            ranks=ranks,
            shard_dim=shard_dim,
            from_rank=from_rank,
            untie=bool(untie),
            overwrite=bool(overwrite),
        )
        report = _ckpt("export", options, [directory, output])
    _warn([f"{item['path']} ({item['what']})" for item in report["left_out"]], report["notes"])
    folder = Path(output).absolute().parent if report["format"] == "safetensors" else Path(output).absolute()
    return [folder / name for name in report["files"]]


def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _config_text(config: Any) -> str:
    if hasattr(config, "peft_type"):
        return peft_configs.config_text(config)
    if hasattr(config, "to_json_string"):
        return str(config.to_json_string())
    try:
        return json.dumps(dict(config), indent=2) + "\n"
    except (TypeError, ValueError) as error:
        raise Error(
            f"config must be a file, a dict that is like JSON, or a model's config: {error}"
        ) from None


def _torch_entry(source: Path) -> Path | None:
    """The file to start from, if PyTorch wrote the source. None leaves the source to `ckpt`."""
    if source.is_dir():
        names = {entry.name for entry in source.iterdir()}
        if dcp.METADATA in names or any(name.endswith(".distcp") for name in names):
            return source / dcp.METADATA
        if any(name.endswith(".safetensors") for name in names):
            return None
        return next((source / name for name in _TORCH_WEIGHTS if name in names), None)
    if source.name == dcp.METADATA or source.name.endswith(".bin.index.json"):
        return source
    if source.suffix in (".safetensors", ".json") or not source.is_file():
        return None
    with source.open("rb") as file:
        lead = file.read(16)
    is_safetensors = lead[8:9] == b"{" and not lead.startswith(torch_save.ZIP_MAGIC)
    is_git_lfs_pointer = lead.startswith(b"version https")
    return None if is_safetensors or is_git_lfs_pointer else source


def _subtree(tree: Any, part: str, source: Path) -> Any:
    for name in filter(None, part.split("/")):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
        children = {str(key): child for key, child in items}
        if name not in children:
            raise Error(
                f'"{source}" has no part "{part}". At that level it has: {", ".join(list(children)[:20])}'
            )
        tree = children[name]
    return tree


def _describe(files: Files, source: Path, entry: Path, part: str, under: str) -> tuple[bytes, list[str]]:
    if entry.name == dcp.METADATA:
        kind, tree = "dcp", dcp.read_directory(files, entry.parent)
    else:
        read = torch_save.read_shards if entry.suffix == ".json" else torch_save.read_file
        kind, tree = "torch", read(files, entry)
    with reading(entry):
        tree = _subtree(tree, part, source)
        description = Description(tree, under)
        if not description.tensors and description.left_out:
            raise Error(
                f'"{source}" holds no tensors outside objects that only their own code can rebuild: '
                f"{', '.join(description.left_out[:5])}. If you trust it, load it and save its state_dict()"
            )
        return description.to_json(kind, source, files.paths()), description.left_out


def import_checkpoint(
    directory: PathLike,
    source: PathLike,
    *,
    step: int = 0,
    part: str | None = None,
    under: str | None = None,
    ties: Mapping[str, str] | None = None,
) -> CheckpointInfo:
    """Makes `source` the newest checkpoint of the run in `directory`, which it creates if need be.

    It reads safetensors files and folders, as `ckpt import` does, and also `torch.save` files and DCP
    directories. It runs no code from them.

    - `step`: the new checkpoint's step.
    - `part`: takes only this path of one of PyTorch's files, such as "state_dict".
    - `under`: its place in the state, or "/" for the root. By default a lone state dict goes under "model".
    - `ties`: maps each path that the source dropped for being tied to the path that it kept.
    """
    source = Path(source).absolute()
    options = _options(
        step=whole_number(step, "step"),
        under=under if under is None else under or "/",
        tie=[f"{new}={old}" for new, old in (ties or {}).items()],
    )
    with reading(source):
        entry = _torch_entry(source)
    if entry is None and part is not None:
        raise Error(f'part is for the files of torch.save and DCP, and "{source}" is neither')
    with Files() as files:
        description, left_out = (
            _describe(files, source, entry, part or "", under or "") if entry else (b"", [])
        )
        report = _ckpt("import", options, [directory, "-" if entry else source], description)
    _warn(left_out, report["notes"])
    path = Path(directory).absolute() / "checkpoints" / report["checkpoint"]
    return info_from((json.dumps(report["info"]), os.fsencode(path)))
