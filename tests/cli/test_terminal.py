"""What `ckpt` offers a person at a terminal."""

import contextlib
import errno
import json
import math
import os
import re
import resource
import subprocess

import ckptd
import pytest
from namespaces import without_io_uring
from programs import BIN, ckpt, ckpt_json, with_tmpfs
from trainers import MIB, SLOW_DISK, persist_steps, state_at


def verbs():
    return re.findall(r"^  ([a-z][a-z-]*)  ", ckpt("--help").stdout, re.MULTILINE)


def on_terminal(*arguments):
    """All that the command writes to a terminal."""
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [BIN / "ckpt", *arguments], stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # a terminal's end of file
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    return output.decode()


def test_every_verb_has_an_example_and_a_place_in_the_manual():
    man = ["man", "--warnings", "--local-file", "-"]
    page = subprocess.run(man, input=ckpt("man").stdout, capture_output=True, text=True, check=True)
    assert not page.stderr
    assert {"ls", "run", "doctor", "config"} < set(verbs())
    for verb in verbs():
        assert f"Examples:\n  ckpt {verb}" in ckpt(verb, "--help").stdout
        assert re.search(rf"^   ckpt {verb}\b", page.stdout, re.MULTILINE)
    assert "--keep-last N" in page.stdout


def test_an_unknown_verb_is_named():
    assert '"list" is not a verb' in ckpt("list", status=2).stderr


def bash_offers(line):
    script = """
        source <(ckpt completion bash)
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _ckpt ckpt "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    return subprocess.check_output(["bash", "-c", script, "bash", *line.split(" ")], text=True).split()


def fish_offers(line):
    command = ["fish", "--no-config", "-c", "ckpt completion fish | source; complete -C $argv[1]", line]
    return [offer.split("\t")[0] for offer in subprocess.check_output(command, text=True).splitlines()]


def zsh_offers(line):
    """zsh completes only in its line editor, so this types at one and notes what is offered."""
    script = r"""
        zmodload zsh/zpty
        zpty editor zsh -fi
        zpty -w editor 'autoload compinit; compinit -uD; source <(ckpt completion zsh)'
        zpty -w editor 'compadd() { local -a m; [[ $* == *-[ADO]\ * ]] || { builtin compadd -O m "$@"; print -l "<"${^m}">" }; builtin compadd "$@" }'
        zpty -w editor 'leave() { print FIN""ISHED }; comppostfuncs=(leave)'
        zpty -wn editor "$1"$'\t'
        zpty -r editor output '*FINISHED*'
        print -r -- $output
    """  # noqa: E501
    output = subprocess.check_output(["zsh", "-fc", script, "zsh", line], text=True, timeout=60)
    return re.findall(r"<([\w-]+)>", output)


@pytest.mark.parametrize("offers", [bash_offers, fish_offers, zsh_offers])
def test_a_shell_completes_verbs_options_choices_and_checkpoints(run, tmp_path, monkeypatch, offers):
    (info,) = persist_steps(run, [1])
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert set(offers("ckpt ")) == set(verbs())
    assert set(offers("ckpt prune --k")) == {"--keep-last"}
    assert set(offers("ckpt completion ")) == {"bash", "fish", "zsh"}
    assert set(offers(f"ckpt pin --json {run} ")) == {info.path.name, "latest", "best", "healthy"}


def test_ls_draws_the_loss(run):
    with ckptd.Checkpointer(run, config={"policy": {"health": False}}) as checkpointer:
        for step, loss in enumerate([8, 4, math.nan, 2, 1]):
            checkpointer.save(step, state_at(step), metrics={"loss": loss}, persist=True)
    assert ckpt("ls", run).stdout.splitlines()[-1] == "loss  8 █▄!▂▁ 1"


def test_long_work_shows_its_progress_on_a_terminal_only(run):
    with ckptd.Checkpointer(run, config=SLOW_DISK) as checkpointer:
        checkpointer.save(1, state_at(1, 2 * MIB))
        shown = on_terminal("persist")
        assert re.search(r"persisting \[ *### *\]", shown)
        assert shown.endswith("\r\x1b[Kthe newest snapshots are durable\r\n")
        checkpointer.save(2, state_at(2, MIB))
        assert ckpt("persist").stderr == ""
    assert re.search(r"verifying \[#* *\] \d+%  .* of 1.0 MiB", on_terminal("verify", run))
    assert ckpt("verify", run).stderr == ""


def test_status_watch_follows_a_daemon_that_comes_and_goes(run):
    with subprocess.Popen([BIN / "ckpt", "status", "--watch", "--json"], stdout=subprocess.PIPE) as watch:
        try:
            reports = map(json.loads, watch.stdout)
            assert "no daemon" in next(reports)["error"]
            persist_steps(run, [4])
            assert any(each["durable_step"] == 4 for report in reports for each in report.get("runs", []))
            ckpt("stop")
            assert any("error" in report for report in reports)
        finally:
            watch.kill()


def diagnose(directory, launcher=(), **popen):
    command = [*launcher, BIN / "ckpt", "doctor", "--json", directory]
    result = subprocess.run(command, capture_output=True, text=True, **popen)
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert result.returncode == any(finding["verdict"] == "problem" for finding in findings.values())
    assert all(bool(finding["cure"]) == (finding["verdict"] != "ok") for finding in findings.values())
    return findings


def test_the_doctor_agrees_with_the_daemon_and_leaves_nothing_behind(run, start_daemon):
    start_daemon('daemon.memory_budget = "64MiB"')
    persist_steps(run, [1])
    before = sorted(run.rglob("*"))
    findings, io = diagnose(run), ckpt_json("status")["runs"][0]["io"]
    assert (findings["io_uring"]["verdict"] == "ok") == io.startswith("io_uring")
    assert (findings["direct I/O"]["verdict"] == "ok") == io.endswith("direct")
    assert "the budget is 64.0 MiB" in findings["memory"]["finding"]
    assert sorted(run.rglob("*")) == before


def test_the_doctor_says_how_to_get_io_uring(tmp_path):
    finding = diagnose(tmp_path, preexec_fn=without_io_uring(errno.EPERM))["io_uring"]
    assert (finding["verdict"], "seccomp" in finding["cure"]) == ("warning", True)


def test_the_doctor_finds_each_fault_and_goes_on_to_the_next(tmp_path, monkeypatch):
    (tmp_path / "bad.toml").write_text("ring.slot = 2")
    (tmp_path / "small").mkdir()
    monkeypatch.setenv("CKPTD_CONFIG", str(tmp_path / "bad.toml"))
    monkeypatch.setenv("CKPTD_SOCKET", str(tmp_path / "bad.toml/socket"))
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    findings = diagnose(
        tmp_path / "small/not/yet",
        with_tmpfs(tmp_path / "small", "64k"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB)),
    )
    assert "ring.slots" in findings["config"]["finding"]
    assert "will not outlive Slurm job 4711" in findings["lifetime"]["finding"]
    assert "ulimit -f" in findings["limits"]["cure"]
    assert [findings[check]["verdict"] for check in ("config", "socket", "space")] == ["problem"] * 3
