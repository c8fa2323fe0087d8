"""Collections and suites of trainers, as sweeps use them."""

import dataclasses

import ckptd
import pytest
from programs import ckpt_json
from trainers import assert_holds, state_at


@dataclasses.dataclass
class Job:
    run_id: str
    settings: dict | None = None
    fails_at: int | None = None
    trained: list = dataclasses.field(default_factory=list)
    unloaded: int = 0

    def train(self, use_cache, directory):
        with ckptd.Checkpointer(directory, settings=self.settings, fresh=not use_cache) as checkpointer:
            resumed = checkpointer.restore() if use_cache else None
            for step in range(resumed.step + 1 if resumed else 1, 4):
                if step == self.fails_at:
                    raise FloatingPointError
                self.trained.append(step)
                checkpointer.save(step, state_at(step))
            return checkpointer.finish(3, state_at(3))

    def unload_model(self):
        self.unloaded += 1


def test_a_collection_holds_its_trainers_by_id_in_order(run):
    b, a = Job("b"), Job("a")
    collection = ckptd.Collection(run, [b, a])
    assert (len(collection), list(collection), collection.keys()) == (2, ["b", "a"], ["b", "a"])
    assert (collection.values(), collection.items()) == ([b, a], [("b", b), ("a", a)])
    assert collection.get_trainer("a") is a
    with pytest.raises(ckptd.Error, match="'c'"):
        collection.get_trainer("c")


def test_merge_flattens_trainers_suites_and_collections(run):
    suite = ckptd.Suite("lr", [Job("low"), ckptd.Suite("high", ckptd.Collection(run, [Job("warm")]))])
    collection = ckptd.Collection(run).merge(Job("a"), suite, ckptd.Collection("elsewhere", [Job("b")]))
    assert collection.keys() == ["a", "lr/low", "lr/high/warm", "b"]
    collection.train()
    assert_holds(ckptd.load(run / "lr" / "high" / "warm"), 3)


def test_a_suite_made_from_a_generator_serves_two_collections(run):
    suite = ckptd.Suite("lr", (Job(name) for name in "ab"))
    assert [ckptd.Collection(run, suite).keys() for _ in range(2)] == [["lr/a", "lr/b"]] * 2


@pytest.mark.parametrize(
    ("item", "complaint"),
    [
        (Job("a"), 'two trainers have the run id "a"'),
        (Job(""), "empty"),
        (ckptd.Suite("", [Job("c")]), "empty"),
        (Job("../c"), "below the collection's"),
        (Job("/c"), '"/c"'),
        (Job(7), "7, not a string"),
        ("c", "cannot take a str"),
    ],
)
def test_a_bad_merge_is_named_and_adds_nothing(run, item, complaint):
    collection = ckptd.Collection(run, [Job("a")])
    with pytest.raises(ckptd.Error, match=complaint):
        collection.merge(Job("b"), item)
    assert collection.keys() == ["a"]


def test_train_skips_finished_runs_and_resumes_unfinished_ones(run):
    with pytest.raises(FloatingPointError):
        ckptd.Collection(run, [Job("a"), Job("b", fails_at=3), Job("c")]).train()
    jobs = [Job("a"), Job("b"), Job("c")]
    assert list(ckptd.Collection(run, jobs).train()) == ["b", "c"]
    assert [job.trained for job in jobs] == [[], [3], [1, 2, 3]]


def test_train_runs_again_under_other_settings_or_without_the_cache(run):
    ckptd.Collection(run, [Job("a", {"lr": 1}), Job("b", {"lr": 1})]).train()
    collection = ckptd.Collection(run, [Job("a", {"lr": 1}), Job("b", {"lr": 2})])
    with pytest.warns(UserWarning, match="settings differ"):
        assert list(collection.train()) == ["b"]
    assert collection.train() == {}
    assert list(collection.train(use_cache=False)) == ["a", "b"]
    assert collection.get_trainer("a").trained == [1, 2, 3]


@pytest.mark.parametrize("retain", [True, False])
def test_models_and_rings_are_let_go_only_when_asked(run, retain):
    job = Job("a")
    outputs = ckptd.Collection(run, [job], retain_models_in_memory=retain).train()
    assert job.unloaded == (0 if retain else 1)
    assert (ckpt_json("status")["memory_reserved"] > 0) == retain
    assert outputs["a"].state["step"] == 3
