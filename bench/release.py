"""An earlier release of ckptd, built from the history, to compare with."""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from bench.harness import ROOT


def python_with(commit: str, cache: Path) -> Path:
    """A Python that has this one's packages, and that commit's ckptd. The first call takes minutes."""
    directory = cache / f"release-{commit}"
    python = directory / "bin" / "python"
    if (directory / "bin" / "ckpt").exists():
        return python
    venv.create(directory, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    others = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "others.pth").write_text("\n".join(others))
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)
        install = ["install", "--quiet", "--no-build-isolation", "--no-deps", "--ignore-installed", source]
        subprocess.run([python, "-m", "pip", *install], check=True, stdout=sys.stderr)
    return python
