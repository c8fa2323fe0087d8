"""Runs that an older release began, and files of a newer one."""

import json
import shutil

import ckptd
import pytest
import xxhash
from programs import ckpt, ckpt_json
from stored_run import FIXTURE, assert_tensors, part_at
from threaded_job import on_ranks
from trainers import history, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:.*per-rank")


def reseal(path, **changes):
    fields = json.loads(path.read_text()) | changes
    del fields["checksum"]
    write_sealed(path, fields)


def write_sealed(path, fields):
    rest = json.dumps(fields, separators=(",", ":"))[1:]
    path.write_text(f'{{"checksum":"{xxhash.xxh3_128_hexdigest(rest.encode())}",{rest}')


def versions_in(run):
    return [json.loads((info.path / "metadata.json").read_text())["format"] for info in history(run)]


def contents(run):
    return {path: path.read_bytes() for path in run.glob("*/**/*") if path.is_file() and path.stat().st_size}


@pytest.mark.parametrize("size", [1, 3])
def test_a_run_of_version_1_goes_on_in_version_2(run, tmp_path, size):
    shutil.copytree(FIXTURE, run)

    def train(rank):
        config = {"storage": {"compression": "max"}}
        with ckptd.Checkpointer(run, rank=rank, world_size=size, config=config) as checkpointer:
            assert checkpointer.restore().step == 4
            return checkpointer.save(5, part_at(5, rank, size), persist=True).wait()

    assert "0001-000000001" in on_ranks(size, train)[0].bases
    assert versions_in(run) == [1, 1, 1, 1, 2]

    copy, remote = tmp_path / "copy", [tmp_path / "remote", "--run-id", "job"]
    remote[0].mkdir()
    ckpt("push", run, *remote)
    ckpt("pull", copy, *remote, "--all")
    assert versions_in(copy) == [1, 1, 1, 1, 2]
    for step in steps_in(copy):
        assert_tensors(ckptd.load(copy, step=step).state, step)

    ckpt("prune", run, "--keep-last", 1)
    verdict = ckpt_json("verify", run)
    assert (verdict["whole"], verdict["leftovers"]) == (["0003-000000005"], [])
    assert_tensors(ckptd.load(run).state, 5)


def test_a_record_of_version_1_is_read_though_its_layout_is_over_64_mib(run):
    shutil.copytree(FIXTURE, run)
    record = run / "checkpoints/0002-000000004/metadata.json"
    reseal(record, metadata={"a": 1, "layout": "mine"}, layout={"tensors": [{"path": "k" * (65 << 20)}]})
    restored = ckptd.load(run)
    assert (restored.step, restored.info.metadata) == (4, {"a": 1, "layout": "mine"})

    with record.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"x")
    with pytest.raises(ckptd.CorruptCheckpoint, match="fails its checksum"):
        ckptd.load(run, step=4)


def test_a_checkpoint_given_up_in_version_1_is_a_leftover_and_no_damage(run):
    shutil.copytree(FIXTURE, run)
    (run / "checkpoints/0002-000000005").mkdir()
    write_sealed(run / "checkpoints/0002-000000005/metadata.json", {"format": 1, "given_up": True})
    assert ckpt_json("verify", run)["leftovers"] == ["checkpoints/0002-000000005"]
    ckpt("prune", run)
    assert ckpt_json("verify", run)["leftovers"] == []


def test_a_newer_version_is_refused_and_left_alone(run):
    shutil.copytree(FIXTURE, run)
    reseal(run / "checkpoints/0002-000000004/metadata.json", format=3)
    before = contents(run).items()
    with pytest.raises(ckptd.Error, match="has format version 3.*Upgrade ckptd"):
        ckptd.load(run)
    assert "Upgrade ckptd" in ckpt("prune", run, "--keep-last", 1, status=1).stderr
    assert before <= contents(run).items()
