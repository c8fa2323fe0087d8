"""Errors say what kind of failure they are without their text."""

import pickle
import re

import ckptd
import pytest
from ckptd._core.errors import ErrorCode, code_of
from programs import ROOT
from trainers import persist_steps


def test_the_codes_are_those_of_the_public_header():
    body = re.search(r"enum class ErrorCode.*?\};", (ROOT / "include/ckptd/error.hpp").read_text(), re.S)[0]
    in_header = {name.upper(): int(number) for name, number in re.findall(r"(\w+) = (\d+),", body)}
    assert {code.name: code.value for code in ErrorCode} == in_header


@pytest.mark.parametrize(
    ("options", "code", "kind"),
    [
        ({"step": 2}, ErrorCode.NOT_FOUND, ckptd.Error),
        ({"into": {"other": 1}}, ErrorCode.MISMATCH, ckptd.StateMismatch),
    ],
)
def test_an_error_keeps_its_code_even_on_the_way_to_another_rank(run, options, code, kind):
    persist_steps(run, [1])
    with pytest.raises(ckptd.Error) as raised:
        ckptd.load(run, **options)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (code_of(error), type(error)) == (code, kind)
