"""Launchers that stand in for a container."""

import os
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
