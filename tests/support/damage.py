"""Ways to damage a checkpoint's files."""

from trainers import packs_of


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


FILES = {
    "pack": lambda info: packs_of(info)[0],
    "manifest": lambda info: info.path / "rank-0.manifest",
    "record": lambda info: info.path / "metadata.json",
}
