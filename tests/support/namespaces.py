"""Launchers that stand in for a container."""

import ctypes
import os
import struct
import subprocess

import pytest


def isolated(*options, mounts=()):
    """A launcher with a mount namespace, any that `options` name, and a tmpfs at each of `mounts`."""
    launcher = ["unshare", "--mount", *options] + ["--map-root-user"] * (os.geteuid() != 0)
    for directory in mounts:
        launcher += ["sh", "-c", 'mount -n -t tmpfs tmpfs "$0" && exec "$@"', directory]
    trial = subprocess.run([*launcher, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"namespaces are not permitted: {trial.stderr.strip()}")
    return launcher


def container(mounts=()):
    """Its program is the first process of a PID namespace, so all others die when it exits."""
    return isolated("--pid", "--kill-child", "--mount-proc", mounts=mounts)


def without_io_uring(error_number):
    """A `preexec_fn` that makes io_uring_setup fail, as a container's seccomp profile does."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    io_uring_setup, fail_with, allow = 425, 0x50000, 0x7FFF0000
    set_seccomp, filter_mode, set_no_new_privileges = 22, 2, 38
    program = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_setup),
        (give, 0, 0, fail_with | error_number),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong

    def install():
        assert prctl(set_no_new_privileges, word(1), word(0), word(0), word(0)) == 0
        assert (
            prctl(set_seccomp, word(filter_mode), struct.pack("HP", len(program), ctypes.addressof(code)))
            == 0
        )

    return install
