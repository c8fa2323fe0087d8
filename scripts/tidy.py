"""Runs clang-tidy on the given C++ files: tidy.py BUILD_DIRECTORY FILE...

clang-tidy spends most of its time in system headers. So the files that are compiled with the same flags
are checked as one translation unit, which visits those headers once.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / ".clang-tidy"
# clang-tidy refuses to run without a check, and this one costs nothing.
PARSE_ONLY = "--checks=-*,misc-unused-alias-decls"

Flags = tuple[str, ...]


def by_flags(build: Path, files: list[Path]) -> dict[Flags, list[Path]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    groups = defaultdict(list)
    for file in files:
        if file not in commands:
            sys.exit(f"{file} is in no target of {build}")
        groups[tuple(commands[file][1 : commands[file].index("-o")])].append(file)
    return groups


def tidy(files: list[Path], flags: Flags, *options: str) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{file}"  // NOLINT\n' for file in files)
        unit.flush()
        command = ["clang-tidy-14", "--quiet", f"--config-file={CONFIG}", *options, unit.name]
        command += ["--", *flags, "-w", "-ferror-limit=0"]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def split(files: list[Path], flags: Flags) -> list[list[Path]]:
    """Batches that compile, since two files may give one name to different private things."""
    if len(files) == 1 or (trial := tidy(files, flags, PARSE_ONLY)).returncode == 0:
        return [files]
    blamed = set(re.findall(r"^(.+?):\d+:\d+: error", trial.stdout, re.MULTILINE))
    apart = [file for file in files[1:] if str(file) in blamed] or files[len(files) // 2 :]
    return split([file for file in files if file not in apart], flags) + split(apart, flags)


def check(flags: Flags, files: list[Path]) -> bool:
    results = [tidy(batch, flags) for batch in split(files, flags)]
    failed = [result.stdout for result in results if result.returncode != 0]
    print(*failed, sep="", end="", flush=True)
    return not failed


def main() -> None:
    groups = by_flags(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]])
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda group: check(*group), largest_first))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
