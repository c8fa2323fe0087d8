"""Whose run a remote holds, what it keeps, how damage is mended, and `ckpt push` and `pull`."""

import os
import re
import subprocess
from pathlib import Path

import ckptd
import pytest
from buckets import CLIENT, SECRET, SMALL_PACKS, listed, lose_node, remote_status, wait_for_upload
from damage import FILES, flip
from monitoring import fetch
from programs import ckpt, ckpt_json, run_status, wait_until
from trainers import MIB, assert_holds, assert_same, noise, packs_of, persist_steps, state_at, steps_in


def push(run, bucket, *more, status=0):
    return ckpt_json("push", run, bucket.url, "--run-id", "job", *more, status=status)


def pull(run, bucket, *more, status=0):
    return ckpt_json("pull", run, bucket.url, "--run-id", "job", *more, status=status)


def copy_of(bucket, run, path):
    return bucket.files / path.relative_to(run)


def sharing(step):
    return {"frozen": noise(0, MIB), **state_at(step)}


def save_sharing(run, steps, **options):
    with ckptd.Checkpointer(run, fresh=True, **options) as checkpointer:
        losses = {step: {"loss": abs(step - 2)} for step in steps}
        return [
            checkpointer.save(step, sharing(step), metrics=losses[step], persist=True).wait()
            for step in steps
        ]


def test_the_remote_keeps_by_its_own_rules_and_removes_records_first(run, bucket):
    save_sharing(run, [1, 2, 3, 4], **bucket.options(SMALL_PACKS))
    ckpt("pin", run, 3)
    ckpt("push", run)
    lose_node(run)
    strangers = [
        bucket.files / name for name in ("notes", "packs/mine.pack", "checkpoints/0001-000000001/mine")
    ]
    leftovers = [bucket.files / "packs/0007-000000009.r0.00000000000000aa.0.pack"]
    leftovers += [
        bucket.files / "checkpoints/0007-000000009/rank-0.manifest",
        Path(f"{leftovers[0]}.1f.partial"),
    ]
    for path in strangers + leftovers:
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")

    options = bucket.options(SMALL_PACKS, keep_last=1, keep_best={"metric": "loss"})
    with ckptd.Checkpointer(run, **options) as checkpointer:
        checkpointer.restore()
    assert bucket.steps() == [1, 2, 3, 4]  # a job that only reads removes nothing
    bucket.take_calls()
    (fifth,) = save_sharing(run, [5], **options)
    assert (fifth.attempt > 7, bucket.steps()) == (True, [2, 3, 5])
    assert [path.exists() for path in strangers + leftovers] == [True] * 3 + [False] * 3
    assert ckpt_json("verify", bucket.files)["leftovers"] == ["checkpoints/0001-000000001"]
    removed = bucket.take_files("delete")
    for name in ("0001-000000001", "0001-000000004"):
        assert next(file for file in removed if name in file).endswith("metadata.json")
    assert listed(run) == {2: "only", 3: "only", 4: "skipped", 5: "uploaded"}

    ckpt("unpin", run, 3)
    ckpt("rm", run, 5)
    assert list(listed(run)) == [2, 3, 4]
    assert ckpt_json("push", run)["uploaded"] == ["0001-000000004"]
    assert bucket.steps() == [2, 4]
    assert not list(bucket.files.glob("marks/*"))


def test_retention_that_fails_or_is_in_doubt_leaves_too_much(run, bucket):
    options = bucket.options(keep_last=1)
    bucket.refuse("^delete .*metadata.json")
    (first,) = persist_steps(run, [1], **options)
    persist_steps(run, [2], **options)
    assert bucket.steps() == [1, 2]
    bucket.refuse()
    ckpt("push", run)
    assert bucket.steps() == [2]

    (record,) = bucket.files.glob("checkpoints/*/metadata.json")
    lose_node(run)
    flip(record)
    packs = list(bucket.files.glob("packs/*"))
    with ckptd.Checkpointer(run, **options) as checkpointer, pytest.raises(ckptd.CorruptCheckpoint):
        checkpointer.restore()
    persist_steps(run, [3], **options)
    assert all(path.exists() for path in [record, *packs])
    assert "0002-000000002 is damaged" in ckpt("ls", run, status=1).stderr
    ckpt("rm", run, 2)
    ckpt("push", run)
    assert bucket.steps() == [3]
    assert not any(path.exists() for path in [*packs, copy_of(bucket, run, first.path)])


def test_an_upload_that_fails_at_any_stage_shows_nothing_and_prune_spares_it(run, bucket):
    persist_steps(run, [1, 2])
    for stage in ("claims/", r"\.pack", r"\.manifest", r"metadata\.json"):
        bucket.refuse(f"^send .*{stage}")
        assert "cannot upload" in ckpt("push", run, bucket.url, "--run-id", "job", status=1).stderr
        assert bucket.steps() == []
    assert "1 more stay until they are uploaded" in ckpt("prune", run, "--keep-last", 1).stdout
    bucket.refuse()
    assert ckpt_json("push", run)["uploaded"] == ["0001-000000002", "0001-000000001"]
    assert ckpt_json("prune", run, "--keep-last", 1)["removed"] == ["0001-000000001"]
    assert bucket.steps() == [1, 2]


def test_another_run_of_the_same_id_is_refused_and_overwrites_nothing(run, bucket, tmp_path):
    other = tmp_path / "other"
    persist_steps(run, [1], **bucket.options())
    persist_steps(other, [1])
    before, identity = bucket.contents(), (other / "run.json").read_text()
    with pytest.raises(ckptd.Error, match="holds another run .* its UUID is .* nothing was overwritten"):
        ckptd.Checkpointer(other, fresh=True, **bucket.options())
    for verb in ("push", "pull"):
        assert "holds another run" in ckpt(verb, other, bucket.url, "--run-id", "job", status=1).stderr
    assert (other / "run.json").read_text() == identity
    (other / "run.json").unlink()
    with pytest.raises(ckptd.Error, match="nothing was overwritten"):
        ckptd.Checkpointer(other, **bucket.options())
    assert (bucket.contents(), steps_in(other)) == (before, [1])


def test_a_node_that_was_given_up_for_lost_writes_no_more_and_then_catches_up(run, bucket, tmp_path):
    options = bucket.options(keep_last=2)
    lost = ckptd.Checkpointer(run, **options)
    lost.save(100, state_at(100), persist=True).wait()
    wait_for_upload(run)
    with ckptd.Checkpointer(tmp_path / "reader", **options) as reader:
        assert reader.restore().step == 100
    lost.save(200, state_at(200), persist=True).wait()
    wait_for_upload(run)
    assert bucket.steps() == [100, 200]

    persist_steps(tmp_path / "new", [150], **options)
    before = bucket.contents()
    lost.save(300, state_at(300))
    with pytest.raises(ckptd.Error, match="another job has taken over the remote .* as attempt 2"):
        lost.close()
    assert "`ckpt pull` catches up" in ckpt("push", run, status=1).stderr
    assert bucket.contents() == before

    with ckptd.Checkpointer(run, **options) as checkpointer:
        restored = checkpointer.restore()
        assert (restored.step, restored.source) == (150, "remote")
        assert checkpointer.save(151, state_at(151), persist=True).wait().attempt == 3
    assert bucket.steps() == [150, 151]


def test_two_histories_under_one_attempt_number_are_never_mixed(run, bucket, tmp_path):
    persist_steps(run, [1], **bucket.options())
    persist_steps(run, [2])
    persist_steps(tmp_path / "new", [2], size=MIB, **bucket.options())
    before = bucket.contents()
    with pytest.raises(ckptd.Error, match="checkpoints of different jobs as attempt 2"):
        ckptd.Checkpointer(run, **bucket.options())
    ckpt("push", run, status=1)
    assert bucket.contents() == before
    assert_holds(ckptd.load(run), 2)


def test_local_damage_is_mended_from_the_remote(run, bucket):
    _, info = save_sharing(run, [1, 2], **bucket.options(SMALL_PACKS))
    ckpt("stop")
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        for kind, harm in (("pack", flip), ("pack", os.remove), ("manifest", flip), ("record", os.remove)):
            path = FILES[kind](info)
            harm(path)
            bucket.take_calls()
            with pytest.warns(match="step 2 is damaged: .* mended from the remote"):
                assert_same(checkpointer.restore().state, sharing(2))
            packs = [Path(file).name for file in bucket.take_files("copy") if file.endswith(".pack")]
            assert packs == [path.name] * (kind == "pack")
            assert len(ckpt_json("verify", run)["whole"]) == 2
    assert not list(run.glob("damaged/*"))


def test_what_verify_or_the_scrub_finds_is_mended_too(run, bucket):
    older, _ = persist_steps(run, [1, 2], **bucket.options())
    (pack,) = packs_of(older)
    flip(pack)
    ckpt("verify", run, status=1)
    assert ckpt_json("pull", run)["mended"] == [pack.name]
    ckpt("verify", run)

    sound = pack.read_bytes()
    flip(pack)
    with ckptd.Checkpointer(run, **bucket.options({"storage": {"scrub_rate": "10MB/s"}})):
        wait_until(lambda: pack.read_bytes() == sound)
        assert run_status(run)["scrub_faults"] == 1


def test_a_damaged_local_pack_is_never_uploaded(run, bucket):
    (first,) = save_sharing(run, [1], **bucket.options(SMALL_PACKS))
    second, third = save_sharing(run, [2, 3], config=SMALL_PACKS)
    shared = max(packs_of(first), key=lambda pack: pack.stat().st_size)
    flip(shared)
    flip(packs_of(third)[0])
    with pytest.raises(ckptd.Error, match="upload failed: step 3 is damaged, and was not uploaded"):
        ckptd.Checkpointer(run, **bucket.options()).close()
    assert bucket.steps() == [1, 2]
    assert not copy_of(bucket, run, packs_of(third)[0]).exists()
    assert shared.read_bytes() == copy_of(bucket, run, shared).read_bytes()
    assert_same(ckptd.load(run, step=second).state, sharing(2))
    assert "step 3 is damaged" in push(run, bucket, status=1)["faults"][0]


def test_a_damaged_remote_checkpoint_is_passed_over_and_never_looks_like_a_new_run(run, bucket):
    infos = persist_steps(run, [1, 2, 3, 4], **bucket.options())
    oldest, *files = [
        copy_of(bucket, run, FILES[kind](info))
        for kind, info in zip(["pack", "manifest", "pack", "pack"], infos, strict=True)
    ]
    flip(files[0])
    files[1].unlink()
    flip(files[2])
    lose_node(run)
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer, pytest.warns() as warnings:
        assert_holds(checkpointer.restore(), 1)
    assert [re.search("step (.) is damaged", str(warning.message))[1] for warning in warnings] == [
        "4",
        "3",
        "2",
    ]
    assert steps_in(run) == [1]

    lose_node(run)
    flip(oldest)
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        with pytest.raises(ckptd.CorruptCheckpoint, match="no whole checkpoint is left"):
            checkpointer.restore()
        with pytest.raises(ckptd.Error, match="already holds checkpoints"):
            checkpointer.save(1, state_at(1))


def test_what_the_remote_has_lost_is_uploaded_again(run, bucket):
    first, second = persist_steps(run, [1, 2], **bucket.options())
    os.truncate(copy_of(bucket, run, packs_of(first)[0]), 10)
    os.truncate(copy_of(bucket, run, second.path / "metadata.json"), 10)
    (bucket.files / "run.json").unlink()
    assert len(ckpt_json("push", run)["uploaded"]) == 2
    assert bucket.steps() == [1, 2]


@pytest.mark.parametrize("client", ["newest", "the distribution's", "to a directory"])
def test_push_and_pull_move_a_run_without_a_daemon(run, bucket, tmp_path, client):
    program = "/usr/bin/rclone" if client == "the distribution's" else CLIENT
    if not os.path.exists(program):
        pytest.skip("the distribution's rclone is not installed")
    if client == "to a directory":
        bucket.files.parent.mkdir()
        bucket.url = str(bucket.files.parent)
    config = tmp_path / "remote.toml"
    config.write_text(f'remote = {{ rclone = "{program}", keep_last = 2, max_upload_rate = "1GB/s" }}')
    persist_steps(run, [1, 2])
    ckpt("stop")
    assert len(push(run, bucket, "--config", config)["uploaded"]) == 2

    copy = tmp_path / "not/yet"
    assert pull(copy, bucket, "--config", config)["fetched"] == ["0001-000000002"]
    assert "`ckpt pull --step` fetches it" in ckpt("show", copy, 1, status=1).stderr
    assert ckpt_json("pull", copy, "--all", "--config", config)["fetched"] == ["0001-000000001"]
    assert "no daemon" in ckpt("status", status=1).stderr
    assert_holds(ckptd.load(copy, step=1), 1)

    persist_steps(copy, [3])
    assert ckpt_json("push", copy, "--config", config)["removed"] == ["0001-000000001"]
    assert (bucket.steps(), ckpt_json("verify", bucket.files)["leftovers"]) == ([2, 3], [])


def test_push_and_pull_say_what_they_lack(run, bucket, tmp_path):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        assert "is held by" in ckpt("pull", run, bucket.url, "--run-id", "job", status=1).stderr
    assert "no remote is known" in ckpt("push", run, status=1).stderr
    assert "Pass --run-id" in ckpt("push", run, bucket.url, status=1).stderr
    assert (
        "must name an rclone remote"
        in ckpt("push", run, "--run-id", "job", "--", "--dry-run", status=1).stderr
    )
    assert "does not know that remote" in ckpt("push", run, "typo:bucket", "--run-id", "job", status=1).stderr
    assert (
        "has no checkpoint" in ckpt("pull", tmp_path / "new", bucket.url, "--run-id", "typo", status=1).stderr
    )
    assert not list(bucket.files.parents[1].iterdir())


def test_a_bad_remote_is_refused_when_the_run_opens(run, bucket, start_daemon):
    start_daemon(env={**os.environ, "PATH": "/nowhere"})
    faults = [
        ({"run_id": None}, {}, "needs an explicit run_id"),
        *[
            ({"run_id": name}, {}, "cannot name a run")
            for name in ("..", "a/../b", "--delete", "a b", "\uff0e")
        ],
        ({}, {"url": "bucket/runs"}, "must name an rclone remote"),
        ({}, {"url": "--config=x:y"}, "must name an rclone remote"),
        ({}, {"url": "s3://bucket/runs"}, "rclone's form is"),
        ({}, {"url": "test:bucket\n"}, "control character"),
        ({}, {"rclone": "bin/rclone"}, "an absolute path, or a name"),
        ({}, {}, '"rclone" is not on the PATH of ckptd, which is "/nowhere". Install it'),
        ({}, {"rclone": CLIENT, "rclone_config": "/nowhere"}, "cannot read remote.rclone_config"),
    ]
    for arguments, remote, complaint in faults:
        with pytest.raises(ckptd.Error, match=complaint):
            ckptd.Checkpointer(run, **bucket.options(**remote) | arguments)
    assert (bucket.take_calls(), (run / "run.json").exists()) == ([], False)
    persist_steps(run, [1])  # rclone is needed only with a remote


def test_credentials_in_a_connection_string_are_shown_nowhere(run, bucket, start_daemon, port, monkeypatch):
    url = ":s3," + ",".join(f"{key}='{value}'" for key, value in bucket.parameters.items()) + ":bucket/runs"
    bucket.spy.write_text(
        bucket.spy.read_text().replace("exec ", f'echo "$*" >> {bucket.folder}/argv\nexec ')
    )
    daemon = start_daemon(f'daemon.metrics_port = {port}\nremote.url = "{url}"')
    monkeypatch.setenv("CKPTD_CONFIG", str(daemon.socket.with_suffix(".toml")))
    persist_steps(run, [1], run_id="job")
    assert remote_status(run)["url"] == ":s3,***:bucket/runs/job"
    (finding,) = [finding for finding in ckpt_json("doctor", run) if finding["check"] == "remote"]
    assert (finding["verdict"], "rclone v" in finding["finding"]) == ("ok", True)
    assert ckpt_json("push", run)["faults"] == []
    # rclone quotes a value that it cannot use.
    with pytest.raises(ckptd.Error, match=r"\*\*\*.*chunk_size") as error:
        wrong = url.replace(":s3,", f":s3,chunk_size={SECRET}!,")
        ckptd.Checkpointer(run, run_id="job", config={"remote": {"url": wrong}})
    shown = [str(error.value), str(finding), daemon.log.read_text(), fetch(port, "/metrics")]
    shown += [ckpt(*words).stdout for words in (["config"], ["status"], ["status", "--json"], ["ls", run])]
    shown += [(bucket.folder / "argv").read_text()]
    assert not [text for text in shown if SECRET in str(text)]
    assert subprocess.run(["grep", "-r", SECRET, run, bucket.files]).returncode == 1
    assert bucket.steps() == [1]
