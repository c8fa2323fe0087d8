"""A run works on a file system with all its guarantees, or is refused when it is opened."""

import json

import pytest
from programs import wait_until
from shared_runs import FINISH, check_crash_and_lost_node, train
from socket_ranks import NodesJob

REFUSAL = """
with pytest.raises(ckptd.Error) as caught:
    ckptd.Checkpointer(run)
report(str(caught.value))
"""


def doctor_on_file_system(node, status):
    findings = json.loads(node.run("ckpt doctor shared --json", status))
    (found,) = [finding for finding in findings if finding["check"] == "file system"]
    return found


@pytest.mark.parametrize(
    "file_system",
    ["bindfs", *(pytest.param(kind, marks=pytest.mark.soak) for kind in ("sshfs", "moosefs", "glusterfs"))],
)
def test_two_nodes_live_through_a_crash_and_the_loss_of_one(make_cluster, file_system):
    cluster = make_cluster(file_system)
    check_crash_and_lost_node(cluster)
    assert doctor_on_file_system(cluster.nodes[-1], 0)["verdict"] == "ok"


def test_a_file_that_another_node_has_replaced_is_read_whole(make_cluster):
    """sshfs goes on giving the old size for 20 seconds."""
    cluster = make_cluster("sshfs")
    writer, reader = cluster.add_node(1), cluster.add_node(2)
    script = """
    with ckptd.Checkpointer(run, settings={"note": "x" * 5000}) as checkpointer:
        report("opened")
        while not os.path.exists("looked"):
            time.sleep(0.01)
        checkpointer.save(1, state_at(1))
    """
    job = NodesJob([writer], script)
    job.wait_for_report("opened")
    reader.run("cat shared/run/run.json && touch looked")
    job.wait()
    assert json.loads(reader.run("ckpt verify shared/run --json"))["other_faults"] == []


def test_an_rclone_mount_is_refused_with_the_cause_and_the_way_out(make_cluster):
    node = make_cluster("rclone").add_node(1)
    (message,) = NodesJob([node], REFUSAL).wait()
    assert "cannot sync a file" in message and "remote.url" in message
    assert "cannot sync a file" in node.run("ckpt pull shared/run /nowhere --run-id a", 1)
    assert node.run("ls -A shared/run") == ""
    found = doctor_on_file_system(node, 1)
    assert "cannot sync a file" in found["finding"] and "remote.url" in found["cure"]


def test_without_hard_links_one_rank_works_and_several_are_refused(make_cluster):
    cluster = make_cluster("sshfs without links")
    nodes = [cluster.add_node(1), cluster.add_node(2)]
    job = NodesJob(nodes, REFUSAL)
    job.wait()
    assert all(
        "several ranks" in job.reports(rank)[0] and "hard link" in job.reports(rank)[0] for rank in (0, 1)
    )
    assert doctor_on_file_system(nodes[0], 0)["verdict"] == "warning"
    assert train(nodes[:1], 6, FINISH).wait() == [None]
    nodes[0].run("ckpt stop && ckpt verify shared/run")
    assert train(nodes[:1], 7, FINISH).wait() == [[6, "disk"]]


def test_a_writer_keeps_out_another_node_s_deleter_where_flock_is_local(make_cluster):
    cluster = make_cluster("bindfs")
    holder, other = cluster.add_node(1), cluster.add_node(2)
    holder.start("flock shared/lock sh -c 'touch locked; sleep 600'")
    wait_until((cluster.folder / "locked").exists)
    other.run("flock --nonblock shared/lock true")  # or this test would prove nothing

    train([holder], 1, FINISH).wait()
    # `ckpt prune` holds the lock while it reads the records, and here a pipe keeps it at that.
    disk = cluster.nodes[0].folder / "disk/run"
    other.run(
        f"mkdir {disk}/checkpoints/0001-000000000 && mkfifo {disk}/checkpoints/0001-000000000/metadata.json"
    )
    pruning = other.start("exec ckpt prune shared/run")
    (claim,) = wait_until(lambda: list(disk.glob("locks/write.claim.*")))
    holder.run(f"rm -r {disk}/checkpoints/0001-000000000 && sleep 1.1")
    script = """
    with ckptd.Checkpointer(run) as checkpointer:
        restore(checkpointer)
        saved = checkpointer.save(2, state_at(2), persist=True)
        with pytest.raises(TimeoutError):
            saved.wait(2)
        report("kept out")
        report(saved.wait().step)
    """
    job = NodesJob([holder], script)
    job.wait_for_report("kept out")
    other.run("pkill -KILL -x ckpt")
    pruning.wait(60)
    # Its claim would lapse in under a minute.
    for left in disk.glob(f"locks/{claim.stem}.*"):
        left.rename(left.with_suffix(".1"))
    assert job.wait() == ["kept out", 2]


def test_a_checkpoint_that_another_node_has_removed_is_not_taken_for_a_damaged_one(make_cluster):
    """sshfs goes on saying for 20 seconds that its files exist."""
    cluster = make_cluster("sshfs")
    writer, reader = cluster.add_node(1), cluster.add_node(2)
    train([writer], 10, FINISH).wait()
    reader.run("ls -lR shared/run")
    writer.run("ckpt rm shared/run 5")
    assert json.loads(reader.run("ckpt verify shared/run --json"))["whole"] == ["0001-000000010"]
