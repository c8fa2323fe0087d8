"""The product as a new user gets it."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
from packages import SET_UP
from programs import ROOT


@pytest.mark.soak  # it compiles everything once more
def test_pip_installs_from_a_git_url_and_the_readme_example_runs(tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "-q", f"git+{ROOT.as_uri()}"]
    subprocess.run(install, check=True, env={**os.environ, "TMPDIR": str(tmp_path)})
    # PyTorch comes from this environment, behind the new one's own packages, to spare a second download.
    [site] = venv.glob("lib/python*/site-packages")
    (site / "frameworks.pth").write_text(sysconfig.get_path("purelib"))

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = tmp_path / "train.py"
    script.write_text(f"{SET_UP}{example}print(ckptd.__file__, resumed and resumed.step)")
    bare = {**os.environ, "PATH": "/usr/bin:/bin"}  # the package finds its own daemon
    for resumed in (None, 10_000):
        printed = subprocess.check_output([venv / "bin/python", script], cwd=tmp_path, env=bare, text=True)
        assert printed.split() == [str(site / "ckptd/__init__.py"), str(resumed)]
    assert "10000" in subprocess.check_output([venv / "bin/ckpt", "ls", "runs/gpt2"], cwd=tmp_path, text=True)


def test_the_demo_resumes_from_memory():
    assert "memory" in subprocess.check_output([sys.executable, ROOT / "examples/demo/demo.py"], text=True)
