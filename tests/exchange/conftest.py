import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exports" / "out"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "exports" / "out.safetensors"
