"""Ranges of a tensor's elements as boxes."""

import itertools

import numpy as np
import pytest
from ckptd._core.shards import slices
from ckptd._handlers.flat_ranges import boxes_of


@pytest.mark.parametrize("shape", [(5,), (3, 4), (1, 3), (3, 1), (2, 3, 4), (2, 1, 3, 2)])
def test_the_boxes_of_every_range_hold_its_elements_in_order(shape):
    whole = np.arange(np.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations_with_replacement(range(whole.size + 1), 2):
        boxes = [whole[slices(*box)] for box in boxes_of(shape, start, stop)]
        assert [element for box in boxes for element in box.flat] == list(range(start, stop))
        assert len(boxes) < 2 * len(shape) and all(box.size for box in boxes)
