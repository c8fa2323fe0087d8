"""Restores from other nodes' memory, and the copies that nodes keep for each other."""

import ctypes
import os

import pytest
from own_nodes import resumed
from programs import delete_tree

COPIES = {"peers": {"copies": 1}}
TRAIN = "c = open_run(); restore(c); train(c, range(1, 5), persist=[2]); crash()"
RESUME = "c = open_run(); restore(c); crash()"


@pytest.mark.parametrize(("layout", "places"), [("ddp", [0, 1]), ("hsdp", [0, 0, 1, 1])])
def test_a_new_node_of_a_data_parallel_job_goes_on_exactly_with_no_config(make_nodes, layout, places):
    script = """
    from sharded_training import build, digests, train_step
    state, c = build(layout), open_run()
    found = c.restore(state)
    for step in range(found.step + 1 if found else 1, 5):
        train_step(state)
        c.save(step, state)
        c.flush()
    losses = [train_step(state) for _ in range(2)]
    report(step=found and found.step, source=found and found.source, outcome=[losses, digests(state)])
    crash()
    """
    nodes = make_nodes()
    unbroken = nodes.run(places, script, layout=layout)
    nodes.lose(0)
    reports = nodes.run(places, script, layout=layout)
    assert resumed(reports) == (4, [["peer", "memory"][node] for node in places])
    assert [each["outcome"] for each in reports] == [each["outcome"] for each in unbroken]
    assert not any(each["warned"] for each in reports)


def test_ranks_come_back_on_other_nodes_and_in_another_number_with_no_config(make_nodes):
    nodes = make_nodes()
    nodes.run([0, 1], TRAIN)
    assert resumed(nodes.run([1, 0], RESUME)) == (4, ["peer", "peer"])
    step, sources = resumed(nodes.run([2, 0, 1], RESUME))
    assert step == 4 and sources[0] in ("peer", "disk")  # the daemons write what a dead job has left


def test_a_sharded_job_loses_no_step_with_one_node_and_warns_when_it_loses_more(make_nodes):
    script = """
    c = open_run()
    first = restore(c) + 1
    train(c, range(first, last + 1), persist=[2])
    wait_for_kill()
    """
    nodes = make_nodes(COPIES)
    nodes.lose_during([0, 1, 2], script, [0], last=4)
    reports = nodes.lose_during([0, 1, 2], script, [1, 2], last=5)
    assert resumed(reports) == (4, ["peer", "memory", "memory"])
    assert not any(each["warned"] for each in reports)
    reports = nodes.run([0, 1, 2], RESUME)
    assert resumed(reports)[0] == 2
    assert "step 5 is lost: no node of this job has the parts of rank 1 (of 3)" in reports[0]["warned"]


def test_only_changed_chunks_travel_and_operators_see_what_would_survive(make_nodes):
    script = """
    from programs import ckpt, run_status, wait_until
    c, frozen, sent = open_run(), noise(rank, 16 * MIB), []
    for step in range(1, 5):
        c.save(step, ckptd.PerRank({"frozen": frozen, "trained": noise(10 * step + rank, MIB)}))
        c.flush()
        status = wait_until(lambda: (now := run_status(run))["survives_node_step"] == step and now)
        sent.append(status["peer_sent_bytes"])
    report(sent=sent, text=ckpt("status").stdout)
    crash()
    """
    for each in make_nodes(COPIES).run([0, 1], script):
        first, *_, third, fourth = each["sent"]
        assert first >= 17 << 20 and 1 << 20 <= fourth - third < 1.1 * (1 << 20)
        assert "survives this node  step 4" in each["text"] and "copies kept for other nodes" in each["text"]


def test_a_slow_link_skips_copies_and_never_a_save(make_nodes):
    script = """
    from programs import run_status
    c = open_run()
    assert not any(c.save(step, state_at(step)).skipped for step in range(1, 31))
    status = run_status(run)
    assert status["survives_node_step"] is None and status["peer_sent_bytes"] < 3 * MIB
    with pytest.raises(ckptd.Error, match="copies on other nodes"):
        c.flush(timeout=0.2)
    c.close()
    """
    make_nodes({"peers": {"copies": 1, "max_rate": "100KiB/s"}}).run([0, 1], script)


def test_copies_stay_within_the_budget_and_their_lack_is_told(make_nodes):
    script = """
    from programs import ckpt_json
    c = open_run()
    for step in range(1, 6):
        c.save(step, state_at(step, 24 * MIB))
        c.flush()
        assert ckpt_json("status")["memory_reserved"] <= 20 * MIB
    crash()
    """
    reports = make_nodes(COPIES, 'daemon.memory_budget = "20MiB"').run([0, 1], script)
    assert "has no copies on other nodes" in reports[0]["warned"] and "memory_budget" in reports[0]["warned"]


def test_the_copies_of_a_deleted_run_are_not_taken_for_the_next_one_s(make_nodes):
    nodes = make_nodes(COPIES)
    nodes.run([0, 1], TRAIN)
    delete_tree(nodes.directory(0))
    assert resumed(nodes.run([1, 2], RESUME)) == (None, [None, None])


def test_a_job_without_a_transport_is_refused_the_keys(make_nodes):
    script = """
    import dataclasses
    join = ckptd._group.join
    ckptd._group.join = lambda *all: dataclasses.replace(join(*all), connect=None)  # as under JAX
    for config in ({"peers": {"copies": 1}}, {"storage": {"shared": False}}):
        with pytest.raises(ckptd.Error, match="(peers.copies|storage.shared = false) needs a way.*JAX"):
            open_run()
    """
    make_nodes().run([0, 1], script)


def test_on_another_layout_not_every_rank_reads_every_manifest(make_nodes):
    nodes = make_nodes()
    nodes.run([0] * 6, "with open_run() as c: train(c, [1])")
    nodes.cut_power()
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        (checkpoint,) = nodes.directory(0).glob("checkpoints/*")
        libc.inotify_add_watch(events.fileno(), bytes(checkpoint), 0x30)  # each opening and closing
        assert resumed(nodes.run([0] * 3, RESUME)) == (1, ["disk"] * 3)
        log = events.read(1 << 20)
    # Rank 0 reads it for all. Only the last rank has a box in it.
    assert 2 <= log.count(b"rank-5.manifest") <= 4
