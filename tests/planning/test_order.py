import numpy as np
import pytest

from hive_mega.planning.order import SampleOrder


@pytest.mark.parametrize("seed", range(25))
def test_each_epoch_has_every_sample_once_however_it_is_read(seed):
    random = np.random.default_rng(seed)
    sets = [random.integers(1, 30, random.integers(1, 9)).tolist() for _ in range(random.integers(1, 4))]
    window = int(random.integers(1, 200))
    order = SampleOrder(sets, seed, window)
    size = sum(map(sum, sets))
    stream = order.ids(0, 3 * size)
    for epoch in stream.reshape(3, size):
        assert sorted(epoch) == list(range(sum(map(sum, sets))))
    for start, count in random.integers(0, 3 * size // 2 + 1, (20, 2)).tolist():
        resumed = SampleOrder(sets, seed, window).ids(start, count)
        np.testing.assert_array_equal(resumed, stream[start : start + count])


def test_epochs_and_seeds_differ_and_a_window_touches_few_shards():
    order = SampleOrder([[50] * 100], seed=0, window=500)
    first, second = order.ids(0, 10_000).reshape(2, -1)
    assert (first == second).mean() < 0.01
    assert (first == SampleOrder([[50] * 100], seed=1, window=500).ids(0, 5000)).mean() < 0.01
    assert (np.diff(first) == 1).mean() < 0.01
    windows = [set(window // 50) for window in first.reshape(-1, 500)]
    assert {len(shards) for shards in windows} == {10}
    assert windows[0] != set(second[:500] // 50)


@pytest.mark.parametrize("start", [0, 10**12 + 7])
def test_weights_hold_in_every_batch(start):
    order = SampleOrder([[10], [1000], [100]], seed=0, window=64, weights=[5, 2, 1])
    for batch in order.ids(start, 6400).reshape(-1, 64):
        np.testing.assert_allclose(np.histogram(batch, [0, 10, 1010, 1110])[0], [40, 16, 8], atol=1)
