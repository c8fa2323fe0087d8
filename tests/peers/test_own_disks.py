"""Jobs whose nodes share no directory."""

import shutil

import ckptd
import numpy as np
import pytest
from damage import flip
from own_nodes import resumed
from programs import ckpt, ckpt_json
from trainers import FIXTURES, MIB, noise

OWN_DISKS = {"peers": {"copies": 1}, "storage": {"shared": False}, "retention": {"keep_last": 2}}
TRAIN = """
with open_run() as c:
    first = restore(c) + 1
    train(c, range(first, first + 4), persist=range(100))
    report(history=[info.step for info in c.history()])
"""
RESUME = "c = open_run(); restore(c, **options); c.flush(); crash()"
ALL = [0, 1, 2]


@pytest.fixture
def nodes(make_nodes):
    nodes = make_nodes(OWN_DISKS)
    assert [each["history"] for each in nodes.run(ALL, TRAIN)] == [[3, 4]] * 3
    return nodes


def test_each_lost_disk_is_made_up_for_before_the_next_goes(nodes):
    for node in ALL:
        nodes.cut_power()
        nodes.lose(node)
        reports = nodes.run(ALL, RESUME, options={"step": 3})
        assert resumed(reports)[0] == 3 and reports[node]["source"] == "peer"
        assert not any(each["warned"] for each in reports)
    nodes.lose(1)
    reports = nodes.run([2, 0], TRAIN)
    assert resumed(reports)[0] == 4 and reports[0]["history"] == [7, 8]
    for node in (0, 2):
        assert [each["step"] for each in ckpt_json("ls", nodes.directory(node))] == [7, 8]
        assert not ckpt_json("verify", nodes.directory(node))["leftovers"]


def test_too_many_losses_raise_and_name_the_missing_ranks(nodes):
    nodes.lose(1, 2)
    script = r"""
    with pytest.raises(ckptd.Error, match=r"step 4 is lost: no node .* has the parts of rank 1 \(of 3\)"):
        restore(open_run())
    crash()
    """
    nodes.run(ALL, script)


def test_a_damaged_part_gives_way_to_its_copy(nodes):
    nodes.cut_power()
    for pack in nodes.directory(1).glob("packs/*"):
        flip(pack)
    reports = nodes.run(ALL, RESUME, options={})
    assert resumed(reports) == (4, ["disk", "peer", "disk"])
    assert "Another copy was taken" in reports[1]["warned"]


def test_a_checkpoint_that_is_damaged_everywhere_takes_no_whole_one_s_place(nodes):
    nodes.cut_power()
    for node in ALL:
        for pack in nodes.directory(node).rglob("*-000000004.*.pack"):
            flip(pack)
    script = (
        "c = open_run(); restore(c); train(c, [5], [5]); report(kept=[each.step for each in c.history()])"
    )
    reports = nodes.run(ALL, script)
    assert resumed(reports)[0] == 3 and {3, 5} <= set(reports[0]["kept"])


def test_a_save_waits_for_slow_copies_and_a_state_that_streams_gets_its_copies_from_disk(make_nodes):
    nodes = make_nodes({**OWN_DISKS, "peers": {"copies": 1, "max_rate": "2MiB/s"}, "ring": {"timeout": "2s"}})
    script = """
    with open_run() as c:
        for step in range(1, 6):
            c.save(step, state_at(step, (14 if step == 1 else 1) * MIB), persist=True)
    """
    nodes.run([0, 1], script)
    nodes = make_nodes(OWN_DISKS, 'daemon.memory_budget = "2MiB"')
    nodes.run([2, 3], TRAIN)
    nodes.lose(2)
    assert resumed(nodes.run([2, 3], RESUME, options={})) == (4, ["peer", "disk"])


def test_a_directory_of_another_run_is_refused(nodes):
    nodes.cut_power()
    nodes.run([3, 4], TRAIN)
    script = """
    with pytest.raises(ckptd.Error, match="another run"):
        open_run()
    """
    nodes.run([0, 3], script)


def test_one_node_s_directory_says_what_is_elsewhere_and_cp_joins_them(nodes, tmp_path):
    first, second = nodes.directory(0), nodes.directory(1)
    assert [(each["ranks_here"], each["ranks_elsewhere"]) for each in ckpt_json("ls", first)] == [
        ([0, 2], [1])
    ] * 2
    assert "ELSEWHERE" in ckpt("ls", first).stdout
    assert "other nodes have them: the parts of rank 1" in ckpt("verify", first).stdout
    assert "rank 1" in ckpt("export", first, tmp_path / "exported", status=1).stderr
    with pytest.raises(ckptd.Error, match="rank 1.*ckpt cp"):
        ckptd.load(first)
    assert "lack the parts of rank 1" in ckpt("cp", first, tmp_path / "joined", status=1).stderr
    assert "storage.shared" in ckpt("prune", first, status=1).stderr

    ckpt("cp", first, second, tmp_path / "joined")
    ckpt("verify", tmp_path / "joined")
    assert "ranks_here" not in ckpt_json("ls", tmp_path / "joined")[0]
    with ckptd.Checkpointer(tmp_path / "joined") as checkpointer:
        assert np.array_equal(checkpointer.restore().state["w"], noise(4, 6 * MIB))
    assert [each["path"] for each in ckpt_json("runs", first.parent)] == [str(first)]


def test_the_error_for_a_directory_that_is_not_shared_names_the_key(make_nodes):
    script = """
    run = run.with_name(f"run-{rank}")
    with pytest.raises(ckptd.Error, match="storage.shared = false"):
        open_run()
    """
    make_nodes().run([0, 1], script)


@pytest.mark.parametrize("is_shared", [False, True], ids=["own disks", "shared"])
def test_with_a_remote_each_node_moves_its_own_parts_and_all_may_be_lost(make_nodes, tmp_path, is_shared):
    remote = {"remote": {"url": str(tmp_path / "remote"), "keep_last": 2}}
    (tmp_path / "remote").mkdir()
    nodes = make_nodes({**OWN_DISKS, **remote, "storage": {"shared": is_shared}})
    named = "open_run = lambda: ckptd.Checkpointer(run, config=config, run_id='job')\n"
    nodes.run(ALL, named + TRAIN)
    nodes.lose(*ALL)
    if is_shared:
        shutil.rmtree(nodes.directory(0))
    assert resumed(nodes.run(ALL, named + RESUME, options={})) == (4, ["remote"] * 3)
    nodes.lose(*ALL)
    reports = nodes.run([0, 1], named + TRAIN)
    assert resumed(reports)[0] == 4 and reports[0]["history"][-2:] == [7, 8]
    assert {path.parent.name[-1] for path in (tmp_path / "remote").rglob("metadata.json")} == {"7", "8"}


def test_a_per_node_remote_honours_rm_and_is_never_taken_for_an_empty_or_an_older_run(make_nodes, tmp_path):
    (tmp_path / "remote").mkdir()
    remote = {"remote": {"url": str(tmp_path / "remote")}}
    nodes = make_nodes({**OWN_DISKS, **remote})
    named = "open_run = lambda: ckptd.Checkpointer(run, config=config, run_id='job')\n"
    nodes.run([0, 1], named + "open_run().close()\n" + TRAIN)
    with pytest.raises(ckptd.Error, match="storage.shared = false"):
        ckptd.Checkpointer(tmp_path / "new", run_id="job", config=remote)

    shutil.copytree(tmp_path / "remote/job", tmp_path / "copy")
    for step in (4, 5):
        with ckptd.Checkpointer(tmp_path / "copy") as checkpointer:
            assert checkpointer.restore().step == step
            checkpointer.save(step + 1, {"w": noise(step, MIB)})

    nodes.cut_power()
    for node in (0, 1):
        ckpt("rm", nodes.directory(node), "4")
    assert resumed(nodes.run([0, 1], named + RESUME, options={}))[0] == 3


def test_a_pin_on_one_node_outlives_that_node(nodes):
    ckpt("pin", nodes.directory(1), "3")
    nodes.run(ALL, TRAIN)
    nodes.lose(1)
    assert nodes.run(ALL, TRAIN)[0]["history"] == [3, 11, 12]


def test_the_rings_of_two_jobs_with_one_attempt_number_are_not_mixed(make_nodes):
    nodes = make_nodes({"storage": {"shared": False}})
    script = "c = open_run(); restore(c); train(c, [1]); wait_for_kill()"
    nodes.run([0, 1, 2, 3], "open_run().close()")
    for places in ([0, 1], [2, 3]):
        nodes.lose_during(places, script, [])
    script = """
    with pytest.raises(ckptd.Error, match="step 1 is lost"):
        restore(open_run())
    """
    nodes.run([0, 3], script)


def test_distributed_checkpoint_resumes_by_name_after_the_first_node_is_lost(make_nodes):
    script = """
    import torch.distributed.checkpoint as dcp
    from ckptd.integrations.dcp import StorageReader, StorageWriter
    from sharded_training import build, digests, train_step
    state, c = build("fsdp"), open_run()
    reader = StorageReader(c)
    if reader.exists():
        dcp.load({"model": state["model"]}, storage_reader=reader, checkpoint_id="step-3")
        report(step=reader.restored.step, source=reader.restored.source)
    else:
        for step in range(1, 4):
            train_step(state)
            dcp.save({"model": state["model"]}, storage_writer=StorageWriter(c), checkpoint_id=f"step-{step}")
            c.flush()
    report(weights={name: value for name, value in digests(state).items() if name.endswith(":")})
    crash()
    """
    nodes = make_nodes(OWN_DISKS)
    saved = nodes.run([0, 1], script)
    nodes.lose(0)
    reports = nodes.run([0, 1], script)
    assert resumed(reports) == (3, ["peer", "memory"]) and reports[0]["weights"] == saved[0]["weights"]


def test_stored_directories_of_nodes_resume_without_one_of_them(make_nodes):
    """The fixture is of a job with ranks 0 and 1 on node 0, rank 2 on node 1 and rank 3 on node 2."""
    nodes = make_nodes(OWN_DISKS)
    for node in (1, 2):
        shutil.copytree(FIXTURES / f"shares-2/node-{node}", nodes.directory(node))
    script = """
    with open_run() as c:
        state = c.restore().state
        assert state["w"].tolist() == list(range(2, 42)) and state["replica"].tolist() == [2] * 5
        assert [info.step for info in c.history()] == [1, 2]
    """
    nodes.run([1, 2], script)
