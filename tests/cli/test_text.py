"""Text is shortened between characters, and padded by its width on a terminal."""

import unicodedata

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json

CHARACTERS = ["é", "e\u0301", "語", "🙂", "👩\u200d🔬"]


def columns(text):
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) == "W") for c in text)


def test_show_shortens_a_value_to_whole_characters(run):
    texts = [("a" * lead, character) for character in CHARACTERS for lead in range(4)]
    state = {str(i): start + character * 100 for i, (start, character) in enumerate(texts)}
    ckptd.Checkpointer(run).finish(1, state)
    for (start, character), leaf in zip(texts, ckpt_json("show", run)["tree"], strict=True):
        shown = leaf["value"].removeprefix(start)
        assert character * 10 in shown and shown.replace(character, "") == "..."


def test_the_columns_of_a_table_line_up(run):
    ckptd.Checkpointer(run).finish(1, {name * 5: np.zeros(1, np.int8) for name in ["a", *CHARACTERS[:4]]})
    rows = [line for line in ckpt("show", run).stdout.splitlines() if "int8" in line]
    assert len(rows) == 5 and len({columns(row.partition("int8")[0]) for row in rows}) == 1


@pytest.mark.parametrize("lead", range(3))
def test_errors_shorten_paths_and_settings_to_whole_characters(run, lead):
    text = "a" * lead + "語" * 200
    with pytest.raises(ckptd.Error, match=r"語\.\.\."):
        ckptd.Checkpointer(run, config={"ring": {"slots": text}})
    with ckptd.Checkpointer(run) as checkpointer, pytest.raises(ckptd.Error, match=r'語\.\.\."'):
        checkpointer.save(1, {text: object()})
