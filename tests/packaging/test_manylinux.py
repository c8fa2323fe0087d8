"""What scripts/package leaves in dist/, on a system as old as the wheels' tag allows."""

import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import ckptd
import numpy as np
import pytest
from programs import BIN, ROOT

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(not list(ROOT.glob("dist/*.tar.gz")), reason="run scripts/package first"),
]

WORK = ROOT / "build/manylinux"
PYTHONS = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())
TAG = f"manylinux_2_28_{platform.machine()}"
NOBODY = 65534

# The sandbox has no shell, so this runs each argument as a command.
RUN_UNPRIVILEGED = f"""
import os, shlex, subprocess, sys
if os.getuid() == 0:
    os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
os.mkdir(os.environ["HOME"]), os.chdir(os.environ["HOME"])
for command in sys.argv[1:]:
    subprocess.run(shlex.split(command), check=True)
"""
INSTALL = "-m pip install -q --no-index --find-links /dist ckptd"


def wheel_for(version):
    (wheel,) = ROOT.glob(f"dist/*-cp{version.replace('.', '')}-{TAG}.whl")
    return wheel


@pytest.fixture(scope="module")
def on_old_system():
    """Runs commands with only glibc 2.28, GCC 8's runtime and a Python: no network, root or passwd."""
    runtime = WORK / "gcc8"
    subprocess.run([ROOT / "scripts/conda-packages", runtime, "libgcc-ng=8", "libstdcxx-ng=8"], check=True)
    (glibc,) = WORK.glob("toolchain/*/sysroot/lib64")

    def run(version, *commands, frameworks=None):
        mounts = {
            "/lib64": glibc,
            "/usr/lib64/libgcc_s.so.1": runtime / "lib/libgcc_s.so.1",
            "/opt/python": WORK / f"python{version}",
            "/dist": ROOT / "dist",
            "/source": ROOT / "examples",
            "/fixtures": ROOT / "tests/fixtures",
        }
        if frameworks:
            mounts |= {"/frameworks": frameworks, "/usr/lib64/libstdc++.so.6": runtime / "lib/libstdc++.so.6"}
        sandbox = shlex.split("""bwrap --unshare-net --unshare-pid --die-with-parent --proc /proc --dev /dev
            --ro-bind /sys /sys --perms 1777 --tmpfs /tmp --perms 1777 --tmpfs /dev/shm
            --perms 1777 --tmpfs /home --dir /opt --dir /usr/lib64 --clearenv --setenv HOME /home/user
            --setenv USER user --setenv PATH /opt/python/bin --setenv PYTHONPATH /frameworks""")
        for inside, outside in mounts.items():
            sandbox += ["--ro-bind", outside, inside]
        command = [*sandbox, "python", "-c", RUN_UNPRIVILEGED, *commands]
        return subprocess.check_output(command, text=True)

    return run


@pytest.mark.parametrize("version", PYTHONS)
def test_auditwheel_confirms_the_tag_and_each_library_has_its_licence(version):
    shown = subprocess.check_output([WORK / "tools/bin/auditwheel", "show", wheel_for(version)], text=True)
    newest_glibc = re.search(
        r'consistent with the following platform tag: "manylinux_2_(\d+)', " ".join(shown.split())
    )
    assert int(newest_glibc[1]) <= 28
    names = "\n".join(zipfile.ZipFile(wheel_for(version)).namelist())
    bundled = set(re.findall(r"^ckptd\.libs/lib(\w+)", names, re.MULTILINE))
    licensed = set(re.findall(r"\.dist-info/licenses/(?:lib)?(.+)/.", names))
    assert bundled and bundled | {"nanobind", "spdlog", "stdc++"} <= licensed


@pytest.mark.parametrize("version", PYTHONS)
def test_pip_install_and_the_self_test_are_all_that_it_takes(on_old_system, version):
    printed = on_old_system(
        version,
        f"python {INSTALL} --user --no-warn-script-location",
        ".local/bin/ckpt selftest",
        """python -c 'import shutil; shutil.copytree("/fixtures/format-1", "old")'""",
        ".local/bin/ckpt verify old",
    )
    assert "resumed bit for bit" in printed


@pytest.mark.parametrize("version", [PYTHONS[0], PYTHONS[-1]])
def test_a_killed_job_resumes_from_memory_in_a_fresh_environment(on_old_system, version):
    frameworks = WORK / f"torch{version}"
    uv = [BIN / "uv", "--quiet", "--system-certs", "pip", "install", "--target", frameworks]
    subprocess.run([*uv, "--python", WORK / f"python{version}/bin/python", "numpy", "torch"], check=True)
    printed = on_old_system(
        version,
        "python -m venv env",
        f"env/bin/python {INSTALL}",
        "env/bin/python /source/demo/demo.py",
        "env/bin/ckpt selftest",
        frameworks=frameworks,
    )
    assert re.search(r"resumed at step \d+ from memory", printed) and "equal, bit for bit" in printed
    assert re.search("ok +cpu +overlap", printed)


def test_the_wheels_commands_pass_the_tests_of_the_usual_build(tmp_path):
    """The wheels are built with other releases of the libraries, which may behave otherwise."""
    python, version = tmp_path / "bin/python", sysconfig.get_python_version()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    subprocess.run([BIN / "uv", "pip", "install", "-p", python, "--no-deps", wheel_for(version)], check=True)
    shared = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (tmp_path / f"lib/python{version}/site-packages/shared.pth").write_text(shared)
    # These know where the usual build keeps its programs, and how its help is indented.
    unfit = "not (test_install_units or has_an_example or test_selftest)"
    tests = ["tests/cli", "tests/exchange", "tests/store"]
    subprocess.run([python, "-m", "pytest", "-q", "-k", unfit, *tests], cwd=ROOT, check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there are kernels chosen at run time")
@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"])  # without AVX2, and without AVX-512
def test_older_processors_read_and_write_the_same_bits(tmp_path, processor):
    zipfile.ZipFile(wheel_for(PYTHONS[0])).extractall(tmp_path)
    program = tmp_path / "ckptd.scripts/ckpt"
    program.chmod(0o755)
    weights = np.random.default_rng(0).normal(size=300_001).astype(np.float32)
    with ckptd.Checkpointer(tmp_path / "here", config={"storage": {"compression": "max"}}) as checkpointer:
        checkpointer.save(1, {"w": weights})
    emulated = ["qemu-x86_64", "-cpu", processor, program]
    subprocess.run([*emulated, "export", tmp_path / "here", tmp_path / "w.safetensors"], check=True)
    subprocess.run(
        [*emulated, "import", tmp_path / "there", tmp_path / "w.safetensors", "--under", "m"], check=True
    )
    assert np.array_equal(ckptd.load(tmp_path / "there").state["m"]["w"], weights)


def test_the_source_distribution_has_all_sources_and_nothing_else():
    (sdist,) = ROOT.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    tracked = os.fsdecode(subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT)).split("\0")[:-1]
    assert packed == {*tracked, "PKG-INFO"}
