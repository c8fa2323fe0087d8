"""Nodes are lost at random moments: their daemon and rank are killed, and their disk is removed."""

import os
import random
import time
from collections import Counter

from own_nodes import resumed
from programs import wait_until

SCRIPT = """
import itertools, time
c = open_run()
for step in itertools.count(restore(c) + 1):
    c.save(step, state_at(step), persist=step % 5 == 0)
    report(saved=step)
    if step % 7 == 0:
        c.flush()
        report(promised=step)
    time.sleep(0.03)
    dist.barrier()
"""


def test_the_job_goes_on_from_a_whole_step_that_is_no_older_than_its_last_flush(make_nodes):
    chance = random.Random(int(os.environ.get("CKPTD_SEED", 0)))
    nodes = make_nodes({"peers": {"copies": 1}, "storage": {"shared": False}, "retention": {"keep_last": 2}})
    places, promised, saved, costs = [0, 1, 2], None, None, Counter()
    for new in range(3, 4 + int(os.environ.get("CKPTD_LOSSES", 2))):
        job = nodes.start(places, SCRIPT)

        def has_flushed(job=job):
            assert all(process.is_alive() for process in job.processes), job.log.read_text()
            return all("promised" in each for each in job.reports())

        wait_until(has_flushed)
        if promised:
            step = resumed(job.reports())[0]
            assert step >= promised and not any("damaged" in each["warned"] for each in job.reports())
            costs[saved - step] += 1
        time.sleep(chance.random() / 2)
        lost = chance.randrange(len(places))
        nodes.daemons[places[lost]].freeze()  # a rank that saw it die would start another
        job.processes[lost].kill()
        job.kill()
        nodes.lose(places.pop(lost))
        promised, saved = (max(each[key] for each in job.reports()) for key in ("promised", "saved"))
        places += [new, new + 1000][: chance.choice([2, 3, 3]) - len(places)]
        chance.shuffle(places)
    print(f"losses of a node, by the steps that they cost: {sorted(costs.items())}")
