"""Each optimizer and module that PyTorch lists for its own tests resumes bit for bit."""

import pytest
from forks import Forks


@pytest.fixture(scope="module")
def forks():
    forks = Forks("pytorch_catalogs")
    yield forks
    forks.close()


@pytest.mark.parametrize("function", ["resume_optimizers", "resume_modules"])
def test_all_resume_exactly(forks, run, tmp_path, function):
    forks.call(tmp_path, function, {"run": run})
