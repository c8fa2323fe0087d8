"""The module's own allocator: python/native/small_objects.cpp."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import ckptd
import numpy as np
from ckptd import _native
from trees import assert_same


def symbols(which):
    command = ["nm", "--dynamic", "--demangle", "--just-symbols", which, _native.__file__]
    return subprocess.check_output(command, text=True).splitlines()


def test_no_other_library_can_free_an_object_of_the_module():
    assert symbols("--defined-only") == ["PyInit__native"]
    imported = [name for name in symbols("--undefined-only") if "::" in name or "operator" in name]
    # Highway only chooses an instruction set.
    assert [name for name in imported if not name.startswith("hwy::")] == []


def save_and_restore(run, count, steps):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(steps):
            state = {
                f"a name that needs the heap, {index}": np.full(1, index + step) for index in range(count)
            }
            checkpointer.save(step, state)
            assert_same(checkpointer.restore().state, state)


def test_threads_save_at_once(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        for saved in [threads.submit(save_and_restore, tmp_path / name, 500, 20) for name in "abc"]:
            saved.result()


def test_a_save_outgrows_the_region(run):
    state = {f"{index:0240}": index for index in range(300_000)}
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state)
        assert checkpointer.restore().state == state
