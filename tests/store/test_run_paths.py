"""A part of a run, or a copy of one, is never taken for a new run."""

import shutil

import ckptd
import pytest
from programs import ckpt
from stored_run import FIXTURE
from trainers import FIXTURES, assert_holds, persist_steps

CHECKPOINT = "checkpoints/0002-000000003"
PLACES = {
    f"run/{CHECKPOINT}": "a checkpoint of the run .* ask for step 3",
    f"run/{CHECKPOINT}/metadata.json": "a part of a checkpoint of the run",
    f"run/{CHECKPOINT}/_ckptd": "a part of a checkpoint of the run",
    "run/checkpoints/0001-000000099": "a checkpoint of the run",
    "link": "a checkpoint of the run",
    "run/checkpoints": "within the run",
    "run/checkpoints/best": "within the run",
    "run/packs": "within the run",
    "run/marks": "within the run",
    "run/run.json": "within the run",
    "best": "a copy of one checkpoint's directory",
    "best/rank-1.manifest": "a part of a copy of one checkpoint's directory",
    "no-packs": "lacks packs/",
    "no-packs/checkpoints": "holds a copy of the checkpoint",
    "only-packs": "a copy of a run's packs",
    "only-packs/packs": "a copy of a run's packs",
    "trainer/checkpoint-4": "a Trainer's folder.*trainer/_ckptd",
}


@pytest.fixture
def places(tmp_path):
    root = tmp_path / "places"
    shutil.copytree(FIXTURE, root / "run")
    shutil.copytree(FIXTURE / CHECKPOINT, root / "best")
    shutil.copytree(FIXTURE / "checkpoints", root / "no-packs/checkpoints")
    shutil.copytree(FIXTURE / "packs", root / "only-packs/packs")
    shutil.copytree(FIXTURES / "adapters-1/transformers", root / "trainer")
    (root / "link").symlink_to(root / "run" / CHECKPOINT)
    before = set(root.rglob("*"))
    yield root
    assert set(root.rglob("*")) == before


def test_the_library_says_what_the_place_is_and_writes_nothing(places):
    for place, said in PLACES.items():
        for opener in (ckptd.Checkpointer, ckptd.load, lambda path: ckptd.RunHistory(path).history()):
            with pytest.raises(ckptd.Error, match=said):
                opener(places / place)


def test_so_does_every_verb(places, tmp_path):
    verbs = [
        "ls",
        "show",
        "diff 1 2",
        "verify",
        "report",
        "prune",
        "pin 3",
        "unpin 3",
        "rm 3",
        "runs",
        "persist",
        "push",
    ]
    verbs += ["pull", *(f"{verb} {tmp_path / 'other'}" for verb in ("export", "cp"))]
    ckpt("export", FIXTURE, tmp_path / "w.safetensors")
    for verb, *rest in map(str.split, [*verbs, f"import {tmp_path / 'w.safetensors'}"]):
        for place in (f"run/{CHECKPOINT}", "best"):
            assert "is not a run, but a " in ckpt(verb, places / place, *rest, status=1).stderr


def test_a_run_may_lie_beside_or_within_another(run, tmp_path):
    (tmp_path / "other-tool/checkpoints").mkdir(parents=True)
    (tmp_path / "other-tool/run.json").write_text("{}")
    persist_steps(run, [1])
    for place in (run / "ema", tmp_path / "other-tool/checkpoints"):
        persist_steps(place, [2])
        assert_holds(ckptd.load(place), 2)
    shutil.copytree(run / "ema", run / "checkpoints/ema")
    assert_holds(ckptd.load(run / "checkpoints/ema"), 2)
