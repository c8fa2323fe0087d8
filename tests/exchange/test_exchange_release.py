"""`ckpt export --dtype` and `--average`, against PyTorch's own arithmetic."""

import json
import math
import subprocess

import ckptd
import numpy as np
import pytest
import torch
from exchanges import assert_same_tensors, every_dtype, logits, noise, tiny_gpt2
from programs import BIN, ckpt, ckpt_json, wait_until
from safetensors.torch import load_file
from trees import store

FLOATS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
KEEP_ALL = {"retention": {"keep_last": 100}, "policy": {"health": False}}


def save_all(run, states, config=KEEP_ALL, **options):
    """`states` are by step. Unless `fresh`, they follow the run's newest."""
    with ckptd.Checkpointer(run, config=config, **options) as checkpointer:
        if not options:
            checkpointer.restore()
        for step, state in states.items():
            checkpointer.save(step, state, persist=True).wait()


def numbered(*steps, offset=0):
    return {step: {"w": torch.tensor(float(step + offset))} for step in steps}


def mean_of(tensors):
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    return sum((each.to(wide) for each in tensors[1:]), tensors[0].to(wide)) / len(tensors)


def without_nan_payloads(tensors):
    return {name: torch.where(each.isnan(), math.nan, each) for name, each in tensors.items()}


def hard_floats():
    """Every 16-bit number, the numbers half-way between two of them, and those just beside each."""
    torch.manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    tensors = {"float16": patterns.view(torch.float16), "bfloat16": patterns.view(torch.bfloat16)}
    ordered = [each[each.isfinite()].double().sort().values for each in tensors.values()]
    ties = torch.cat([*((each[1:] + each[:-1]) / 2 for each in ordered), torch.tensor([65520.0, -65520.0])])
    for name in ("float32", "float64"):
        exact = ties.to(FLOATS[name])
        beside = [exact.nextafter(torch.full_like(exact, end)) for end in (-math.inf, math.inf)]
        tensors[name] = torch.cat([exact, *beside, noise(FLOATS[name], 10_000)])
    return tensors


def test_a_cast_gives_the_bits_that_pytorch_does(run, file):
    tensors = hard_floats()
    store(run, tensors)
    for name, dtype in FLOATS.items():
        report = ckpt_json("export", run, file, "--dtype", name, "--overwrite")
        cast = {key: each.to(dtype) for key, each in tensors.items()}
        assert_same_tensors(without_nan_payloads(load_file(file)), without_nan_payloads(cast))
        assert report["bytes"] == sum(each.nbytes for each in cast.values())
        lost = sum(int((cast[key].isinf() & each.isfinite()).sum()) for key, each in tensors.items())
        notes = [note for note in report["notes"] if "infinite" in note]
        assert notes == [f"{lost} numbers were too large for {name}, and became infinite"] * (lost > 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float16, np.float16, np.dtype("float16"), "float16"])
def test_a_cast_leaves_other_dtypes_and_ties_alone(run, file, dtype):
    others = {
        name: each for name, each in every_dtype().items() if name not in (*FLOATS, "complex32", "complex128")
    }
    weight = torch.rand(7, 5).T
    store(run, others | {"w": weight, "tied": weight, "empty": torch.empty(0, 2)})
    with pytest.warns(UserWarning, match='neither cast nor averaged: "float8_e4m3fn" and 5 more'):
        ckptd.export_checkpoint(run, file, dtype=dtype)
    assert_same_tensors(load_file(file), others | {"w": weight.half(), "empty": torch.empty(0, 2).half()})


def test_a_mean_in_bfloat16_loads_with_from_pretrained_as_that(run, out):
    from transformers import AutoModelForCausalLM

    model = tiny_gpt2(dtype="float32")
    states = {step: {"model": tiny_gpt2().state_dict()} for step in (1, 2, 3)}
    save_all(run, states)
    ckptd.export_checkpoint(
        run, out, config=model.config, average=3, dtype=torch.bfloat16, max_shard_size="40KB"
    )
    model.bfloat16().load_state_dict(
        {name: mean_of([each["model"][name] for each in states.values()]) for name in model.state_dict()}
    )
    loaded, report = AutoModelForCausalLM.from_pretrained(out, dtype="auto", output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == torch.bfloat16
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"dtype": "float16"}),
        ({"dtype": None, "limit": math.inf}, {"dtype": "float16", "limit": math.inf}),
        (
            {"text": {"torch_dtype": "float32"}, "cache": {"dtype": "int8"}, "torch_dtype": "bfloat16"},
            {"text": {"torch_dtype": "float16"}, "cache": {"dtype": "int8"}, "torch_dtype": "float16"},
        ),
        (
            {'"dtype': "float32", "note": '{"dtype": "float32"}\\', "names": ["dtype", "float32"]},
            {'"dtype': "float32", "note": '{"dtype": "float32"}\\', "names": ["dtype", "float32"]}
            | {"dtype": "float16"},
        ),
    ],
)
def test_the_config_names_the_new_dtype_and_keeps_all_else(run, out, before, after):
    store(run, {"model": {"w": torch.ones(1)}})
    ckptd.export_checkpoint(run, out, config=before, dtype="float16")
    assert json.loads((out / "config.json").read_text()) == after


def test_a_config_that_was_there_is_changed_only_on_request(run, out):
    store(run, {"model": {"w": torch.ones(1)}})
    out.mkdir(parents=True)
    (out / "config.json").write_text('{"dtype": "float32"}')
    assert "does not say float16" in ckpt("export", run, out, "--dtype", "float16").stdout
    assert (out / "config.json").read_text() == '{"dtype": "float32"}'
    assert ckpt_json("export", run, out, "--dtype", "float16", "--overwrite")["notes"] == []
    assert (out / "config.json").read_text() == '{"dtype": "float16"}'


def test_floats_are_averaged_in_double_precision_and_other_tensors_are_the_newest(run, file):
    torch.manual_seed(0)
    frozen = torch.randn(100, dtype=torch.float64)
    states = {
        step: {name: torch.randn(9, 11).to(dtype) for name, dtype in FLOATS.items()}
        | {
            "cancelling": torch.tensor([cancelling, -0.0]),
            "near_the_limit": torch.tensor([60000.0 + 32 * step], dtype=torch.float16),
            "complex": torch.randn(5, dtype=torch.complex64),
            "frozen": frozen,
            "count": torch.tensor(step),
            "mask": torch.tensor(step == 4),
        }
        for step, cancelling in enumerate([7.0, 1e10, 1.0, -1e10, 5.0], 1)
    }
    save_all(run, states)
    assert (
        "exported the mean of steps 2, 3, 4," in ckpt("export", run, file, "--average", 3, "--step", 4).stdout
    )
    means = {
        name: mean_of([states[step][name] for step in (2, 3, 4)]).to(each.dtype)
        for name, each in states[4].items()
        if name not in ("frozen", "count", "mask")
    }
    assert means["cancelling"][0] == 1 / 3
    assert_same_tensors(load_file(file), states[4] | means)


def test_the_memory_of_a_mean_does_not_grow_with_the_checkpoints_or_their_size(run, file, tmp_path):
    def peak_bytes(source, count):
        command = [
            BIN / "ckpt",
            "export",
            source,
            file,
            "--overwrite",
            "--dtype=bfloat16",
            f"--average={count}",
        ]
        measure = ["/usr/bin/time", "--format=%M", *command]
        return 1024 * int(subprocess.run(measure, capture_output=True, text=True, check=True).stderr)

    def ramps(size, *steps):
        return {step: {"w": (torch.arange(size) % 251 * float(step)).reshape(3, -1)} for step in steps}

    small, large = ramps(3 << 21, 1, 2), ramps(9 << 21, 1, 2, 3)
    save_all(tmp_path / "small", small)
    save_all(run, large)
    assert peak_bytes(tmp_path / "small", 2) + large[1]["w"].nbytes > peak_bytes(run, 3)
    assert torch.equal(load_file(file)["w"], large[2]["w"].bfloat16())


def averaged_steps(run, file, *options):
    names = ckpt_json("export", run, file, "--overwrite", *options)["checkpoints"]
    return [tuple(map(int, name.split("-")[:2])) for name in names]


def test_a_mean_follows_the_history_that_led_to_the_step(run, file, tmp_path):
    save_all(run, numbered(10, 20, 30, 40))
    with ckptd.Checkpointer(run, config=KEEP_ALL) as checkpointer:
        checkpointer.restore(step=20)
        for step in (35, 35, 45):
            checkpointer.save(step, {"w": torch.tensor(float(step))}, persist=True).wait()
    save_all(run, numbered(50))

    assert averaged_steps(run, file, "--average", 5) == [(1, 10), (1, 20), (2, 35), (2, 45), (3, 50)]
    assert load_file(file)["w"] == 32
    assert averaged_steps(run, file, "--average", 2, "--step", 40) == [(1, 30), (1, 40)]
    error = ckpt("export", run, file, "--average", 6, status=1).stderr
    assert "up to step 50 the run has 5, besides 3 that step 50 does not descend from" in error

    ckpt("cp", run, tmp_path / "copy", *(f"--step={step}" for step in (20, 40, 35, 50)))
    assert averaged_steps(tmp_path / "copy", file, "--average", 3) == [(1, 20), (2, 35), (3, 50)]

    save_all(run, numbered(60), fresh=True)
    assert "(attempt 4 resumed nothing)" in ckpt("export", run, file, "--average", 2, status=1).stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mean_passes_over_the_step_that_caused_a_spike_and_what_a_rollback_left(run, file):
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 100}}) as checkpointer:
        for step, state in numbered(*range(1, 21)).items():
            checkpointer.save(step, state, metrics={"loss": 99.0 if step == 20 else 1.0}, persist=True).wait()
        assert averaged_steps(run, file, "--average", 3) == [(1, 16), (1, 17), (1, 18)]
        checkpointer.save(21, state, metrics={"loss": 1.0}, persist=True).wait()
        assert averaged_steps(run, file, "--average", 2) == [(1, 18), (1, 21)]
        assert checkpointer.rollback(state).step == 18
    assert averaged_steps(run, file, "--average", 2, "--step", 21) == [(1, 17), (1, 18)]


def test_a_mean_goes_across_a_kill_and_passes_over_temporary_and_unhealthy_checkpoints(
    run, file, start_trainer
):
    script = """
        checkpointer = ckptd.Checkpointer(run, config={"policy": {"health": False}})
        first = resumed.step + 1 if (resumed := checkpointer.restore()) else 1
        for step in range(first, first + 3):
            weight = np.array(np.nan if step == 2 else step, dtype="f4")
            save = checkpointer.save(step, {"w": weight}, persist=step % 3 > 0)
            if step % 3:
                save.wait()
        os.kill(os.getpid(), 9)
    """
    for last in (3, 6):
        start_trainer(script).process.wait()
        wait_until(lambda last=last: ckptd.RunHistory(run).latest().step == last)
    report = ckpt_json("export", run, file, "--average", 3)
    assert load_file(file)["w"] == 10 / 3
    assert report["step"] == 5
    assert any("1 unhealthy (step 2)" in note and "temporary" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("earlier", "message"),
    [
        ({"w": torch.ones(3)}, '"model/w" was float32 (3) and became float32 (2)'),
        ({"w": torch.ones(2).half()}, '"model/w" was float16 (2) and became float32 (2)'),
        ({"v": torch.ones(2)}, 'only the latter has "model/w"'),
        ({"w": torch.ones(2), "v": torch.ones(2)}, 'only the former has "v"'),
        ({"w": 1}, "in the former, there is no tensor"),
    ],
)
def test_checkpoints_with_different_tensors_are_not_averaged(run, out, earlier, message):
    save_all(run, {1: {"model": earlier}, 2: {"model": {"w": torch.ones(2)}}})
    error = ckpt("export", run, out, "--average", 2, status=1).stderr
    assert f"cannot average steps 1 and 2: {message}" in error
    assert not out.parent.exists()


def test_a_mean_is_refused_when_a_record_is_damaged_or_the_options_are_wrong(run, file):
    save_all(run, numbered(1, 2, 3))
    (ckptd.RunHistory(run).history()[0].path / "metadata.json").write_text("{}")
    assert "metadata.json" in ckpt("export", run, file, "--average", 3, status=1).stderr
    for options, name in [({"average": 0}, "average"), ({"dtype": torch.int8}, "int8")]:
        with pytest.raises(ckptd.Error, match=name):
            ckptd.export_checkpoint(run, file, **options)
    assert not file.exists()
    assert averaged_steps(run, file, "--average", 2) == [(1, 2), (1, 3)]
