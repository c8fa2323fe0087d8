"""Real sharded training: killed, resumed, and loaded on other layouts."""

import ckptd
import pytest
from programs import ckpt, ckpt_json, wait_until
from sharded_training import build, digests
from trainers import history

STEPS = 12

TRAIN = """
from sharded_training import *
state = build(layout)
state["ballast"].value = np.random.default_rng(rank).bytes(600_000)  # keeps a slow disk busy
with ckptd.Checkpointer(run, config=config) as checkpointer:
    resumed = checkpointer.restore(state)
    report(resumed=resumed and [resumed.step, resumed.source])
    losses, skips = {}, 0
    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        losses[step] = train_step(state)
        saved = checkpointer.save(step, state, metrics={"loss": losses[step]})
        skips += saved.skipped
        report(losses=losses, skips=skips)
        if step == kill_at:
            dist.barrier()
            die() if rank == 1 else wait_for_kill()
    output = checkpointer.finish(steps, state)
report(digests=digests(state), mesh=output.mesh and [output.mesh.axis_names, output.mesh.axis_sizes])
dist.barrier()
"""

LOAD = """
from sharded_training import *
state = build(layout, seed=1)
with ckptd.Checkpointer(run) as checkpointer, pytest.warns(UserWarning, match="per-rank values are not"):
    step = checkpointer.restore(state).step
report(step=step, digests=digests(state), position=state["position"].value)
train_step(state)
dist.barrier()
"""


@pytest.fixture
def train(start_job):
    def start(
        size=4, layout="fsdp", kill_at=None, config=None, launcher="torchrun, forked", steps=STEPS, **more
    ):
        job = start_job(
            size, TRAIN, launcher=launcher, layout=layout, kill_at=kill_at, config=config, steps=steps, **more
        )
        reports = job.wait(succeeds=kill_at is None)
        assert str(kill_at or steps) in reports[1].get("losses", ()), job.log.read_text()
        return reports

    return start


@pytest.fixture
def unbroken(train, tmp_path):
    return train(run=tmp_path / "unbroken", launcher="ranks")


def assert_continues(resumed, unbroken):
    """Each rank has its own generator and position back."""
    assert len({tuple(report["losses"].values()) for report in unbroken}) == 4
    for report, expected in zip(resumed, unbroken, strict=True):
        assert report["losses"] and report["losses"].items() <= expected["losses"].items()
        assert report["digests"] == expected["digests"]


def assert_loads_on_fewer_ranks(start_job, expected, **options):
    for size in (3, 2, 1):
        reports = start_job(size, LOAD, launcher="torchrun, forked", layout="fsdp", **options).wait()
        assert [report["digests"] for report in reports] == [expected] * size
        assert [report["position"] for report in reports] == [1000 * rank for rank in range(size)]


@pytest.mark.soak
def test_fsdp_is_killed_resumes_from_memory_and_loads_on_fewer_ranks(train, unbroken, start_job, run):
    train(kill_at=7, launcher="torchrun")
    resumed = train()
    assert [report["resumed"] for report in resumed] == [[7, "memory"]] * 4
    assert_continues(resumed, unbroken)
    assert resumed[0]["mesh"] == [["dp"], [4]]
    assert_loads_on_fewer_ranks(start_job, unbroken[0]["digests"])
    ckpt("verify", run)


@pytest.fixture
def nodes(socket):
    return [socket.with_name("first.sock"), socket.with_name("second.sock")]


def test_two_nodes_share_a_run(train, unbroken, start_job, start_daemon, nodes, run):
    for node in nodes:
        start_daemon(socket=node)
    train(kill_at=7, sockets=nodes)
    resumed = train(sockets=nodes)
    assert [report["resumed"] for report in resumed] == [[7, "memory"]] * 4
    assert_continues(resumed, unbroken)
    assert_loads_on_fewer_ranks(start_job, unbroken[0]["digests"], sockets=nodes)
    ckpt("verify", run)


@pytest.mark.soak
def test_a_node_with_a_slow_disk_skips_and_all_ranks_resume_alike(
    train, unbroken, start_job, start_daemon, nodes, run
):
    start_daemon(socket=nodes[0])
    start_daemon('ring.slots = 2\nstorage.max_write_rate = "100KiB/s"', socket=nodes[1])
    config = {"policy": {"schedule": [{"every": 3, "until": 3}, {"every": 1000}]}}
    killed = train(kill_at=7, sockets=nodes, config=config)
    assert [report["skips"] > 0 for report in killed] == [False, False, True, True]
    resumed = train(sockets=nodes, config=config)
    (step, source), *others = [report["resumed"] for report in resumed]
    assert 4 <= step < 7 and source == "memory" and others == [[step, source]] * 3
    assert_continues(resumed, unbroken)
    # Survivors that hear of the last save before the death close the run at their newest whole step. That
    # makes it regular, even if its write began as an emergency.
    assert [info.step for info in history(run)] in ([3, STEPS], [3, step, STEPS])
    assert not any(info.temporary for info in history(run))
    assert_loads_on_fewer_ranks(start_job, unbroken[0]["digests"], sockets=nodes)
    ckpt("verify", run)


@pytest.mark.parametrize("lost", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_a_replaced_node_reads_from_disk_and_the_other_from_memory(
    train, unbroken, start_job, start_daemon, nodes, run, lost
):
    daemons = [start_daemon(socket=node) for node in nodes]
    train(kill_at=7, sockets=nodes)
    wait_until(lambda: [info.step for info in history(run)][-1:] == [7])
    daemons[lost].kill()
    start_daemon(socket=nodes[lost])
    resumed = train(sockets=nodes)
    assert [report["resumed"] for report in resumed] == [
        [7, "disk" if rank // 2 == lost else "memory"] for rank in range(4)
    ]
    assert_continues(resumed, unbroken)
    if lost:
        assert_loads_on_fewer_ranks(start_job, unbroken[0]["digests"], sockets=nodes)


def test_a_job_that_shrinks_right_after_a_kill_gets_the_last_step(train, start_job):
    train(kill_at=5, config={"storage": {"max_write_rate": "100KiB/s"}}, launcher="torchrun, forked")
    assert [report["step"] for report in start_job(2, LOAD, layout="fsdp").wait()] == [5, 5]


@pytest.mark.parametrize(
    ("saved", "size", "loaded"), [("2d", 2, "ddp"), ("hsdp", 2, "2d"), ("ddp", 3, "fsdp")]
)
def test_each_layout_loads_on_another_and_in_one_process(train, start_job, run, saved, size, loaded):
    expected = train(layout=saved, launcher="ranks", steps=3)[0]
    assert [report["digests"] for report in start_job(size, LOAD, layout=loaded).wait()] == [
        expected["digests"]
    ] * size
    state = build("plain", seed=1)
    with pytest.warns(UserWarning, match='per-rank values are not restored: "rng", "ballast", "position"'):
        ckptd.load(run, state)
    assert digests(state) == expected["digests"]
    layout = ckptd.DistributedCheckpoint.open(run)
    assert (layout.mesh and [list(layout.mesh.axis_names), list(layout.mesh.axis_sizes)]) == expected["mesh"]
    boxes = {"2d": [(0, 6), (12, 6), (6, 6), (18, 6)], "hsdp": [(0, 12), (12, 12)] * 2, "ddp": [(0, 24)] * 4}
    assert [(box.offset[0], box.shape[0]) for box in layout.tensors["model/up.weight"].boxes] == boxes[saved]
    assert ckpt_json("ls", run)[-1]["step"] == layout.step == 3


def test_the_same_ranks_change_their_layout_without_touching_what_is_their_own(start_job):
    script = """
    from sharded_training import *
    before, after = build("fsdp"), build("2d", seed=1)
    train_step(before)
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, before)
        assert checkpointer.restore(after).source == "disk"
    assert digests(after) == digests(before) and after["position"].value == 1000 * rank + 1
    """
    start_job(4, script).wait()


def test_one_process_s_checkpoint_loads_sharded(start_job, run):
    from sharded_training import train_step

    state = build("plain")
    train_step(state)
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state)
    assert [report["digests"] for report in start_job(4, LOAD, layout="2d").wait()] == [digests(state)] * 4


def test_the_output_gathers_and_shards_real_dtensors(start_job):
    script = """
    from sharded_training import *
    whole, state = build("plain")["model"].state_dict(), build("2d")
    output = ckptd.Checkpointer(run).finish(1, state)
    assert output.mesh == ckptd.DeviceMesh(("dp", "tp"), (2, 2))
    for name, part in state["model"].state_dict().items():
        assert torch.equal(output.gather_fns[f"model/{name}"](part), whole[name])
        again = output.shard_fns[f"model/{name}"](whole[name])
        assert again.placements == part.placements and torch.equal(again.to_local(), part.to_local())
    dist.barrier()
    """
    start_job(4, script).wait()


PIPELINE = """
torch.manual_seed(0)
layers = {f"layer{i}": torch.nn.Linear(3, 3) for i in range(6)}
model = torch.nn.ModuleDict({name: layers[name] for name in list(layers)[stages[rank] : stages[rank + 1]]})
state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
with ckptd.Checkpointer(run) as checkpointer:
    try:
        resumed = checkpointer.restore(state)
    except ckptd.StateMismatch as error:
        report(error=str(error))
        raise SystemExit(0)
    if not resumed:
        for name, layer in model.items():
            layer(torch.full((3,), float(name[-1]) + 1)).square().sum().backward()
        state["optimizer"].step()
        checkpointer.save(1, state)
moments = state["optimizer"].state
report(values={name: [p.tolist(), moments[p]["exp_avg"].tolist()] for name, p in model.named_parameters()})
"""


def test_pipeline_stages_are_cut_anew(start_job):
    def values(*stages):
        reports = start_job(len(stages) - 1, PIPELINE, stages=stages).wait()
        return {name: value for report in reports for name, value in report["values"].items()}

    saved = values(0, 2, 4, 6)
    assert len(saved) == 12
    assert values(0, 1, 3, 6) == values(0, 3, 6) == values(0, 6) == saved
    for report in start_job(2, PIPELINE, stages=(0, 3, 5)).wait():
        assert '"model/layer5.bias" is in the checkpoint but in no rank\'s state' in report["error"]
        assert "layer4" not in report["error"]
