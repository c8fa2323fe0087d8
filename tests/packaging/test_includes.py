"""The C++ folders use each other one way, as docs/architecture.md draws them."""

import re

from programs import ROOT

# Each may include from itself and from those after it.
FOLDERS = """
    python/native cli/report cli exchange
    libclient/api libclient/follow libclient/capture libclient/restore libclient/peers libclient/ranks
    libclient/session libclient/cuda
    daemon/server daemon/core/node daemon/core/run daemon/core/commit daemon/core/upkeep daemon/core/base
    remote
    store/history store/commit store/chunks store/format/avx2 store/format/avx512 store/format store/disk
    common/ipc common/policy common/state common/os
""".split()  # noqa: SIM905


def includes():
    """Each pair of a folder and another that it includes from."""
    paths = [
        path for top in {name.split("/")[0] for name in FOLDERS} for path in (ROOT / top).rglob("*.[ch]pp")
    ]
    return {
        (str(path.parent.relative_to(ROOT)), folder)
        for path in paths
        for folder in re.findall(r'^#include "(.+)/', path.read_text(), re.MULTILINE)
        if folder != "ckptd"
    }


def test_no_folder_includes_from_one_above_it():
    assert [pair for pair in includes() if FOLDERS.index(pair[0]) > FOLDERS.index(pair[1])] == []


def test_a_trainer_has_none_of_the_daemon_s_code():
    in_trainer = [folder for user, folder in includes() if user.startswith(("libclient", "python"))]
    assert in_trainer and not [folder for folder in in_trainer if folder.startswith(("daemon", "remote"))]
