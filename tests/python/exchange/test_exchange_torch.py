"""Python's import of what PyTorch wrote."""

import argparse
import dataclasses
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import warnings
import zipfile
from collections import Counter, OrderedDict

import ckptd
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from exchanges import every_dtype, noise
from trees import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:ComplexHalf")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "last.pt"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dcp"


def imported(run, source, **options):
    ckptd.import_checkpoint(run, source, **options)
    return ckptd.load(run).state


def refused(run, source, match):
    with pytest.raises(ckptd.Error, match=match):
        ckptd.import_checkpoint(run, source)
    assert not run.exists()


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(5, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_values_and_views_come_back_as_they_were_saved(run, file, options):
    base = noise(torch.int32, 700, 900)
    views = {
        "base": base,
        "tied": base.detach(),
        "transposed": base.T,
        "rows": base[5:400:3],
        "columns": base[:, 7::2],
        "gaps_transposed": base[::2, 1:-1].T,
        "element": base[3, 4],
        "broadcast": base[0, :5].expand(3, 5),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "empty": torch.ones(0, 2),
        "parameter": torch.nn.Parameter(torch.rand(2)),
    }
    views["rows"].note = "an attribute changes how it is pickled"
    state = {
        "views": OrderedDict(views),
        "dtypes": every_dtype(),
        "scalars": [None, True, -(2**63), 2**80, -0.0, float("nan"), 1j, "é\udcff", b"", b"\xff" * 3000],
        "keys": {1: (2, 3), (4, "a"): {5}, None: Counter("aab"), 2.5: bytearray(b"x")},
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
    }
    torch.save(state, file, **options)
    got = imported(run, file)
    assert_same(got, state)
    assert got["views"]["tied"] is got["views"]["base"]


def test_a_training_checkpoint_restores_its_model_and_optimizer(run, file):
    (model, optimizer), (other, other_optimizer) = trained(), trained()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "best": np.float32(0.5)}
    torch.save(saved, file)
    ckptd.import_checkpoint(run, file, step=7)
    state = {"model": other, "optimizer": other_optimizer, "best": None}
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore(state).step == 7
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    assert state["best"] == 0.5

    assert_same(imported(run, file, part="model", under="teacher"), {"teacher": model.state_dict()})
    with pytest.raises(ckptd.Error, match='no part "net".*model, optimizer, best'):
        ckptd.import_checkpoint(run, file, part="net")


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_left_out_and_none_of_their_code_runs(run, file, tmp_path):
    weight = torch.rand(2)
    objects = {
        "args": argparse.Namespace(lr=1),
        "call": MakesDirectory(tmp_path / "ran"),
        "array": np.ones(2),
        "sparse": torch.eye(2).to_sparse(),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
    }
    torch.save({"w": weight} | objects, file)
    with pytest.warns(UserWarning, match="left out: " + ".*".join(objects)):
        assert_same(imported(run, file), {"model": {"w": weight}})
    assert not (tmp_path / "ran").exists()

    torch.save(torch.nn.Linear(1, 1), file)
    refused(tmp_path / "other", file, r"linear.Linear.*state_dict\(\)")


def test_importing_needs_no_pytorch(run, file):
    torch.save({"w": torch.ones(2)}, file)
    script = "import sys, ckptd; sys.modules['torch'] = None; ckptd.import_checkpoint(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, run, file], check=True)
    assert_same(ckptd.load(run).state, {"model": {"w": torch.ones(2)}})


def test_archives_that_were_compressed_or_have_no_checksums_are_read(run, file, tmp_path):
    state = {"model": {"w": torch.rand(50), "b": torch.rand(3)}}
    torch.save(state, file)
    with (
        zipfile.ZipFile(file) as plain,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    assert_same(imported(run, tmp_path / "small.pt"), state)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(state, file)
    assert_same(imported(run, file), state)


def test_a_sharded_pytorch_model_bin_is_joined(run, folder):
    folder.mkdir()
    tensors = {"a": torch.rand(2), "b": torch.rand(3)}
    for name, tensor in tensors.items():
        torch.save({name: tensor}, folder / f"{name}.bin")
    index = folder / "pytorch_model.bin.index.json"
    for weights, fault in [
        ({"a": "../a.bin"}, "not a file within its folder"),
        ({"a": "a.bin", "b": "a.bin"}, "which lacks it"),
        ({"a": "c.bin"}, 'c.bin" is missing'),
    ]:
        index.write_text(json.dumps({"weight_map": weights}))
        refused(run, folder, fault)
    index.write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}), encoding="utf-8-sig")
    assert_same(imported(run, folder), {"model": tensors})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_is_cut_anywhere_is_refused(run, file, zipped):
    torch.save({"w": torch.rand(30), "b": torch.rand(3)}, file, _use_new_zipfile_serialization=zipped)
    for size in range(file.stat().st_size - 1, -1, -7):
        os.truncate(file, size)
        refused(run, file, 'last.pt": it.* (truncated|empty|not a file from torch.save)')


def test_a_flipped_bit_in_a_tensor_is_found(run, file):
    torch.save({"w": torch.full((99,), 65, dtype=torch.uint8)}, file)
    file.write_bytes(file.read_bytes().replace(b"A" * 99, b"A" * 98 + b"C"))
    refused(run, file, 'last.pt": the record "last/data/0" fails its checksum')


def test_a_state_that_contains_itself_is_refused(run, file):
    state = {"w": torch.ones(1)}
    state["self"] = state
    torch.save(state, file)
    refused(run, file, "contains itself")


def test_random_damage_to_a_pickle_gives_an_error_or_a_whole_checkpoint(run, file, folder):
    state = {"model": {"w": torch.rand(3, 2).T, "n": 3}}
    torch.save(state, file, _use_new_zipfile_serialization=False)
    dcp.save(state, checkpoint_id=folder)
    chance = random.Random(0)
    for source, path in [(file, file), (folder, folder / ".metadata")]:
        whole, errors = path.read_bytes(), 0
        for _ in range(60):
            at = chance.randrange(len(whole))
            path.write_bytes(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
            try:
                with warnings.catch_warnings(record=True):
                    ckptd.import_checkpoint(run, source)
            except ckptd.Error as error:
                assert source.name in str(error) and not run.exists()
                errors += 1
            else:
                assert ckptd.load(run).step == 0
                shutil.rmtree(run)
        assert errors > 10


def test_a_dcp_directory_restores_its_model_and_optimizer(run, folder):
    (model, optimizer), (other, other_optimizer) = trained(), trained()
    extra = {"layers": [torch.rand(2), {"t": torch.rand(3, 2).T}], "epoch": 3, "dtypes": every_dtype()}
    dcp.save({"model": model, "optimizer": optimizer, "extra": extra}, checkpoint_id=folder)
    ckptd.import_checkpoint(run, folder)
    state = ckptd.load(run, {"model": other, "optimizer": other_optimizer, "extra": None}).state
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    assert_same(state["extra"], extra)


@pytest.mark.parametrize("kind", ["dcp", "torch.save"])
def test_an_optimizer_that_is_keyed_by_name_finds_its_parameters(run, folder, kind):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    (model, optimizer), (other, _) = trained(), trained()
    state = dict(zip(["net", "optimizer"], get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder) if kind == "dcp" else torch.save(state, folder)
    ckptd.import_checkpoint(run, folder, under="app")
    reordered = torch.optim.AdamW(list(other.parameters())[::-1])
    ckptd.load(run, {"app": {"net": other, "optimizer": reordered}})
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert_same(reordered.state[theirs], optimizer.state[ours])


class Tiled(dcp.DefaultSavePlanner):
    """Writes each matrix as four uneven chunks, as the ranks of a 2-D mesh do."""

    def create_local_plan(self):
        items = []
        for item in super().create_local_plan().items:
            rows, columns = item.tensor_data.size
            for offsets, sizes in [
                ((0, 0), (2, 3)),
                ((0, 3), (2, columns - 3)),
                ((2, 0), (rows - 2, 3)),
                ((2, 3), (rows - 2, columns - 3)),
            ]:
                chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                data = dataclasses.replace(item.tensor_data, chunk=chunk)
                index = dcp.metadata.MetadataIndex(item.index.fqn, offsets)
                items.append(dcp.WriteItem(index, dcp.planner.WriteItemType.SHARD, tensor_data=data))
        self.plan = dataclasses.replace(self.plan, items=items)
        return self.plan

    def resolve_data(self, item):
        (row, column), (rows, columns) = item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes
        return self.state_dict[item.index.fqn][row : row + rows, column : column + columns].clone()


def test_chunks_are_joined_into_whole_tensors(run, folder):
    state = {"model": {"w": noise(torch.int32, 700, 901), "t": torch.rand(6, 5).T, "flat": torch.rand(2, 4)}}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=3), planner=Tiled())
    assert_same(imported(run, folder), state)


def test_a_compressed_dcp_directory_is_read(run, folder):
    from torch.distributed.checkpoint._extension import ZStandard

    state = {"model": {"w": torch.rand(50)}, "epoch": 3}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=[ZStandard()]))
    assert_same(imported(run, folder), state)


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata, metadata.state_dict_metadata["w"], next(iter(metadata.storage_data.values())))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_no_code_runs_from_dcp_metadata(run, folder, tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=folder)
    edit_metadata(folder, lambda m, *_: setattr(m, "storage_meta", MakesDirectory(tmp_path / "ran")))
    assert_same(imported(run, folder), {"model": {"w": torch.ones(2)}})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda m, w, place: w.chunks.pop(), r"no file holds \[2:5, 3:6\]"),
        (lambda m, w, place: w.chunks.append(w.chunks[0]), "overlap"),
        (lambda m, w, place: setattr(w, "size", torch.Size([4, 6])), "does not fit"),
        (lambda m, w, place: setattr(w.properties, "dtype", torch.int32), "is not int32"),
        (lambda m, w, place: m.storage_data.popitem(), "does not say which file"),
        (lambda m, w, place: setattr(place, "relative_path", "../x"), "not a file within its folder"),
        (lambda m, w, place: setattr(place, "relative_path", "gone.distcp"), 'gone.distcp" is missing'),
        (lambda m, w, place: setattr(place, "length", 10**9), '__0_0.distcp": it is truncated'),
    ],
)
def test_dcp_metadata_must_agree_with_the_files(run, folder, change, fault):
    dcp.save({"w": torch.rand(5, 6)}, checkpoint_id=folder, planner=Tiled())
    edit_metadata(folder, change)
    refused(run, folder, fault)


def test_an_unfinished_dcp_directory_is_refused(run, folder):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=folder)
    os.truncate(folder / ".metadata", 200)
    refused(run, folder, '.metadata": its pickle is truncated')
    (folder / ".metadata").unlink()
    refused(run, folder, '.metadata" is missing')
