"""A restore returns the saved bits or an error, whatever has happened to the files."""

import os
import shutil

import ckptd
import pytest
from damage import FILES, flip
from programs import ckpt, ckpt_json, run_status, wait_until
from stored_run import FIXTURE, assert_tensors
from trainers import MIB, assert_holds, assert_same, noise, packs_of, persist_steps, state_at, steps_in


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    os.truncate(path, 0)


each_harm = pytest.mark.parametrize("harm", [flip, truncate, empty, os.remove])
each_file = pytest.mark.parametrize("file", FILES)


@each_harm
@each_file
def test_a_damaged_newest_checkpoint_is_passed_over_with_a_warning(run, file, harm):
    older, newest = persist_steps(run, [1, 2])
    ckpt("stop")
    victim = FILES[file](newest)
    harm(victim)
    with pytest.raises(ckptd.CorruptCheckpoint, match=victim.name):
        ckptd.load(run, step=2)
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.warns(UserWarning, match="step 2 is damaged.*Using step 1"):
            assert_holds(checkpointer.restore(state_at(0)), 1)
        verdict = ckpt_json("verify", run, status=1)
        assert (verdict["whole"], [entry["step"] for entry in verdict["damaged"]]) == ([older.path.name], [2])
        checkpointer.save(2, state_at(2))
    assert_holds(ckptd.load(run), 2)
    ckpt("rm", run, newest.path.name)
    assert ckpt_json("verify", run)["leftovers"] == []


@each_harm
@each_file
def test_a_run_with_only_damaged_checkpoints_never_looks_new(run, file, harm):
    infos = persist_steps(run, [1, 2])
    ckpt("stop")
    for info in infos:
        harm(FILES[file](info))
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.raises(ckptd.CorruptCheckpoint, match="no whole checkpoint"):
            checkpointer.restore()
        with pytest.raises(ckptd.Error, match="already holds checkpoints"):
            checkpointer.save(1, state_at(1))


@each_harm
@pytest.mark.parametrize("name", ["shared.manifest", "rank-1.manifest"])
def test_damage_to_the_files_of_several_ranks_is_passed_over_too(run, name, harm):
    shutil.copytree(FIXTURE, run)
    harm(run / "checkpoints/0002-000000004" / name)
    with pytest.raises(ckptd.CorruptCheckpoint, match=name):
        ckptd.load(run, step=4, rank=2)
    with pytest.warns(UserWarning, match="step 4 is damaged.*Using step 3"):
        assert_tensors(ckptd.load(run, rank=2).state, 3)
    (damaged,) = ckpt_json("verify", run, status=1)["damaged"]
    assert damaged["step"] == 4 and name in damaged["faults"][0]
    ckpt("rm", run, damaged["checkpoint"])
    assert ckpt_json("verify", run)["leftovers"] == []


def test_the_shared_manifest_of_another_checkpoint_is_damage(run):
    shutil.copytree(FIXTURE, run)
    shutil.copy(run / "checkpoints/0002-000000003/shared.manifest", run / "checkpoints/0002-000000004")
    with pytest.raises(ckptd.CorruptCheckpoint, match="shared.manifest"):
        ckptd.load(run, step=4, rank=2)


def notice_by_restoring(run, checkpointer):
    with pytest.raises(ckptd.CorruptCheckpoint):
        checkpointer.restore()


def notice_by_verifying(run, checkpointer):
    assert ckpt_json("verify", run, status=1)["damaged"][0]["tensors"] == ["frozen"]


@pytest.mark.parametrize(
    ("harm", "notice", "validate"),
    [
        (flip, notice_by_restoring, "metadata"),
        (flip, notice_by_verifying, "metadata"),
        (flip, None, "full"),
        (truncate, None, "off"),
        (os.remove, None, "off"),
    ],
)
def test_the_next_save_does_not_share_a_damaged_chunk(run, harm, notice, validate):
    state = {"frozen": noise(0, 3 * MIB)}
    with ckptd.Checkpointer(run) as checkpointer:
        first = checkpointer.save(1, state).wait()
    ckpt("stop")
    harm(packs_of(first)[0])
    with ckptd.Checkpointer(run, fresh=True, config={"storage": {"validate": validate}}) as checkpointer:
        if notice:
            notice(run, checkpointer)
        checkpointer.save(2, state)
    assert_same(ckptd.load(run, step=2).state, state)


def test_a_damaged_base_is_found_and_left_out_when_a_difference_is_written(run):
    weights = noise(0, 2 * MIB)
    with ckptd.Checkpointer(run, config={"storage": {"compression": "max"}}) as checkpointer:
        flip(packs_of(checkpointer.save(1, {"weights": weights}).wait())[0])
        weights[::100] += 1
        checkpointer.save(2, {"weights": weights})
    assert_same(ckptd.load(run, step=2).state, {"weights": weights})


def test_a_checkpoint_known_to_be_damaged_does_not_push_out_a_whole_one(run):
    config = {"retention": {"keep_last": 2}}
    flip(packs_of(persist_steps(run, [1, 2], config=config)[1])[0])
    ckpt("verify", run, status=1)
    persist_steps(run, [3], config=config)
    assert_holds(ckptd.load(run, step=1), 1)


def test_files_swapped_between_checkpoints_are_damage(run):
    first, second = persist_steps(run, [1, 2])
    for file in FILES.values():
        original = file(second).read_bytes()
        file(second).write_bytes(file(first).read_bytes())
        with pytest.raises(ckptd.CorruptCheckpoint):
            ckptd.load(run, step=2)
        file(second).write_bytes(original)


def test_a_damaged_run_file_is_reported_and_hides_no_checkpoint(run):
    persist_steps(run, [1])
    flip(run / "run.json")
    assert "run.json" in ckpt_json("verify", run, status=1)["other_faults"][0]
    with pytest.raises(ckptd.CorruptCheckpoint, match="run.json"):
        ckptd.Checkpointer(run)
    assert steps_in(run) == [1]
    assert_holds(ckptd.load(run), 1)


def overwrite(path):
    path.write_bytes(b"\xff" * 100)


@pytest.mark.parametrize("harm", [overwrite, truncate, os.remove])
def test_no_harm_to_the_other_files_costs_a_checkpoint_or_the_next_save(run, tmp_path, harm):
    persist_steps(run, [1, 2])
    ckpt("pin", run, 1)
    ckpt("stop")
    others = [path for path in run.rglob("*") if path.suffix not in (".pack", ".manifest") and path.is_file()]
    others = [path.relative_to(run) for path in others if path.name not in ("metadata.json", "run.json")]
    assert {"attempt.json", "committed", "recent"} < {path.name for path in others}
    for number, path in enumerate(others):
        copy = shutil.copytree(run, tmp_path / f"{number}-{path.name}")
        harm(copy / path)
        with ckptd.Checkpointer(copy) as checkpointer:
            assert_holds(checkpointer.restore(), 2)
            checkpointer.save(3, state_at(3))
        assert steps_in(copy) == [1, 2, 3]
        ckpt("verify", copy)


def test_a_lost_run_file_costs_no_checkpoint(run):
    persist_steps(run, [1])
    ckpt("stop")
    (run / "run.json").unlink()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 1)


def test_the_scrub_finds_rot_and_the_next_save_writes_the_shared_chunk_afresh(run):
    state = state_at(1, 2 << 20)
    with ckptd.Checkpointer(run, config={"storage": {"scrub_rate": "10MB/s"}}) as checkpointer:
        first, second = (checkpointer.save(step, state, persist=True).wait() for step in (1, 2))
        assert second.bases == [first.path.name] and run_status(run)["scrub_faults"] == 0
        with packs_of(first)[0].open("r+b") as pack:
            pack.seek(1_500_000)
            pack.write(b"rot")
        wait_until(lambda: run_status(run)["scrub_faults"] == 1)
        assert checkpointer.save(3, state, persist=True).wait().bases == []
    assert_same(ckptd.load(run, step=3).state, state)
