"""`ckpt export`, as safetensors and transformers read it."""

import fcntl
import json
import os
import resource
import signal
import subprocess

import ckptd
import pytest
import torch
from exchanges import assert_same_tensors, contents, every_dtype, header_of, logits, noise, tiny_gpt2
from programs import BIN, ckpt, ckpt_json, wait_until
from safetensors.torch import load_file, load_model
from trees import assert_same, store


@pytest.mark.parametrize("shard_size", [None, "40KB"])
def test_an_exported_gpt2_loads_with_from_pretrained_and_gives_the_same_logits(run, out, shard_size):
    from transformers import AutoModelForCausalLM

    model = tiny_gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    logits(model).sum().backward()
    optimizer.step()
    store(run, {"model": model, "optimizer": optimizer, "rng": ckptd.Rng()})

    files = ckptd.export_checkpoint(run, out, config=model.config, max_shard_size=shard_size)
    assert sorted(files) == sorted(out.iterdir())
    assert (out / "model.safetensors.index.json" in files) == (shard_size is not None)
    loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(logits(loaded), logits(model))

    names = [name for path in out.glob("*.safetensors") for name in load_file(path)]
    model.save_pretrained(out.parent / "theirs")
    assert sorted(names) == sorted(load_file(out.parent / "theirs" / "model.safetensors"))


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_what_save_pretrained_wrote_restores_into_a_tied_model(run, out, shard_size):
    model, other = tiny_gpt2(), tiny_gpt2()
    model.save_pretrained(out, max_shard_size=shard_size)
    assert ckpt_json("import", run, out)["tied"] == {"model/lm_head.weight": "model/transformer.wte.weight"}
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore({"model": other}).step == 0
    assert torch.equal(logits(other), logits(model))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_shape_keeps_its_bits(run, file, tmp_path):
    tensors = every_dtype() | {
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        'ü "quoted"\n': torch.ones(1),
        "transposed": noise(torch.int16, 7, 5).T,
        "channels_last": noise(torch.float32, 2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    store(run, {"model": tensors})
    report = ckpt_json("export", run, file, "--keys", "model")
    assert len(report["notes"]) == 2
    pairs = {name: torch.view_as_real(tensors[name]) for name in ("complex32", "complex128")}
    assert_same_tensors(load_file(file), tensors | pairs)
    for name, entry in header_of(file).items():
        assert name == "__metadata__" or entry["data_offsets"][0] % (tensors | pairs)[name].itemsize == 0

    ckpt("import", tmp_path / "back", file)
    assert_same(ckptd.load(tmp_path / "back").state, {"model": tensors})


def test_tensors_larger_than_the_buffer_are_exported_whole_and_split(run, out, file, tmp_path):
    tensors = {"wide": noise(torch.int32, 2, 4_400_001), "transposed": noise(torch.int64, 1500, 1501).T}
    store(run, tensors)
    ckpt("export", run, file)
    assert_same_tensors(load_file(file), tensors)
    ckpt("export", run, out, "--ranks", 3, "--shard-dim", 1)
    ranks = [load_file(out / f"rank_{rank}.safetensors") for rank in range(3)]
    assert_same({name: torch.cat([rank[name] for rank in ranks], 1) for name in tensors}, tensors)
    ckpt("import", tmp_path / "back", out, "--under", "/")
    assert_same(ckptd.load(tmp_path / "back").state, tensors)


def test_ranks_get_uneven_and_empty_shards(run, out, tmp_path):
    weight = noise(torch.float32, 10, 4)
    tensors = {
        "w": weight,
        "tied": weight,
        "few": torch.ones(2),
        "none": torch.ones(0, 2),
        "n": torch.tensor(7.0),
    }
    store(run, {"model": tensors})
    assert "scalars cannot be split" in ckpt("export", run, out, "--keys", "model", "--ranks", 3).stdout
    spec = {"full_shape": [10, 4], "shard_dim": 0, "shard_sizes": [4, 3, 3]}
    assert json.loads((out / "metadata.json").read_text()) == {
        "num_ranks": 3,
        "tensor_specs": {
            "w": spec,
            "tied": spec,
            "few": {"full_shape": [2], "shard_dim": 0, "shard_sizes": [1, 1, 0]},
            "none": {"full_shape": [0, 2], "shard_dim": 0, "shard_sizes": [0, 0, 0]},
        },
    }
    last = tensors | {"w": weight[7:], "tied": weight[7:], "few": torch.ones(0)}
    assert_same_tensors(load_file(out / "rank_2.safetensors"), last)
    ckpt("import", tmp_path / "back", out)
    assert_same(ckptd.load(tmp_path / "back").state, {"model": tensors})


@pytest.mark.parametrize("dim", [0, 1])
def test_every_dtype_survives_a_split_over_ranks(run, out, tmp_path, dim):
    tensors = every_dtype()
    store(run, tensors)
    assert "all float32" in ckpt("export", run, out, "--ranks", 4, "--shard-dim", dim).stdout
    ckpt("import", tmp_path / "back", out)
    assert_same(ckptd.load(tmp_path / "back").state, {"model": tensors})


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ([], ["model/a.w", "model/a.b", "model/ab.w", "ema/layers/0", "count"]),
        (["model/"], ["a.w", "a.b", "ab.w"]),
        (["model/a"], ["a.w", "a.b"]),
        (["model/a.w", "model/ab"], ["a.w", "ab.w"]),
        (["model/a.w"], ["a.w"]),
        (["ema"], ["layers/0"]),
        (["ema", "count"], ["ema/layers/0", "count"]),
    ],
)
def test_names_are_paths_below_what_holds_all_the_keys(run, file, keys, names):
    model = {name: torch.rand(2) for name in ("a.w", "a.b", "ab.w")}
    store(run, {"model": model, "ema": {"layers": [torch.rand(2)]}, "count": torch.rand(2)})
    ckptd.export_checkpoint(run, file, keys=keys or None)
    assert list(header_of(file)) == ["__metadata__", *names]


def test_a_whole_state_comes_back_with_its_levels(run, file, tmp_path):
    state = {"model": {"a.w": torch.rand(2)}, "ema": {"a.w": torch.rand(2)}, "count": torch.tensor(3)}
    store(run, state)
    ckpt("export", run, file)
    ckpt("import", tmp_path / "back", file)
    assert_same(ckptd.load(tmp_path / "back").state, state)


def test_a_folder_has_the_names_of_the_unwrapped_model(run, out):
    names = ["module._orig_mod.h.0._checkpoint_wrapped_module.w", "module._orig_mod.module.not_orig_mod.w"]
    store(run, {"net": {name: torch.rand(2) for name in names}, "optimizer": {"m": torch.rand(2)}})
    assert "--keys: net, optimizer" in ckpt("export", run, out, status=1).stderr
    assert "needs a config.json" in ckpt("export", run, out, "--keys", "net").stdout
    assert sorted(load_file(out / "model.safetensors")) == ["h.0.w", "module.not_orig_mod.w"]


def test_tied_weights_are_written_once_unless_untied(run, file):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    store(run, {"model": model})
    assert ckpt_json("export", run, file, "--keys", "model")["tied"] == {"1.weight": "0.weight"}
    assert list(load_file(file)) == ["0.weight"]
    load_model(other, file)
    assert torch.equal(other[1].weight, model[1].weight)
    ckpt("export", run, file, "--keys", "model", "--untie", "--overwrite")
    assert_same_tensors(load_file(file), dict(model.state_dict()))


def test_what_the_format_cannot_hold_is_listed(run, file):
    state = {
        "w": torch.ones(2),
        "scheduler": {"epoch": 3, "rates": [0.1, 0.2]},
        "mixed": {"t": torch.ones(1), "name": "x"},
        "blob": bytes(5000),
        "sparse": torch.eye(2).to_sparse(),
    }
    store(run, state)
    left_out = {item["path"]: item["what"] for item in ckpt_json("export", run, file)["left_out"]}
    assert left_out == {
        "scheduler": "a dict",
        "mixed/name": "a string",
        "blob": "bytes",
        "sparse": "torch.sparse_coo",
    }
    assert sorted(load_file(file)) == ["mixed/t", "w"]
    assert "left out: scheduler" in ckpt("export", run, file, "--overwrite").stdout
    with pytest.warns(UserWarning, match="left out: scheduler .*, sparse"):
        ckptd.export_checkpoint(run, file, overwrite=True)


def test_a_step_can_be_chosen_beside_a_live_job(run, file):
    with ckptd.Checkpointer(run) as checkpointer:
        infos = [
            checkpointer.save(step, {"w": torch.tensor(step)}, metrics={"loss": loss}, persist=True).wait()
            for step, loss in [(1, 3.0), (2, 1.0), (3, 2.0)]
        ]
        for choice, step in [(None, 3), (1, 1), ("best", 2), (infos[0], 1)]:
            ckptd.export_checkpoint(run, file, step=choice, overwrite=True)
            assert load_file(file)["w"] == step


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.safetensors --step 9", 'no checkpoint "9"'),
        ("x.safetensors --keys modle", 'nothing at "modle"'),
        ("x.safetensors --keys lr", "no tensor to export"),
        ("x.safetensors --keys twins", 'would both be called "1"'),
        ("x.safetensors --keys reserved", "cannot have a tensor called"),
        ("x.safetensors --keys undecodable", "cannot have a tensor called"),
        ("x.safetensors --keys model --ranks 2", "for a ferrotorch folder"),
        ("x --ranks 2 --max-shard-size 1GB", "for a huggingface folder"),
        ("x --from-rank 1", "number of ranks, 1"),
        ("x --config nowhere.json", 'nowhere.json" is missing'),
        ("x.pt", "writes no .pt files"),
    ],
)
def test_a_bad_request_writes_nothing(run, out, arguments, message):
    one = torch.ones(1)
    odd = {"twins": {1: one, "1": one + 1}, "reserved": {"__metadata__": one}, "undecodable": {"\udcff": one}}
    store(run, {"model": {"w": one}, "lr": 0.1} | odd)
    name, *options = arguments.split()
    assert message in ckpt("export", run, out / name, *options, status=1).stderr
    assert not out.parent.exists()


def test_an_older_export_is_replaced_only_on_request_and_other_files_stay(run, out, tmp_path):
    store(run, {"model": {name: torch.rand(100) for name in "abc"}})
    out.mkdir(parents=True)
    (out / "tokenizer.json").write_text("{}")
    config = tmp_path / "settings.json"
    config.write_bytes(b'\xef\xbb\xbf{\r\n"limit": Infinity\r\n}')
    ckpt("export", run, out, "--max-shard-size", "800B", "--config", config)
    assert json.loads((out / "config.json").read_text()) == {"limit": float("inf")}
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 1200},
        "weight_map": {
            name: f"model-0000{n}-of-00002.safetensors" for name, n in zip("abc", "112", strict=True)
        },
    }
    before = contents(out)
    assert "--overwrite" in ckpt("export", run, out, status=1).stderr
    assert contents(out) == before
    ckpt("export", run, out, "--overwrite", "--config", out / "config.json")
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]

    assert "is a file" in ckpt("export", run, out / "config.json", "--format", "huggingface", status=1).stderr
    own = ckptd.RunHistory(run).latest().path
    assert "own folder" in ckpt("export", run, own, "--ranks", 2, "--overwrite", status=1).stderr


def test_a_failure_half_way_keeps_the_older_export(run, out):
    store(run, {"model": {"small": torch.rand(10), "large": torch.rand(100_000)}})
    options = ["--max-shard-size", "1KB", "--overwrite"]
    ckpt("export", run, out, "--max-shard-size", "1GB")
    before = contents(out)
    full = subprocess.run(
        [BIN / "ckpt", "export", run, out, *options],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 1
    assert "model-00002-of-00002.safetensors" in full.stderr
    assert contents(out) == before

    (pack,) = (run / "packs").iterdir()
    pack.write_bytes(bytes(pack.stat().st_size))
    assert pack.name in ckpt("export", run, out, *options, status=1).stderr
    assert contents(out) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_export_that_is_stopped_leaves_no_weights(run, out, number):
    store(run, {"w": torch.rand(10)})
    hidden = out / ".metadata.json.partial"
    with subprocess.Popen([BIN / "ckpt", "export", run, out, "--ranks", "60000"]) as process:
        wait_until(lambda: (hidden / "0").exists())
        process.send_signal(number)
    assert process.returncode != 0
    assert os.listdir(out) == [hidden.name] if number == signal.SIGKILL else not out.parent.exists()
    ckpt("export", run, out, "--ranks", 1)
    assert sorted(os.listdir(out)) == ["metadata.json", "rank_0.safetensors"]


def test_two_exports_do_not_write_to_one_place(run, file):
    store(run, {"w": torch.rand(10)})
    hidden = file.with_name(f".{file.name}.partial")
    hidden.mkdir(parents=True)
    lock = os.open(hidden, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "another export" in ckpt("export", run, file, status=1).stderr
    assert hidden.exists()
    os.close(lock)
