"""Makes a wheel self-contained: repair_wheel.py WHEEL DIRECTORY [TOOLCHAIN]

With the directory of scripts/manylinux-toolchain, the result must fit manylinux_2_28, and gets the licences
of the libraries within it. Without, it fits only systems as new as this one, which is enough for the tests.
"""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LARGEST_WHEEL_BYTES = 15_000_000
# The toolchain's packages whose code ends up in the wheel.
LIBRARIES = "cli11 fmt libboost-headers libhwy liburing nlohmann_json spdlog tomlplusplus xxhash zstd"
SCRIPTS = Path(__file__).parent


def tool(*arguments: object) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout + result.stderr)


def replace_launchers(root: Path, metadata: Path) -> None:
    """auditwheel's own fail after `pip install --user` or `--target`, and under a path with a space."""
    (data,) = root.glob("*.data")
    shutil.rmtree(data)
    shutil.copy(SCRIPTS.parent / "python/_ckptd_launcher.py", root)
    entries = "".join(f"{name} = _ckptd_launcher:{name}\n" for name in ("ckpt", "ckptd"))
    (metadata / "entry_points.txt").write_text(f"[console_scripts]\n{entries}")


def add_licences(metadata: Path, toolchain: Path) -> None:
    records = [json.loads(path.read_text()) for path in toolchain.glob("conda-meta/*.json")]
    unpacked = {record["name"]: Path(record["extracted_package_dir"]) for record in records}
    folders = {name: unpacked[name] / "info/licenses" for name in LIBRARIES.split()}
    folders["libstdc++"] = toolchain / "share/licenses/libstdc++"
    for name, folder in folders.items():
        shutil.copytree(folder, metadata / "licenses" / name)

    # nanobind carries robin-map, whose licence is the comment that opens its header.
    nanobind = importlib.metadata.distribution("nanobind")
    header = nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h").read_text()
    texts = {
        "nanobind": nanobind.read_text("licenses/LICENSE"),
        "robin-map": header[: header.index("*/") + 2],
    }
    for name, text in texts.items():
        (metadata / "licenses" / name).mkdir()
        (metadata / "licenses" / name / "LICENSE").write_text(text)


def main(wheel: str, directory: str, toolchain: str = "") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        tag = ["--plat", f"manylinux_2_28_{platform.machine()}", "--only-plat"] if toolchain else []
        tool("auditwheel", "repair", *tag, "--wheel-dir", work, wheel)
        (repaired,) = work.glob("*.whl")
        tool("wheel", "unpack", "--dest", work / "unpacked", repaired)
        (root,) = (work / "unpacked").iterdir()
        (metadata,) = root.glob("*.dist-info")
        replace_launchers(root, metadata)
        if toolchain:
            add_licences(metadata, Path(toolchain))
        tool("wheel", "pack", "--dest-dir", work, root)
        if (size := repaired.stat().st_size) > LARGEST_WHEEL_BYTES:
            sys.exit(f"{repaired.name} has {size:,} bytes, over the limit of {LARGEST_WHEEL_BYTES:,}")
        shutil.move(repaired, Path(directory, repaired.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
