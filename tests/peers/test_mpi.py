"""The example for MPI, under a real one."""

import os
import re
import shutil
import subprocess

import pytest
from programs import BUILD, ROOT


@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="MPICH is not installed")
def test_the_example_loses_its_first_node_and_ends_with_the_same_bits_on_two(make_nodes, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for arguments in (
        ["--install", BUILD, "--component", "native", "--prefix", prefix],
        [
            "-S",
            ROOT / "examples/mpi",
            "-B",
            build,
            f"-DCMAKE_PREFIX_PATH={prefix}",
            "-DMPI_EXECUTABLE_SUFFIX=.mpich",
        ],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    nodes = make_nodes({"storage": {"shared": False}})

    def train(places, *arguments):
        command = ["mpiexec.mpich", "-hosts", "127.0.0.1"]
        for node in places:
            command += ["-n", "1", "-env", "CKPTD_SOCKET", nodes.socket(node)]
            command += [build / "trainer", nodes.directory(node), *arguments, ":"]
        environment = {**os.environ, "UCX_TLS": "self,sm"}
        result = subprocess.run(command[:-1], env=environment, capture_output=True, text=True, timeout=120)
        assert (result.returncode == 0) == (not arguments), result.stdout + result.stderr
        return result.stdout

    unbroken = train([3, 4])
    train([0, 1, 2], "120")
    nodes.lose(0)
    resumed = train([1, 2])
    assert 100 <= int(re.match(r"resumed after step (\d+)", resumed)[1]) <= 120
    assert unbroken.startswith("weights") and resumed.endswith(unbroken)
