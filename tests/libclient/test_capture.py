"""Snapshots that are copied while training goes on, and where the ring's memory lies."""

import re
import signal
import threading
from pathlib import Path

import ckptd
import numpy as np
import pytest
import torch
from ckptd._overlap import Guard
from overlap_training import OVERLAP, Training
from programs import ckpt_json, run_status, wait_until
from trainers import MIB, steps_in
from trees import assert_same

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def captures(run):
    return run_status(run)["captures"]


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "overlap"),
        ("cpu", "device"),
        *(pytest.param("cuda", mode, marks=needs_gpu) for mode in ("blocking", "overlap", "device")),
    ],
)
def test_a_snapshot_holds_its_own_step_and_nothing_of_the_next(run, device, mode):
    training, other = Training(device, 2048), Training(device, 2048)
    with ckptd.Checkpointer(run, config={"ring": {"capture": mode}}) as checkpointer:
        for step in (1, 3, 5):
            loss = training.step()
            expected = training.values()
            checkpointer.save(step, training.state, metrics={"loss": loss})
            training.step()
            restored = checkpointer.restore(other.state)
            assert (restored.step, restored.info.metrics["loss"]) == (step, loss.item())
            assert_same(other.values(), expected)


def test_the_optimizers_step_is_the_fence(run):
    training = Training()
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        checkpointer.save(1, training.state)
        seen = [captures(run)]
        training.optimizer.register_step_pre_hook(lambda *_: seen.append(captures(run)))
        training.step()
        assert seen == [0, 1]


def test_only_what_is_sure_to_be_fenced_and_may_be_dropped_is_overlapped(run):
    training = Training()
    with ckptd.Checkpointer(run, config={**OVERLAP, "policy": {"every": 10}}) as checkpointer:
        within = []

        def blocks(step, state, **options):
            checkpointer.flush()
            before = captures(run)
            checkpointer.save(step, state, **options)
            return captures(run) > before

        assert blocks(0, training.state)
        training.step()
        assert blocks(1, training.state, persist=True)
        assert blocks(10, training.state)
        assert not blocks(11, training.state)
        assert blocks(12, {"model": training.model})
        training.optimizer.step(lambda: within.append(blocks(12, training.state)))
        assert within == [True]
        training.optimizer.param_groups[0]["capturable"] = True
        assert blocks(13, training.state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moment", [False, True])
def test_a_broken_promise_drops_the_snapshot_and_raises_before_the_step(run, device, moment):
    training = Training(device)
    bias = training.model[0].bias
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        checkpointer.save(1, training.state)
        training.step()
        save = checkpointer.save(2, training.state)
        (training.optimizer.state[bias]["exp_avg"] if moment else bias.detach()).mul_(2)
        before = bias.detach().clone()
        with pytest.raises(ckptd.Error, match=r"step 2 was dropped.*parameter 'model\.0\.bias'.*`fence`"):
            training.step()
        assert torch.equal(bias, before)
        with pytest.raises(ckptd.Error, match="dropped"):
            save.wait()
        training.step()
        assert checkpointer.restore().step == 1
        assert checkpointer.save(3, training.state).wait().step == 3


def test_a_fence_by_hand_frees_the_parameters(run):
    training = Training()
    weight = training.model[0].weight
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        expected = weight.detach().clone()
        checkpointer.save(1, training.state)
        checkpointer.fence()
        weight.detach().zero_()
        training.step()
    assert torch.equal(ckptd.load(run).state["model"]["0.weight"], expected)


def test_the_final_state_is_kept_when_the_snapshot_before_it_is_dropped(run):
    training = Training()
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        checkpointer.save(1, training.state)
        training.model[0].weight.detach().zero_()
        with pytest.raises(ckptd.Error, match="step 1 was dropped"):
            checkpointer.finish(2, training.state)
    assert steps_in(run) == [2] and not ckptd.load(run).state["model"]["0.weight"].any()


def test_memory_that_the_trainer_lets_go_of_is_still_read_safely(run):
    weight = torch.nn.Parameter(torch.ones(64 * MIB // 4))
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        optimizer = torch.optim.SGD([weight])
        optimizer.step()
        checkpointer.save(1, {"weight": weight, "optimizer": optimizer})
        weight.data = torch.zeros(1)
    assert ckptd.load(run).state["weight"].eq(1).all()


@pytest.mark.filterwarnings("ignore:step 1 was offered")
def test_a_storage_that_has_moved_counts_as_a_write(run):
    training = Training()
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        checkpointer.save(1, {"optimizer": training.optimizer})
        training.model[0].bias.untyped_storage().resize_(MIB)
        with pytest.raises(ckptd.Error, match="dropped"):
            checkpointer.fence()


@pytest.mark.parametrize("saves", [False, True])
def test_a_signal_handler_that_runs_within_the_fence_loses_nothing(run, monkeypatch, saves):
    training, find_change = Training(), Guard.find_change

    def interrupted(guard):
        monkeypatch.setattr(Guard, "find_change", find_change)
        if saves:
            checkpointer.save(2, training.state, persist=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(Guard, "find_change", interrupted)
    with pytest.raises(KeyboardInterrupt), ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        checkpointer.save(1, training.state)
        training.step()
    assert steps_in(run) == [2 if saves else 1]


def test_a_signal_handler_may_save_while_another_save_waits_for_its_slot(run, start_daemon):
    daemon, training = start_daemon(), Training()

    def handler(*_):
        daemon.thaw()
        checkpointer.save(1, training.state)

    before = signal.signal(signal.SIGUSR1, handler)
    with ckptd.Checkpointer(run, config=OVERLAP) as checkpointer:
        training.step()
        daemon.freeze()
        threading.Timer(1, signal.raise_signal, [signal.SIGUSR1]).start()
        checkpointer.save(2, training.state)
        checkpointer.fence()
        assert captures(run) == 2
    signal.signal(signal.SIGUSR1, before)
    assert steps_in(run) == [2]


def test_ranks_that_close_while_they_handle_an_exception_make_the_snapshot_in_flight_durable(start_job):
    script = """
    from overlap_training import OVERLAP, Training
    from trainers import MIB, noise, steps_in
    training = Training()
    checkpointer = ckptd.Checkpointer(run, config={**OVERLAP, "storage": {"max_write_rate": "1MiB/s"}})
    training.step()
    checkpointer.save(1, {**training.state, "own": ckptd.PerRank(noise(rank, MIB))})
    try:
        raise StopIteration
    except StopIteration:
        checkpointer.close()
    report(steps=steps_in(run))
    """
    assert [report["steps"] for report in start_job(2, script).wait()] == [[1], [1]]


def test_a_crash_loses_only_the_snapshot_in_flight(run, start_trainer):
    script = """
    from overlap_training import OVERLAP, Training
    training, checkpointer = Training(), ckptd.Checkpointer(run, config=OVERLAP)
    for step in (1, 2):
        training.step()
        checkpointer.save(step, training.state)
    if os.fork() == 0:
        training.optimizer.step()  # a forked child must not wait for its parent's copy
        sys.exit()
    pause(os.wait()[1])
    """
    assert start_trainer(script).kill_at_pause() == 0
    expected, other = Training(), Training()
    expected.step()
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore(other.state).step == 1
    assert_same(other.values(), expected.values())


def test_all_ranks_go_back_when_one_drops_its_snapshot(start_job):
    script = """
    import torch
    weight = torch.nn.Parameter(torch.zeros(3))
    state = {"weight": ckptd.PerRank(weight), "optimizer": torch.optim.SGD([weight], lr=1)}
    weight.grad = -torch.ones(3)
    errors = 0
    with ckptd.Checkpointer(run, config={"ring": {"capture": "overlap"}}) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.should_checkpoint(step)
            checkpointer.save(step, state)
            if step == 2 and rank == 0:
                checkpointer.flush()
            if step == 2:
                torch.distributed.barrier()
            if (step, rank) == (3, 1):
                weight.detach().zero_()
            try:
                state["optimizer"].step()
            except ckptd.Error:
                errors += 1
        report(step=checkpointer.restore(state).step, weight=weight[0].item(), errors=errors)
        checkpointer.save(4, state)
        if rank == 0:
            checkpointer.fence()
        assert checkpointer.restore(state).step == 4
    """
    assert start_job(2, script).wait() == [{"step": 2, "weight": 1, "errors": errors} for errors in (0, 1)]


def mapped(name="memfd:ckptd-slot"):
    """The addresses of each piece of a ring that this process has mapped, by its inode."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if name in line]
    return {fields[4]: range(*(int(end, 16) for end in fields[0].split("-"))) for fields in maps}


@pytest.mark.parametrize("call", ["reserve", "restore"])
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        lambda p: torch.optim.Adam(p, amsgrad=True),
        lambda p: torch.optim.SGD(p, momentum=0.9),
    ],
)
def test_the_ring_is_made_ahead_for_an_optimizer_that_has_not_stepped(run, call, make):
    model = torch.nn.Linear(1024, 1024)
    optimizer = make(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    earlier = mapped().keys()
    with ckptd.Checkpointer(run) as checkpointer:
        getattr(checkpointer, call)(state)
        wait_until(lambda: len(mapped("ckptd-slot ").keys() - earlier) == 3)  # the last comes after the pool
        made = mapped().keys() - earlier
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        info = checkpointer.save(1, state).wait()
        assert mapped().keys() - earlier == made
        assert run_status(run)["ring_bytes"] < 3 * 1.2 * info.raw_bytes


def test_reserving_more_than_the_budget_warns(run, start_daemon):
    start_daemon('daemon.memory_budget = "4MiB"')
    with ckptd.Checkpointer(run) as checkpointer, pytest.warns(match="does not fit.*memory_budget"):
        checkpointer.reserve({"w": np.zeros(MIB)})


def test_slots_follow_the_node_of_a_bound_rank(run, start_trainer):
    if not Path("/proc/self/numa_maps").exists():
        pytest.skip("the kernel has no NUMA support")
    script = """
    cpu = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpu])
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1))
    pause([cpu, Path("/proc/self/numa_maps").read_text()])
    """
    cpu, maps = start_trainer(script).kill_at_pause()
    (node,) = Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")
    policies = {line.split()[1] for line in maps.splitlines() if "ckptd-slot" in line}
    if policies == {"default"} and "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("a seccomp filter refuses mbind")
    assert policies == {f"prefer:{node.name.removeprefix('node')}"}


def test_slots_get_huge_pages_where_the_system_offers_them(run):
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    version = tuple(map(int, re.findall(r"\d+", Path("/proc/sys/kernel/osrelease").read_text())[:2]))
    if not setting.exists() or "[never]" in setting.read_text() or version < (6, 1):
        pytest.skip("needs transparent huge pages and Linux 6.1")

    def vmstat():
        counters = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
        return counters["thp_collapse_alloc_failed"]

    failures = vmstat()
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, np.ones(MIB))
        assert all(span.start % (2 * MIB) == 0 for span in mapped().values() if len(span) >= 2 * MIB)
        smaps = Path(f"/proc/{ckpt_json('status')['pid']}/smaps_rollup").read_text()
    if vmstat() != failures:
        pytest.skip("memory is too fragmented for huge pages")
    assert int(re.search(r"ShmemPmdMapped: +(\d+)", smaps)[1]) >= 2048
