"""`ckpt install-units`. tests/guest runs its units under a real systemd."""

import shutil
import subprocess

import pytest
from programs import BIN, ckpt

UNITS = ["ckptd.service", "ckptd.socket"]


@pytest.fixture(autouse=True)
def systemctl(tmp_path, monkeypatch):
    """A stand-in that logs its arguments, so that no test reaches the user's own manager."""
    program = tmp_path / "path/systemctl"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$@" >>"$0.log"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return program


def install_from(place, units):
    """Runs a copy of the programs that lies in `place`."""
    place.mkdir()
    for name in ("ckpt", "ckptd"):
        shutil.copy(BIN / name, place)
    return subprocess.run([place / "ckpt", "install-units", units], capture_output=True, text=True)


def test_it_writes_the_units_and_starts_the_socket_and_may_be_run_again(tmp_path, systemctl):
    for _ in range(2):
        assert "enable-linger" in ckpt("install-units").stdout
    units = tmp_path / ".config/systemd/user"
    assert sorted(path.name for path in units.iterdir()) == UNITS
    assert f'\nExecStart="{(BIN / "ckptd").resolve()}"\n' in (units / "ckptd.service").read_text()
    calls = ["--user daemon-reload", "--user enable --now ckptd.socket", "--user try-restart ckptd.service"]
    assert systemctl.with_suffix(".log").read_text().splitlines() == 2 * calls


def test_systemd_finds_programs_whose_path_is_full_of_its_syntax(tmp_path, systemctl, monkeypatch):
    place, units = tmp_path / "my env 100%h ${HOME} $x; #é", tmp_path / "units"
    assert install_from(place, units).returncode == 0
    assert not systemctl.with_suffix(".log").exists()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    verify = ["systemd-analyze", "--user", "verify", *(units / name for name in UNITS)]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if "ckpt" in line]) == (0, [])
    for name in ("ckpt", "ckptd"):
        (place / name).unlink()
        assert (
            f"{place / name} is not executable"
            in subprocess.run(verify, capture_output=True, text=True).stderr
        )
        shutil.copy("/bin/true", place / name)


@pytest.mark.parametrize("name", ["it's", "back\\slash", "new\nline"])
def test_a_path_that_systemd_cannot_start_is_refused(tmp_path, name):
    result = install_from(tmp_path / name, tmp_path / "units")
    assert result.returncode == 1 and "Install ckptd elsewhere" in result.stderr
    assert not (tmp_path / "units").exists()


def test_a_unit_of_the_user_s_own_is_left_alone(tmp_path):
    (tmp_path / "ckptd.socket").write_text("[Socket]\n")
    assert "Move it away first" in ckpt("install-units", tmp_path, status=1).stderr
    assert [path.read_text() for path in tmp_path.glob("ckptd.*")] == ["[Socket]\n"]


def test_it_says_why_it_fails(tmp_path, systemctl, monkeypatch):
    systemctl.write_text("#!/bin/sh\necho Failed to connect to bus >&2; exit 1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    said = ckpt("install-units", status=1).stderr
    assert "Failed to connect to bus" in said and "needs a login session under systemd" in said
    assert (tmp_path / "config/systemd/user/ckptd.service").exists()
    assert "cannot create" in ckpt("install-units", systemctl / "below", status=1).stderr
