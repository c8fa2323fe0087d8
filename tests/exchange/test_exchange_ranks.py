"""`ckpt export`, `import`, `show` and `diff` with jobs of several ranks."""

import json

import ckptd
import pytest
import torch
from exchanges import assert_same_tensors
from programs import ckpt, ckpt_json
from safetensors.torch import load_file

W = torch.arange(40.0).reshape(10, 4)

SAVE_BOXES = """
    whole = torch.arange(40.0).reshape(10, 4)
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            whole[9, 3] += 3 * (step == 2)
            first, last = [(0, 7), (7, 7), (7, 10)][rank]
            state = {
                "model": {
                    "rows": ckptd.Shard(whole[first:last], (10, 4), (first, 0)),
                    "columns": ckptd.Shard(whole[:, rank : rank + 1 + rank // 2], (10, 4), (0, rank)),
                    "same": torch.ones(2),
                    "buffer": torch.tensor([rank * step]),
                    f"stage{rank}": torch.tensor([rank]),
                },
                "own": ckptd.PerRank({"t": torch.tensor([10 + rank + step * (rank == 1)])}),
                "gapped": ckptd.Shard(torch.tensor([step]), (4,), (rank,)),
            }
            checkpointer.save(step, state, persist=True).wait()
"""


def test_boxes_are_exported_shown_and_compared_as_whole_tensors(run, start_job, tmp_path):
    start_job(3, SAVE_BOXES).wait()
    file = tmp_path / "out.safetensors"
    assert "no rank saved [3:4]" in ckpt("export", run, file, status=1).stderr

    report = ckpt_json("export", run, file, "--step", 1, "--keys", "model", "--keys", "own")
    assert report["left_out"] == [{"path": "own", "what": "each rank's own"}]
    assert '"model/buffer" differed' in report["notes"][-1]
    model = {"rows": W, "columns": W, "same": torch.ones(2), "buffer": torch.tensor([0])}
    model |= {f"stage{rank}": torch.tensor([rank]) for rank in range(3)}
    assert_same_tensors(load_file(file), {f"model/{name}": tensor for name, tensor in model.items()})
    ckpt("export", run, file, "--keys", "model/buffer", "--keys", "own", "--from-rank", 2, "--overwrite")
    assert_same_tensors(load_file(file), {"model/buffer": torch.tensor([4]), "own/t": torch.tensor([12])})

    ckpt("export", run, file, "--keys", "model", "--average", 2, "--dtype", "float16", "--overwrite")
    mean = (W + 1.5 * (W == 39)).half()
    assert_same_tensors(
        load_file(file), model | {"rows": mean, "columns": mean, "same": torch.ones(2).half()}
    )

    ckpt("export", run, tmp_path / "ranks", "--step", 1, "--keys", "model", "--format", "ferrotorch")
    assert json.loads((tmp_path / "ranks" / "metadata.json").read_text())["num_ranks"] == 3
    assert torch.equal(load_file(tmp_path / "ranks" / "rank_1.safetensors")["columns"], W[4:7])

    shown = ckpt_json("show", run)
    leaves = {leaf["path"]: leaf for leaf in shown["tree"]}
    assert (shown["ranks"], shown["mesh"]) == (3, None)
    assert (leaves["model/rows"]["shape"], leaves["model/rows"]["shards"]) == ([10, 4], 2)
    assert [path for path in leaves if "differs_by_rank" in leaves[path]] == ["model/buffer"]
    assert leaves["own"]["value"] == "each rank has its own"

    changed = {(row["path"], row.get("rank")): row for row in ckpt_json("diff", run, 1, 2) if row["changed"]}
    assert "no rank saved" in changed.pop(("gapped", None))["note"]
    assert {key: row["max_difference"] for key, row in changed.items()} == {
        ("model/rows", None): 3,
        ("model/columns", None): 3,
        ("model/buffer", 1): 1,
        ("model/buffer", 2): 2,
        ("own/t", 1): 1,
    }
    assert "own/t on rank 1" in ckpt("diff", run, 1, 2).stdout

    ckpt("import", run, tmp_path / "ranks", "--step", 5)
    across = {row["path"]: row for row in ckpt_json("diff", run, 1, 5)}
    assert not across["model/columns"]["changed"]
    assert across["own"]["note"] == "each rank's own, of 3 in A and 1 in B"


FSDP = """
    import torch.distributed.checkpoint as dcp
    from sharded_training import build, train_step
    from torch.distributed.checkpoint.state_dict import get_state_dict

    state = build("fsdp")
    model, optimizer = state["model"], state["optimizer"]
    train_step(state)
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state)
    weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    saved = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
    dcp.save(saved, checkpoint_id=run.parent / "dcp")
    if rank == 0:
        torch.save(weights, run.parent / "weights.pt")
        ckptd.import_checkpoint(run.parent / "imported", run.parent / "dcp")
    dist.barrier()

    other = build("fsdp", seed=1)
    with ckptd.Checkpointer(run.parent / "imported") as checkpointer:
        checkpointer.restore(other, keys=["model", "optimizer"])
    for ours, theirs in zip(model.parameters(), other["model"].parameters(), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())
        moments = optimizer.state[ours]["exp_avg"], other["optimizer"].state[theirs]["exp_avg"]
        assert torch.equal(moments[0].to_local(), moments[1].to_local())
"""


@pytest.mark.filterwarnings("ignore:from_pretrained also needs")
def test_an_fsdp_model_is_exported_whole_and_restored_from_dcp(run, start_job, tmp_path):
    start_job(3, FSDP).wait()
    weights = torch.load(tmp_path / "weights.pt")
    (file,) = ckptd.export_checkpoint(run, tmp_path / "out")
    del weights["head.weight"]
    assert_same_tensors(load_file(file), weights)
    assert ckpt_json("show", run)["mesh"] == {"axis_names": ["dp"], "axis_sizes": [3]}
    assert "3, as the mesh dp=3" in ckpt("show", run).stdout
