"""The stored run of each format version, which must load for ever, and a reader made from docs/format.md."""

import json
import math
import shutil
import struct

import ckptd
import numpy as np
import pytest
import xxhash
import zstandard
from programs import ckpt
from stored_run import VERSIONS, assert_tensors

# Attempt 1 had one rank, and attempt 2 had three.
CHECKPOINTS = {"0001-000000001": 1, "0001-000000002": 2, "0002-000000003": 3, "0002-000000004": 4}


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


def test_the_stored_run_loads_whole_and_can_be_resumed(run, version):
    shutil.copytree(VERSIONS[version], run)
    ckpt("verify", run)
    infos = ckptd.RunHistory(run).history()
    assert {info.path.name: info.step for info in infos} == CHECKPOINTS
    for info in infos:
        rank = 2 if info.attempt == 2 else 0
        state = ckptd.load(run, step=info, rank=rank).state
        assert_tensors(state, info.step)
        assert state["own"] == rank and state["others"] == (None, True, -1, 0.5, "é", b"x", 2000 * b"y")
        assert info.metrics == {"loss": 1 / info.step}
    layout = ckptd.DistributedCheckpoint.open(run)
    assert (layout.num_ranks, list(layout.tensors)) == (3, ["drifting", "frozen", "rows", "smooth"])
    assert [(box.rank, box.offset[0], box.shape[0]) for box in layout.tensors["rows"].boxes] == [
        (0, 0, 2),
        (1, 2, 2),
        (2, 4, 1),
    ]
    with ckptd.Checkpointer(run) as checkpointer, pytest.warns(UserWarning, match="per-rank"):
        checkpointer.save(5, checkpointer.restore().state)
    assert_tensors(ckptd.load(run, step=5).state, 4)


def test_the_stored_run_is_resumed_from_a_remote(run, tmp_path, version):
    there = tmp_path / "remote" / "job"
    shutil.copytree(VERSIONS[version], there)
    (there / "claims").mkdir()
    uuid = json.loads((there / "run.json").read_text())["uuid"]
    (there / "claims" / f"0007.26545810466ae927.{uuid}").touch()
    config = {"remote": {"url": str(there.parent)}}
    with ckptd.Checkpointer(run, run_id="job", config=config) as checkpointer:
        with pytest.warns(UserWarning, match="per-rank"):
            restored = checkpointer.restore()
        assert (restored.step, restored.source) == (4, "remote")
        assert_tensors(restored.state, 4)
        checkpointer.save(5, restored.state)
    latest = ckptd.RunHistory(there).latest()
    assert (latest.attempt, latest.step) == (8, 5)


class Binary:
    def __init__(self, path, magic, version):
        whole = path.read_bytes()
        self.bytes, self.at = whole[:-16], 0
        assert xxhash.xxh3_128_digest(self.bytes) == whole[-16:]
        assert (self.take(8), self.number()) == (magic, version)

    def take(self, size):
        self.at += size
        return self.bytes[self.at - size : self.at]

    def number(self):
        (byte,) = self.take(1)
        return byte if byte < 128 else byte - 128 + 128 * self.number()

    def signed(self):
        number = self.number()
        return (number >> 1) ^ -(number & 1)

    def real(self):
        return struct.unpack("<d", self.take(8))[0]

    def string(self):
        return self.take(self.number())

    def each(self, *fields):
        rows = [[field() for field in fields] for _ in range(self.number())]
        return [row[0] for row in rows] if len(fields) == 1 else rows

    def shape(self):
        return self.each(self.signed)

    def packs(self):
        return [name.decode() for name, _, _ in self.each(self.string, self.number, self.number)]

    def chunks(self, packs):
        def piece():
            pack, *rest = self.number(), self.number(), self.number(), self.number(), self.take(16)
            return [packs[pack] if pack < len(packs) else None, *rest]

        return self.each(piece, lambda: self.number() and (piece(), self.number(), self.number())[0])


def decode(run, piece, size, base=None):
    pack, offset, stored_size, encoding, checksum = piece
    data = (run / "packs" / pack).read_bytes()[offset : offset + stored_size]
    if encoding > 0:
        width, planes = data[0], []
        at = 1 + 4 * width
        for length in struct.unpack_from(f"<{width}I", data, 1):
            plane, at = data[at : at + length], at + length
            planes.append(plane if length == size // width else zstandard.decompress(plane, size // width))
        lanes = np.stack([np.frombuffer(plane, np.uint8) for plane in planes], 1).view(f"<u{width}").ravel()
        if encoding == 2:
            lanes = np.frombuffer(decode(run, base, size), lanes.dtype) + ((lanes >> 1) ^ -(lanes & 1))
        data = lanes.tobytes()
    assert xxhash.xxh3_128_digest(data) == checksum
    return data


def read_part(path, version, lent, tensors, encodings):
    file = Binary(path, b"ckptdman", version)
    for field in (file.number, file.signed, *[file.number] * 4, file.real, file.number, file.string):
        field()
    order = lambda: file.each(file.number)  # noqa: E731
    arrays = file.each(file.string, file.number, file.shape, order, file.number, file.shape, file.shape)
    file.each(file.string, lambda: file.each(file.real) if file.number() else file.real())
    file.string(), file.each(file.string), file.shape()
    chunks = iter(file.chunks(file.packs()))
    for name, number, shape, order, _, full_shape, offset in arrays:
        dtype = np.dtype({1: "u1", 5: "<u4", 6: "<i4", 12: "<f8"}[number])
        data, size = b"", math.prod(shape) * dtype.itemsize
        while len(data) < size:
            piece, base = next(chunks)
            encodings.add(piece[3])
            piece, base = lent[piece[4]] if piece[3] == 3 else (piece, base)
            data += decode(path.parents[2], piece, min(size - len(data), 1 << 20), base)
        order = order or list(range(len(shape)))
        box = np.frombuffer(data, dtype).reshape([shape[d] for d in order]).transpose(np.argsort(order))
        whole = tensors.setdefault(name.decode(), np.zeros(full_shape or shape, dtype))
        whole[tuple(slice(at, at + length) for at, length in zip(offset, shape, strict=False))] = box


def test_the_format_s_page_is_enough_to_read_every_encoding(version):
    encodings = set()
    for name, step in CHECKPOINTS.items():
        directory = VERSIONS[version] / "checkpoints" / name
        text = (directory / "metadata.json").read_bytes()
        record = json.loads(text)
        assert xxhash.xxh3_128_hexdigest(text.split(b",", 1)[1]) == record["checksum"]
        assert (record["format"], "layout" in record) == (version, version == 1)
        lent, tensors = {}, {}
        if record["shared"]:
            file = Binary(directory / "shared.manifest", b"ckptdshr", version)
            packs, _ = file.packs(), file.each(file.number)
            lent = {piece[4]: (piece, base) for piece, base in file.chunks(packs)}
        for rank, entry in enumerate(record["ranks"]):
            path = directory / f"rank-{rank}.manifest"
            assert xxhash.xxh3_128_hexdigest(path.read_bytes()) == entry["manifest"]
            read_part(path, version, lent, tensors, encodings)
        assert_tensors(tensors, step)
    assert encodings == {0, 1, 2, 3}
