"""Installs the .deb under a real systemd in a throwaway QEMU guest, and runs tests/guest there.

The guest has its own kernel, and so can also serve and mount NFS.

It is opt-in, and needs root on Debian: CKPTD_TEST_GUEST=1 scripts/test -s tests/packaging/test_guest.py
"""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest
from packages import package
from programs import ROOT

pytestmark = pytest.mark.skipif(
    not os.environ.get("CKPTD_TEST_GUEST"), reason="set CKPTD_TEST_GUEST=1 to run it"
)

MAKE_BASE = ROOT / "tests/guest/make-base"
UNIT = """
[Unit]
After=multi-user.target
Wants=multi-user.target
[Service]
Type=oneshot
Environment=PYTHONPATH=/opt/python
# An orderly shutdown would wait for ever for the NFS mount of a lost node.
ExecStart=-python3 -m pytest -vs --color=no --tb=short -p no:cacheprovider /opt/guest/{}
ExecStart=sh -c 'sleep 2; echo o >/proc/sysrq-trigger; sleep 60'
StandardOutput=file:/dev/ttyS0
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tests", ["test_under_systemd.py", "test_on_nfs.py"], ids=["systemd", "nfs"])
def test_the_deb_in_a_guest(tmp_path, tests):
    base, root, image = (
        ROOT / "build/guest" / hashlib.sha256(MAKE_BASE.read_bytes()).hexdigest()[:16],
        tmp_path / "root",
        tmp_path / "image",
    )
    if not base.exists():
        base.parent.mkdir(exist_ok=True)
        subprocess.run([MAKE_BASE, base], check=True)
    subprocess.run(["cp", "-a", base, root], check=True)
    shutil.copy(package("*.deb"), root / "opt/ckptd.deb")
    shutil.copytree(ROOT / "tests/guest", root / "opt/guest")
    install = ["install", "-q", "--no-index", "--target", root / "opt/python", package("*manylinux*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.copytree(ROOT / "tests/support", root / "opt/python", dirs_exist_ok=True)
    (root / "etc/systemd/system/guest-tests.service").write_text(UNIT.format(tests))
    subprocess.run(["mkfs.ext4", "-q", "-d", root, image, "2G"], check=True)
    shutil.rmtree(root)

    (kernel,), (initrd,) = base.glob("boot/vmlinuz-*"), base.glob("boot/initrd.img-*")
    options = "root=/dev/vda rw quiet panic=-1 console=ttyS0 systemd.unit=guest-tests.service"
    qemu = "qemu-system-x86_64 -accel tcg -m 1G -nodefaults -nic none -display none -no-reboot".split()  # noqa: SIM905
    qemu += [
        "-serial",
        f"file:{tmp_path}/console",
        "-drive",
        f"file={image},format=raw,if=virtio,cache=unsafe",
    ]
    qemu += ["-kernel", kernel, "-initrd", initrd]
    qemu += ["-append", f"{options} systemd.mask=serial-getty@ttyS0.service systemd.mask=nfs-server.service"]
    try:
        subprocess.run(qemu, check=True, timeout=1500)
    finally:
        image.unlink()
        console = (tmp_path / "console").read_text(errors="replace")
        print(console)
    (summary,) = [line for line in console.splitlines() if line.startswith("=") and " in " in line]
    assert summary.strip("= ").split()[1:3] == ["passed", "in"]
