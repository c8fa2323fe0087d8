"""FSDP2 on two nodes under elastic torchrun, through all that can befall it."""

import json

import pytest
from elastic import FAULTS, JobOnOwnDisks, train_through
from programs import ROOT, wait_until

SHORT = {("moosefs", "a lost node, replaced by a new rank 0")}
CASES = [
    pytest.param(file_system, fault, marks=() if (file_system, fault) in SHORT else pytest.mark.soak)
    for file_system in ("moosefs", "glusterfs")
    for fault in FAULTS
]


def losses(events):
    return {(event["rank"], event["step"], event["loss"]) for event in events}


def unbroken_losses(start_job, tmp_path, last_step, size=2):
    script = "from elastic_training import train; train('none', Path(where), last_step)"
    start_job(size, script, where=str(tmp_path), last_step=last_step).wait()
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    return losses(event for event in events if event["kind"] == "step")


@pytest.mark.parametrize(("file_system", "fault"), CASES)
def test_the_job_resumes_with_the_losses_of_an_unbroken_one(
    make_cluster, start_job, tmp_path, file_system, fault
):
    job = train_through(make_cluster(file_system), fault, timeout_s=30)
    job.finish()

    steps, resumed = job.events("step"), job.events("resumed", job.fault_time)[0]
    before = [each for each in steps if each["time"] < resumed["time"]]
    last_step = before[-1]["step"]
    if fault == "a killed worker":
        assert resumed["source"] == "memory"
        skipped = {each["step"] for each in before if each["skipped"]}
        assert resumed["step"] >= max(set(range(last_step)) - skipped)
    elif fault == "a regrow":
        assert resumed["step"] == last_step
    else:
        assert resumed["step"] >= 20
    if FAULTS[fault][1] == "2":
        assert losses(steps) == unbroken_losses(start_job, tmp_path, max(each["step"] for each in steps))
    for node in job.agents:
        node.run(f"ckpt verify {job.run}")
        assert "there was no progress" not in node.read()


def steps_lost(job, size):
    """Waits until the job has got over its last fault."""
    job.wait_for_steps(size, 5)
    resumed = job.events("resumed", job.fault_time)[0]
    before = [each["step"] for each in job.events("step") if each["time"] < resumed["time"]]
    return max(before[-size - 1 :]) - resumed["step"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_without_a_shared_disk_each_of_three_nodes_is_replaced_and_then_the_power_fails(
    make_cluster, start_job, tmp_path
):
    job = JobOnOwnDisks(make_cluster(), "3")
    for number in (2, 3, 4):
        job.join(number)
    job.wait_for_steps(3, 25)
    # Those of ranks 0, 2 and 1. The first replacement moves every rank to another node.
    for lost, new in ((2, 6), (6, 7), (4, 8)):
        job.lose(lost)
        job.join(new)
        assert steps_lost(job, 3) <= 2
    job.wait_for_steps(3, 25)
    job.cut_power({11: None, 12: 7, 13: 8})
    assert steps_lost(job, 3) <= 22  # every twentieth is durable
    job.finish()
    steps = job.events("step")
    assert losses(steps) == unbroken_losses(start_job, tmp_path, max(each["step"] for each in steps), 3)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("lost", [2, 3, 4])
def test_without_a_shared_disk_three_nodes_go_on_as_two_and_then_as_one(make_cluster, lost):
    job = JobOnOwnDisks(make_cluster(), "1:3")
    for number in (2, 3, 4):
        job.join(number)
    job.wait_for_steps(3, 25)
    job.lose(lost)
    assert steps_lost(job, 2) <= 2
    job.lose(3 if lost == 2 else 2)
    assert steps_lost(job, 1) <= 2
    job.finish()


@pytest.mark.soak
def test_the_elastic_example_finishes_on_two_nodes(make_cluster):
    cluster = make_cluster("moosefs")
    nodes = [cluster.add_node(1), cluster.add_node(2)]
    agents = [node.start(f"{ROOT}/examples/elastic/launch.sh n1 shared/run 50", NODES=2) for node in nodes]
    assert [agent.wait(180) for agent in agents] == [0, 0]
    wait_until(lambda: json.loads(nodes[1].run("ckpt runs shared --json"))[0]["state"] == "finished")
