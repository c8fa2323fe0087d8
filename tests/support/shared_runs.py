"""What a job of two nodes must live through on any shared file system. tests/guest uses it for NFS."""

import json

from socket_ranks import NodesJob

_TRAIN = """
config = {{"policy": {{"every": 5}}, "retention": {{"keep_last": 2}}}}
checkpointer = ckptd.Checkpointer(run, config=config, settings={{"note": "x" * {last}}})
resumed = restore(checkpointer)
report(resumed)
for step in range(resumed[0] + 1 if resumed else 1, {last} + 1):
    checkpointer.save(step, state_at(step))
    checkpointer.flush()
barrier()
{ending}
"""
DIE = "os._exit(0)"
HANG = "report('trained'); time.sleep(600)"
FINISH = "checkpointer.finish()"


def train(nodes, last, ending):
    return NodesJob(nodes, _TRAIN.format(last=last, ending=ending))


def check_crash_and_lost_node(cluster):
    first, second = cluster.add_node(1), cluster.add_node(2)
    assert train([first, second], 7, DIE).wait() == [None]

    job = train([first, second], 13, HANG)
    for rank in (0, 1):
        job.wait_for_report("trained", rank)
    assert job.reports()[0] == [7, "memory"]
    second.lose()
    first.run("pkill -KILL python")

    # Step 13 is whole in no place any more, and must not keep the next job waiting.
    third = cluster.add_node(3)
    assert train([third, first], 21, FINISH).wait() == [[10, "disk"]]
    for node in (first, third):
        node.run("ckpt verify shared/run")
    assert [row["step"] for row in json.loads(third.run("ckpt ls shared/run --json"))] == [20, 21]
