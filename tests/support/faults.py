"""Faults that a test can bring about, and end."""

import contextlib
import itertools
import os
import resource


def fill(disk, what):
    """Uses up the "bytes" or the "inodes" of a small file system, until `unfill`."""
    (disk / "junk").mkdir()
    with contextlib.suppress(OSError):
        if what == "inodes":
            for number in itertools.count():
                (disk / "junk" / str(number)).touch()
        with open(disk / "junk" / "bytes", "wb", 0) as junk:
            while True:
                junk.write(bytes(4096))
    space = os.statvfs(disk)
    assert (space.f_ffree if what == "inodes" else space.f_bavail) == 0


def unfill(disk):
    for path in (disk / "junk").iterdir():
        path.unlink()


@contextlib.contextmanager
def limited(pid, limit, value):
    """Lowers a soft limit of that process, or with 0 of this one."""
    before = resource.prlimit(pid, limit)
    resource.prlimit(pid, limit, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, limit, before)


def few_descriptors(pid, spare=0):
    """Lets that process open only `spare` more."""
    used = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    used = {number for number in used if os.path.lexists(f"/proc/{pid}/fd/{number}")}  # not the listing's own
    free = (number for number in itertools.count() if number not in used)
    return limited(pid, resource.RLIMIT_NOFILE, next(itertools.islice(free, spare, None)))


def little_memory(pid):
    """Leaves that process no address space for a slot or a new thread's stack."""
    with open(f"/proc/{pid}/statm") as file:
        pages = int(file.read().split()[0])
    return limited(pid, resource.RLIMIT_AS, pages * resource.getpagesize() + (1 << 20))
