"""`ckpt import` of safetensors files in their three layouts."""

import json
import os
import resource
import struct
import subprocess

import ckptd
import pytest
import torch
from exchanges import assert_same_tensors, edit_json, every_dtype, noise, refusal
from programs import BIN, ckpt, ckpt_json
from safetensors.torch import save_file, save_model
from trees import assert_same

INDEX = "model.safetensors.index.json"
W = torch.arange(40.0).reshape(10, 4)
B = torch.arange(3.0)


@pytest.fixture
def file(tmp_path):
    save_file({"w": W, "b": B}, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    names = {"w": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    save_file({"w": W}, folder / names["w"])
    save_file({"b": B}, folder / names["b"])
    (folder / INDEX).write_text(json.dumps({"metadata": {"note": "NaN é 😀"}, "weight_map": names}, indent=2))
    return folder


@pytest.fixture
def ranks(tmp_path):
    folder = tmp_path / "ranks"
    folder.mkdir()
    specs = {
        "w": {"full_shape": [10, 4], "shard_dim": 1, "shard_sizes": [1, 0, 3]},
        "b": {"full_shape": [3], "shard_dim": 0, "shard_sizes": [0, 2, 1]},
    }
    for rank, (w, b) in enumerate(zip(W.split([1, 0, 3], 1), B.split([0, 2, 1]), strict=True)):
        save_file({"w": w.contiguous(), "b": b.clone()}, folder / f"rank_{rank}.safetensors")
    (folder / "metadata.json").write_text(json.dumps({"num_ranks": 3, "tensor_specs": specs}, indent=2))
    return folder


def assert_imports(run, source, tensors=None):
    ckpt("import", run, source)
    assert_same_tensors(ckptd.load(run).state["model"], tensors or {"w": W, "b": B})


def test_every_dtype_that_safetensors_writes_is_imported(run, file):
    tensors = every_dtype() | {
        "scalar": torch.tensor(2),
        "empty": torch.ones(2, 0),
        "long": noise(torch.int8, 2**21 + 1),
    }
    del tensors["complex32"], tensors["complex128"]
    save_file(tensors, file)
    assert_imports(run, file, tensors)
    ckpt("verify", run)


def test_a_trainer_goes_on_from_an_import(run, file):
    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    save_model(model, file)
    info = ckptd.import_checkpoint(run, file, step=500)
    assert info == ckptd.RunHistory(run).latest()
    assert info.metadata == {"imported_from": str(file), "format": "safetensors"}
    with ckptd.Checkpointer(run) as checkpointer:
        state = {"model": other, "optimizer": torch.optim.AdamW(other.parameters())}
        assert checkpointer.restore(state, keys=["model"]).step == 500
        assert torch.equal(other.weight, model.weight)
        checkpointer.save(501, state)
    assert [entry["step"] for entry in ckpt_json("ls", run)] == [500, 501]


def test_an_import_becomes_an_existing_runs_newest_once_its_job_has_ended(run, file):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(900, {"model": {"w": W + 1}}).wait()
        assert "live job" in ckpt("import", run, file, status=1).stderr
        checkpointer.finish(901, {"model": {"w": W + 2}})
    ckpt("import", run, file)
    assert [(entry["attempt"], entry["step"]) for entry in ckpt_json("ls", run)] == [
        (1, 900),
        (1, 901),
        (2, 0),
    ]
    assert json.loads((run / "run.json").read_text())["finished_at"] is None
    with ckptd.Checkpointer(run) as checkpointer:
        assert torch.equal(checkpointer.restore().state["model"]["w"], W)


@pytest.mark.parametrize("before", ["nothing", "a folder", "a run"])
def test_a_failure_half_way_imports_nothing(run, file, before):
    if before == "a run":
        ckpt("import", run, file)
    elif before == "a folder":
        (run / "checkpoints").mkdir(parents=True)
        (run / "checkpoints" / "mine.pt").touch()
    files = {
        path for path in run.rglob("*") if "attempts" not in path.parts[len(run.parts) :] or before != "a run"
    }
    save_file({"w": noise(torch.int8, 5_000_000)}, file)
    full = subprocess.run(
        [BIN / "ckpt", "import", run, file],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21)),
        capture_output=True,
        text=True,
    )
    assert (full.returncode, "too large" in full.stderr) == (1, True)
    assert run.exists() == (before != "nothing")
    added = set(run.rglob("*")) - files
    assert all(before == "a run" and path.relative_to(run).parts[0] == "attempts" for path in added)
    assert all(path.exists() for path in files)
    ckpt("import", run, file)


def test_the_place_in_the_state_and_ties_can_be_chosen(run, file):
    save_file(
        {"w": W, "copy": W.clone(), "a/b": B}, file, metadata={"head": "w", "format": "w", "author": "me"}
    )
    ckptd.import_checkpoint(run, file, under="nets/teacher", ties={"again": "w", "copy": "w"})
    net = ckptd.load(run).state["nets"]["teacher"]
    assert_same_tensors(net, {"w": W, "head": W, "again": W, "copy": W, "a": {"b": B}})
    assert net["w"] is net["head"] is net["again"] is net["copy"]
    for tie, message in [("x=nope", "NEW=OLD"), ("x", "NEW=OLD"), ("a/b=w", "different values")]:
        assert message in refusal(run.with_name("other"), file, "--tie", tie)


def test_a_name_stays_whole_where_another_is_in_its_way(run, file):
    tensors = {"a": W, "a/b": B, "/c": B + 1}
    save_file(tensors, file)
    assert_imports(run, file, tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_is_read_as_editors_save_it(run, shards, ranks, encoding):
    for path in (shards / INDEX, ranks / "metadata.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False).replace("\n", "\r\n")
        path.write_bytes(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding))
        assert_imports(run, path.parent)
        assert_imports(run, path)


def test_shards_may_be_links_as_in_the_hubs_cache(run, shards, tmp_path):
    for number, path in enumerate(list(shards.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_imports(run, shards)


def raw(header, data=bytes(8)):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(begin=0, end=8, **changes):
    return {"dtype": "F32", "shape": [(end - begin) // 4], "data_offsets": [begin, end]} | changes


BAD_FILES = [
    (b"", "has only 0 bytes"),
    (raw({"w": entry()})[:20], "its header alone"),
    (raw({"w": entry()})[:-3], '3 bytes are missing, from tensor "w"'),
    (raw({"w": entry()}) + b"x", "1 bytes after its last tensor"),
    (b"<!DOCTYPE html><html>", "not a safetensors file"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"PK\x03\x04" + bytes(100), "ckptd.import_checkpoint"),
    (raw('{"w": '), "not valid JSON"),
    (raw("[" * 100_000), "nested too deeply"),
    (raw([]), "must be an object"),
    (raw({}, b""), "holds no tensors"),
    (raw(f'{{"w": {json.dumps(entry(0, 4))}, "w": {json.dumps(entry(4, 8))}}}'), '"w" twice'),
    (raw({"w": {"dtype": "F32"}}), 'has no "shape"'),
    (raw({"w": entry(dtype="F6_E2M3")}), "does not know"),
    (raw({"w": entry(dtype="F4", shape=[16, 1])}), "whole byte"),
    (raw({"w": entry(shape=[3])}), "takes 12 bytes"),
    (raw({"w": entry(shape=[-2, -1])}), "whole number"),
    (raw({"w": entry(shape=[2**62, 4])}), "over the limit"),
    (raw({"w": entry(data_offsets=[8, 0])}), "not a start and an end"),
    (raw({"w": entry(), "v": entry(4, 8)}), '"v" overlaps'),
    (raw({"w": entry(4, 8)}), "leaves a gap"),
    (raw({"w": entry(), "__metadata__": {"n": 1}}), "must be a string"),
    (raw({"w" * 5000: entry()}), "key longer than"),
    (raw({"w/" * 200: entry()}), "levels deep"),
]


@pytest.mark.parametrize(("content", "fault"), BAD_FILES, ids=[fault for _, fault in BAD_FILES])
def test_a_bad_file_is_named_with_its_fault(run, file, content, fault):
    file.write_bytes(content)
    error = refusal(run, file)
    assert fault in error
    assert file.name in error


@pytest.mark.parametrize(
    "name", ["../weights.safetensors", "sub/../../weights.safetensors", "ABSOLUTE", "", "a\0"]
)
def test_an_index_cannot_name_a_file_outside_its_folder(run, shards, file, name):
    name = str(file) if name == "ABSOLUTE" else name
    (shards / "sub").mkdir()
    edit_json(shards / INDEX, lambda index: index["weight_map"].update(w=name, b=name))
    assert "not a file within its folder" in refusal(run, shards)


SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda d: (d / SECOND).unlink(), f'{SECOND}" is missing'),
        (lambda d: (d / INDEX).unlink(), f'{INDEX}" is missing'),
        (lambda d: os.truncate(d / SECOND, 70), f'{SECOND}": it is truncated'),
        (lambda d: os.truncate(d / INDEX, 70), f'{INDEX}": it is not valid JSON'),
        (lambda d: ((d / SECOND).unlink(), os.mkfifo(d / SECOND)), "not a regular file"),
        (lambda d: (d / INDEX).write_text("{}"), 'has no "weight_map"'),
        (lambda d: save_file({"b": B, "w": W}, d / SECOND), "does not list for that file"),
        (lambda d: edit_json(d / INDEX, lambda i: i["weight_map"].update(x=SECOND)), "which lacks it"),
        (lambda d: save_file({"w": W}, d / "model.safetensors"), "several sets of weights"),
    ],
)
def test_shards_must_agree_with_their_index(run, shards, spoil, fault):
    spoil(shards)
    assert fault in refusal(run, shards)


def change_spec(folder, **changes):
    edit_json(folder / "metadata.json", lambda specs: specs["tensor_specs"]["b"].update(changes))


def change_rank(folder, **tensors):
    save_file({"w": W[:, 1:].contiguous()} | tensors, folder / "rank_2.safetensors")


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda d: (d / "rank_1.safetensors").unlink(), 'rank_1.safetensors" is missing'),
        (lambda d: (d / "metadata.json").unlink(), 'metadata.json" is missing'),
        (lambda d: change_spec(d, shard_sizes=[0, 2, 2]), "do not add up to 3"),
        (lambda d: change_spec(d, shard_sizes=[2**63 - 1, 2**63 - 1, 5]), "do not add up to 3"),
        (lambda d: change_spec(d, shard_sizes=[2, 1]), "2 shard_sizes for 3 ranks"),
        (lambda d: change_spec(d, shard_dim=1), "has shard_dim 1"),
        (lambda d: change_spec(d, shard_dim="0"), "whole number"),
        (lambda d: change_spec(d, shard_sizes=[0, 1, 2]), 'rank_1.safetensors": tensor "b" is float32'),
        (lambda d: change_rank(d), 'rank_2.safetensors": it lacks tensor "b"'),
        (lambda d: change_rank(d, b=B[2:].double()), 'rank_2.safetensors": tensor "b" is float64'),
        (lambda d: edit_json(d / "metadata.json", lambda m: m.update(num_ranks=0)), "num_ranks must be"),
        (lambda d: edit_json(d / "metadata.json", lambda m: m["tensor_specs"].pop("b")), "no spec for"),
    ],
)
def test_ranks_must_agree_with_their_metadata(run, ranks, spoil, fault):
    spoil(ranks)
    assert fault in refusal(run, ranks)


def test_flattened_parameters_and_absent_empty_shards_are_taken(run, ranks):
    save_file({"w": W[:, :1].contiguous()}, ranks / "rank_0.safetensors")
    change_rank(ranks, b=B[2:].reshape(1, 1))
    ckpt("import", run, ranks)
    assert_same(ckptd.load(run).state, {"model": {"w": W, "b": B}})


def test_mistaken_paths_get_their_cure(run, file, shards, tmp_path):
    assert "is missing" in refusal(run, tmp_path / "nowhere")
    assert "one file of several" in ckpt("import", run, shards / SECOND).stdout
    assert "Give the run first" in ckpt("import", shards, run, status=1).stderr
    assert "Give the run first" in ckpt("import", file, shards, status=1).stderr
