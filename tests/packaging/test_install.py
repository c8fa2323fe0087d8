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


def failed_install(tmp_path, cmake_options, **variables):
    """What pip says when those settings hide a part of this system."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        ROOT,
    ]
    variables["CMAKE_ARGS"] = cmake_options
    result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    said = result.stdout + result.stderr
    assert result.returncode == 1 and "Building CXX" not in said, said
    return said


def test_an_install_from_source_names_each_missing_library_and_no_other(tmp_path):
    said = failed_install(tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON", PKG_CONFIG_LIBDIR=str(tmp_path))
    assert "apt install libcli11-dev libhwy-dev liburing-dev libxxhash-dev libzstd-dev\n" in said
    assert "dnf install cli11-devel highway-devel liburing-devel xxhash-devel libzstd-devel\n" in said


def test_an_install_from_source_without_a_compiler_still_looks_for_the_rest(tmp_path):
    assert "apt install g++\n" in failed_install(tmp_path, "", CXX="no-such-compiler")
    nothing = f"-DCMAKE_FIND_ROOT_PATH={tmp_path} -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    nothing += " -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON"
    said = failed_install(tmp_path, nothing, CXX="no-such-compiler")
    named = re.search("apt install (.*)", said)[1].split()
    needed = re.findall(r"\b(?:lib|nlohmann)\S+-dev\b", (ROOT / "scripts/system-packages").read_text())
    assert set(named) - {"python3-dev"} == {"g++", "pkg-config", *needed}


def test_the_demo_resumes_and_rolls_back_from_memory_and_writes_its_report(tmp_path):
    page = tmp_path / "report.html"
    printed = subprocess.check_output([sys.executable, ROOT / "examples/demo/demo.py", page], text=True)
    assert re.search("resumed at step 4. from memory.*rolled back to step 6. from memory", printed, re.DOTALL)
    assert "spike" in page.read_text()
