"""The fingerprints by which `torch.compile` notices that a prepared weight has changed."""

import numpy as np
import pytest

from opslib.interop._torch.fingerprints import Fingerprints


@pytest.mark.parametrize("size", [1, 7, 8, 13, 31, 2**16, 2**16 - 1, 170_001])
def test_a_change_of_any_bit_is_seen_in_its_own_array(size):
    rng = np.random.default_rng(size)
    arrays = [np.zeros(5, np.uint8), np.zeros(size + 2, np.uint8)[1:-1], np.ones(9, np.uint8)]
    prints, addresses = Fingerprints(arrays, 2), [x.ctypes.data for x in arrays]
    arrays[1].base[[0, -1]] = 255
    assert prints.changed_at(addresses) == set()
    for position in {0, size - 1, *rng.integers(size, size=40)}:
        arrays[1][position] = 1 << rng.integers(8)
        assert prints.changed_at(addresses) == {1}
        arrays[1][position] = 0


def test_words_that_trade_places_are_seen():
    words = np.arange(50_000)
    prints = Fingerprints([words], 1)
    for other in 1, 2048, 8192:
        swapped = words.copy()
        swapped[[0, other]] = words[[other, 0]]
        assert prints.changed_at([swapped.ctypes.data]) == {0}
