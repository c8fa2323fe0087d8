"""The recipes' files and commands, taken from their page, keep the job's work through what each promises."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import manual
import pytest
import yaml
from namespaces import container
from programs import ckpt, ckpt_json, delete_tree, wait_until
from slurm import PROGRAMS, Slurm


def follow(recipe, folder):
    """Saves the training script and the recipe's files. Returns the recipe's commands."""
    page = "docs/recipes.md"
    return manual.save_files(manual.blocks(page, "The training script") + manual.blocks(page, recipe), folder)


def last_step(output):
    return max(map(int, re.findall(r"^step (\d+): ", output, re.MULTILINE)), default=0)


def resume_in(output):
    found = re.search(r"^resumed after step (\d+), from (\w+)\n", output, re.MULTILINE)
    return found and (int(found[1]), found[2])


class Terminal:
    """Runs one command at a time in `folder`."""

    def __init__(self, folder):
        self.folder, self.log, self.process = folder, folder / "output", None

    def start(self, command):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )

    def type(self, line):
        self.start(["bash", "-c", f"exec {line}"])

    def wait_for(self, find):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return find(self.log.read_text())

        return wait_until(found, 180)

    def kill(self):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.kill()


def assert_resumes(terminal, step, source):
    resumed_step, resumed_source = terminal.wait_for(resume_in)
    assert resumed_step >= step and resumed_source == source


def test_a_workstation_resumes_from_memory_under_the_users_config(terminal, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("CKPTD_CONFIG")
    check, train = follow("A workstation", tmp_path)
    subprocess.run(["bash", "-ec", check], check=True)
    assert ckpt_json("config")["daemon.ring_lifetime"]["origin"].startswith(str(tmp_path))

    terminal.type(train)
    step = terminal.wait_for(last_step)
    terminal.kill()
    terminal.type(train)
    assert_resumes(terminal, step, "memory")


@pytest.mark.soak
def test_a_preempted_instance_resumes_from_the_bucket(terminal, tmp_path, bucket):
    bucket.rclone_config.write_text(bucket.rclone_config.read_text().replace("[test]", "[s3]"))
    (train,) = follow("A preemptible instance", tmp_path)
    terminal.type(train)
    step = terminal.wait_for(last_step)
    terminal.process.terminate()
    assert terminal.process.wait(120) == 128 + signal.SIGTERM
    ckpt("stop", "--force")  # which uploads nothing more
    shutil.rmtree(tmp_path / "runs")
    terminal.type(train)
    assert_resumes(terminal, step, "remote")


@pytest.mark.soak
def test_a_pods_command_keeps_the_last_step_when_its_container_is_stopped(terminal, tmp_path):
    follow("Kubernetes", tmp_path)
    _, job = yaml.safe_load_all((tmp_path / "job.yaml").read_text())
    command = [*container(), *job["spec"]["template"]["spec"]["containers"][0]["command"]]
    terminal.start(command)
    step = terminal.wait_for(last_step)
    pid = terminal.process.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
    assert terminal.process.wait(120) == 128 + signal.SIGTERM
    terminal.start(command)
    assert_resumes(terminal, step, "disk")


@pytest.mark.soak
def test_a_slurm_job_resumes_after_a_requeue(make_cluster):
    slurm = Slurm(make_cluster(programs=PROGRAMS))
    (submit,) = follow("Slurm", slurm.cluster.shared)
    job = slurm.head.run(f"set -e; cd shared; {submit}").split()[-1]
    log = slurm.cluster.shared / f"slurm-{job}.out"
    step = wait_until(lambda: slurm.state(job) and log.exists() and last_step(log.read_text()), 300)
    slurm.head.run(f"scontrol requeue {job}")
    assert slurm.wait_for_end(job) == "PENDING"
    slurm.head.run(f"scontrol update job={job} StartTime=now")
    resumed_step, source = wait_until(lambda: slurm.state(job) and resume_in(log.read_text()), 300)
    assert resumed_step >= step and source == "disk"


@pytest.mark.soak
def test_elastic_nodes_go_on_when_one_is_replaced_with_its_disk(make_cluster):
    cluster = make_cluster()
    serve, _ = follow("Elastic nodes without shared storage", cluster.folder)
    cluster.add_node(9).start(serve)

    def join(number):
        node = cluster.add_node(number)
        _, launch = follow("Elastic nodes without shared storage", node.folder / "disk")
        node.start(f"cd {node.folder}/disk; {launch}", HEAD="n9")
        return node

    # Ranks follow the order of the nodes' names, and rank 0 prints.
    first, _ = join(2), join(3)
    step = wait_until(lambda: last_step(first.read()), 300)
    first.lose()
    delete_tree(first.folder / "disk")
    new = join(1)
    resumed_step, source = wait_until(lambda: resume_in(new.read()), 400)
    assert resumed_step >= step - 2 and source == "peer"
    wait_until(lambda: last_step(new.read()) > resumed_step, 120)
