"""The .deb and the wheel that scripts/package-local builds."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from namespaces import isolated
from packages import SET_UP, package
from programs import ROOT, ckpt_json


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("deb")
    subprocess.run(["dpkg-deb", "--raw-extract", package("*.deb"), root], check=True)
    return root


def test_the_deb_has_programs_library_units_manual_and_a_config_that_pins_nothing(unpacked):
    paths = """bin/ckpt bin/ckptd include/ckptd/ckptd.h lib/systemd/system/ckptd@.service
        lib/systemd/user/ckptd.socket share/bash-completion/completions/ckpt
        share/doc/ckptd/examples/preemptible.toml"""
    assert [path for path in paths.split() if not (unpacked / "usr" / path).is_file()] == []
    assert list(unpacked.glob("usr/lib/**/libckptd.so.0"))
    assert {path.name for path in unpacked.iterdir()} == {"DEBIAN", "etc", "usr"}
    assert re.search("^Depends: .*liburing2", (unpacked / "DEBIAN/control").read_text(), re.MULTILINE)
    (config,) = (unpacked / "DEBIAN/conffiles").read_text().split()
    assert "# memory_budget = " in (unpacked / config[1:]).read_text()
    assert ckpt_json("config", unpacked / config[1:]) == ckpt_json("config")
    for page in ("man1/ckpt.1", "man5/ckptd.toml.5", "man8/ckptd.8"):
        man = ["man", "--warnings", "--local-file", unpacked / "usr/share/man" / page]
        shown = subprocess.run(man, capture_output=True, text=True, check=True)
        assert ("SEE ALSO" in shown.stdout, shown.stderr) == (True, "")


@pytest.mark.parametrize(
    ("manager", "units"),
    [
        ("system", ["ckptd@alice.socket", "ckptd@alice.service", "ckptd.slice"]),
        ("user", ["ckptd.socket", "ckptd.service"]),
    ],
)
def test_systemd_accepts_the_units(unpacked, tmp_path, monkeypatch, manager, units):
    monkeypatch.setenv("SYSTEMD_UNIT_PATH", f"{unpacked}/usr/lib/systemd/{manager}:")
    monkeypatch.setenv("MANPATH", f"{unpacked}/usr/share/man:")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    installed = ["sh", "-c", 'mount -n --bind "$0" /usr/local/bin && exec "$@"', unpacked / "usr/bin"]
    command = [*isolated(), *installed, "systemd-analyze", f"--{manager}", "verify", *units]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    # A key that systemd does not know is only a warning.
    assert (result.returncode, [line for line in result.stderr.splitlines() if "ckpt" in line]) == (0, [])


def test_the_system_service_stays_sandboxed(unpacked, tmp_path):
    unit = tmp_path / "ckptd@alice.service"
    unit.write_text((unpacked / "usr/lib/systemd/system/ckptd@.service").read_text())
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=25", unit]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_wheel_needs_no_system_package_and_runs_the_readme_example(tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", "--no-index", package("*manylinux*.whl")], check=True)
    [site] = venv.glob("lib/python*/site-packages")
    binaries = [*site.glob("ckptd/_native*.so"), *site.glob("ckptd.scripts/*")]
    assert len(binaries) == 3
    needed = re.findall(r"=> (\S+)", subprocess.check_output(["ldd", *binaries], text=True))
    outside = {Path(path).name.split(".")[0] for path in needed if not Path(path).is_relative_to(venv)}
    assert outside <= {"libc", "libgcc_s", "libm", "libstdc++", "libz"}

    # PyTorch comes from this environment, to spare a second download.
    (site / "frameworks.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(
        f"{SET_UP}{example}print(ckptd.__file__, ckptd.load('runs/gpt2').step)"
    )
    command = [venv / "bin/ckpt", "run", "--", venv / "bin/python", "train.py"]
    printed = subprocess.check_output(
        command, cwd=tmp_path, env={**os.environ, "PATH": "/usr/bin:/bin"}, text=True
    )
    assert printed.split() == [str(site / "ckptd/__init__.py"), "10000"]
    assert Path(f"/proc/{ckpt_json('status')['pid']}/exe").resolve().is_relative_to(venv)


@pytest.mark.parametrize("option", ["--target", "--user"])
def test_the_wheel_s_commands_work_outside_an_environment_and_without_pytorch(tmp_path, monkeypatch, option):
    place, python = tmp_path / "my 100% place", tmp_path / "my env/bin/python"
    # pip allows --user only where the system's packages show.
    shared = ["--system-site-packages"] * (option == "--user")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *shared, python.parents[1]], check=True)
    monkeypatch.setenv("PYTHONUSERBASE" if option == "--user" else "PYTHONPATH", str(place))
    where = [option] if option == "--user" else [option, place]
    install = ["--python", python, "install", "-q", "--no-index", *where, package("*manylinux*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PATH", "/nowhere")
    assert "resumed bit for bit" in subprocess.check_output(
        [place / "bin/ckpt", "selftest", tmp_path], text=True
    )
