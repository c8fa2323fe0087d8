"""What the survivors of a lost node do, and who may open their run."""

import json

import pytest
from programs import wait_until
from shared_runs import FINISH, HANG, train
from socket_ranks import NodesJob

LEASE_LAPSE_S = 50


@pytest.fixture
def nodes(make_cluster):
    cluster = make_cluster()
    return [cluster.add_node(number) for number in (1, 2, 3)]


@pytest.mark.parametrize(
    "ending",
    [
        "with checkpointer:\n    {}['oops']",
        "try:\n    {}['oops']\nfinally:\n    checkpointer.close()",
        "{}['oops']",
    ],
    ids=["with", "finally", "exit"],
)
def test_a_survivor_leaves_without_waiting_out_its_timeout_and_names_the_lost_node(nodes, ending):
    wait = "report('trained')\nwhile not os.path.exists('lost'):\n    time.sleep(0.01)\n"
    job = train(nodes[:2], 7, wait + ending)
    job.wait_for_report("trained", 1)
    nodes[1].lose()
    (nodes[0].cluster.folder / "lost").touch()
    assert job.ranks[0].wait(100) == 1
    assert 'rank 1 on "n2" has been silent' in job.output(0)
    assert "no progress" not in job.output(0)


def test_the_next_job_does_not_wait_for_the_lost_node_s_lease_to_lapse(nodes):
    job = train(nodes[:2], 7, HANG)
    job.wait_for_report("trained", 1)
    nodes[1].lose()
    nodes[0].run("pkill -KILL python")
    run = nodes[0].cluster.shared / "run"
    assert train([nodes[2], nodes[0]], 8, FINISH).wait() == [[5, "disk"]]
    lost, opened = (
        json.loads((run / path).read_text())
        for path in ("attempts/0001/rank-1.json", "attempts/0002/attempt.json")
    )
    assert opened["started"] - lost["renewed"] < LEASE_LAPSE_S


def test_a_second_job_on_another_node_is_refused_while_the_first_lives(nodes):
    job = train(nodes[:2], 7, HANG)
    job.wait_for_report("trained", 1)
    script = """
    with pytest.raises(ckptd.Error, match='held by a live job: process .* on "n1"'):
        ckptd.Checkpointer(run)
    """
    NodesJob(nodes[2:], script).wait()
    assert [rank.poll() for rank in job.ranks] == [None, None]


def test_the_next_job_waits_for_a_slow_node_that_is_alive(nodes):
    (nodes[1].folder / "ckptd.toml").write_text('storage.max_write_rate = "1MiB/s"')
    script = """
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, {"w": ckptd.Shard(noise(rank, 12 << 20), [6 << 20], [rank * (3 << 20)])})
    barrier()
    os._exit(0)
    """
    NodesJob(nodes[:2], script).wait()
    wait_until(lambda: list(nodes[0].cluster.shared.glob("run/checkpoints/*")))
    assert NodesJob(nodes[2:], "report(ckptd.Checkpointer(run).restore().step)").wait() == [1]
