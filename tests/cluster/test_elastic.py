"""FSDP2 on two nodes under elastic torchrun, through all that can befall it."""

import json

import pytest
from elastic import FAULTS, train_through
from programs import ROOT, wait_until

SHORT = {("moosefs", "a killed worker"), ("moosefs", "a lost node, replaced by a new rank 0")}
CASES = [
    pytest.param(file_system, fault, marks=() if (file_system, fault) in SHORT else pytest.mark.soak)
    for file_system in ("moosefs", "glusterfs")
    for fault in FAULTS
]


def losses(events):
    return {(event["rank"], event["step"], event["loss"]) for event in events}


def unbroken_losses(start_job, tmp_path, last_step):
    script = "from elastic_training import train; train('none', Path(where), last_step)"
    start_job(2, script, where=str(tmp_path), last_step=last_step).wait()
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    return losses(event for event in events if event["kind"] == "step")


@pytest.mark.parametrize(("file_system", "fault"), CASES)
def test_the_job_resumes_with_the_losses_of_an_unbroken_one(
    make_cluster, start_job, tmp_path, file_system, fault
):
    job = train_through(make_cluster(file_system), fault, timeout_s=30)
    job.finish()

    steps, resumed = job.events("step"), job.events("resumed", job.fault_time)[0]
    before = [each for each in steps if each["time"] < resumed["time"] and each["pid"] != resumed["pid"]]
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


@pytest.mark.soak
def test_the_elastic_example_finishes_on_two_nodes(make_cluster):
    cluster = make_cluster("moosefs")
    nodes = [cluster.add_node(1), cluster.add_node(2)]
    agents = [node.start(f"{ROOT}/examples/elastic/launch.sh n1 shared/run 50", NODES=2) for node in nodes]
    assert [agent.wait(180) for agent in agents] == [0, 0]
    wait_until(lambda: json.loads(nodes[1].run("ckpt runs shared --json"))[0]["state"] == "finished")
