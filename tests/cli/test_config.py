"""Config files, as `ckpt config` and the daemon read them."""

import subprocess

import pytest
import tomllib
from namespaces import isolated
from programs import BIN, ROOT, ckpt, ckpt_json

CONFIG = ROOT / "config"


def values(*file):
    return {key: entry["value"] for key, entry in ckpt_json("config", *file).items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.toml"


def test_the_default_file_sets_every_key_to_its_built_in_value():
    assert values(CONFIG / "ckptd.toml") == values()
    assert {entry["origin"] for entry in ckpt_json("config").values()} == {"built-in"}
    origins = [entry["origin"] for entry in ckpt_json("config", CONFIG / "ckptd.toml").values()]
    assert all(origin.startswith(str(CONFIG)) for origin in origins)


@pytest.mark.parametrize("example", ["workstation", "cluster-node", "preemptible"])
def test_each_example_is_valid_and_changes_something(example):
    assert values(CONFIG / "examples" / f"{example}.toml") != values()


def test_what_is_printed_is_a_config_that_means_the_same(file):
    file.write_text(r"""
        daemon = { memory_budget = 123456789, ring_lifetime = "1h 0.5s", metrics_port = 9464 }
        policy = { schedule = [{ every = 10, until = 100 }, { every = 50 }], overhead = 0.00001 }
        retention.keep_best = { metric = "top-1 \"é\" 😀", mode = "max" }
        hooks.on_commit = ["echo", "a\\b\n\u001b[2J\u009b"]
    """)
    meant, printed = values(file), ckpt("config", file).stdout
    assert tomllib.loads(printed)["hooks"]["on_commit"] == ["echo", "a\\b\n\x1b[2J\x9b"]
    assert (meant["daemon.memory_budget"], meant["policy.overhead"]) == ("123456789B", "0.001%")
    file.write_text(printed)
    assert values(file) == meant


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("policy.interval", ['"10m"', '"10 min"', '"600 Seconds"', '"0h10m"', "' 10 MINUTES '"], "10m"),
        ("policy.interval", ['"OFF"', '"Off"'], "off"),
        ("storage.max_file_size", ['"1GiB"', '"1 gib"', '"1G"', '"1024 MiB"', "1_073_741_824"], "1GiB"),
        ("storage.max_file_size", ['"1 gb"', '"1000MB"', '"1\u00a0GB"'], "1GB"),
        ("daemon.max_write_rate", ['"200MB/s"', '"200 mb / s"', '"0.2GB"'], "200MB/s"),
        ("daemon.memory_budget", ['"25%"', '"25 %"'], "25%"),
        ("storage.io", ['"IO_URING"', '"io_uring"'], "io_uring"),
    ],
)
def test_a_value_is_read_as_people_write_it(file, key, written, meant):
    for value in written:
        file.write_text(f"\ufeff# saved on Windows\r\n{key} = {value}\r\n")
        assert ckpt_json("config", file)[key] == {"value": meant, "origin": f"{file}:2"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("daemon.metric_port = 9464", "Did you mean daemon.metrics_port?"),
        ("daemon.metrics_port = 80", 'from 1024 to 65535, or "off"'),
        ('retention.keep_last = "3"', "a whole number of at least 1, not the text '3'"),
        ('storage.max_file_size = "1,5 GB"', "a size of at least"),
        ('hooks.on_commit = "notify {step}"', "a list of arguments"),
        ('hooks.on_commit = ["notify", 3]', "each in quotes"),
        ('hooks.on_commit = ["./notify"]', "absolute path"),
        ('hooks.on_commit = ["notify", "a\\u0000b"]', "NUL"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(file, line, complaint):
    file.write_text(f"\n{line}")
    result = ckpt("config", file, status=1)
    assert f"{file}, line 2: " in result.stderr
    assert complaint in result.stderr
    assert not result.stdout


def test_the_order_is_built_in_then_system_then_user_then_run(file, tmp_path, monkeypatch):
    user = tmp_path / "home/.config/ckptd/ckptd.toml"
    user.parent.mkdir(parents=True)
    user.write_text("[retention]\nkeep_last = 2\nkeep_every = 2")
    file.write_text("retention.keep_last = 3")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("CKPTD_CONFIG")
    system = "retention = { keep_last = 1, keep_every = 1, keep_protected = 1 }"
    install = ["sh", "-c", 'mkdir /etc/ckptd && echo "$0" > /etc/ckptd/ckptd.toml && exec "$@"', system]
    printed = subprocess.check_output([*isolated(mounts=["/etc"]), *install, BIN / "ckpt", "config", file])
    lines = {" ".join(line.split()) for line in printed.decode().splitlines()}
    assert lines > {
        'max_size = "off" # built-in',
        "keep_protected = 1 # /etc/ckptd/ckptd.toml:1",
        f"keep_every = 2 # {user}:3",
        f"keep_last = 3 # {file}:1",
    }
