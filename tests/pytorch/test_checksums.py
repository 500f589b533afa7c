import numpy as np

from graphweld.pytorch.checksums import Checksums


def test_every_changed_bit_is_noticed_and_nothing_else(isa):
    memory = np.zeros(400_000, np.uint8)
    spans = [(1, 1), (3, 4), (5, 68), (69, 133), (134, 300_001)]
    checksums = Checksums([memory[low:high] for low, high in spans], 2)
    for at in [*range(200), *range(200, 300_000, 4099), *range(299_900, 300_100)]:
        memory[at] ^= 1 << at % 8
        assert checksums.changed() == [index for index, (low, high) in enumerate(spans) if low <= at < high]
        memory[at] = 0
    assert checksums.changed() == []


def test_moved_and_negated_values_are_noticed():
    weights = np.random.default_rng(0).standard_normal((64, 2048)).astype(np.float32)
    checksums = Checksums([weights.T], 1)
    for change in lambda w: w[[1, 0, *range(2, 64)]], lambda w: w[:, ::-1], np.negative:
        weights[:] = change(weights)
        assert checksums.changed() == [0]
        weights[:] = change(weights)
        assert checksums.changed() == []
