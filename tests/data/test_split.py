import numpy as np
import pytest

from onert_train.data import Dataset, SampleView
from onert_train.ir.errors import OptionError


def dataset(x, y, groups=None):
    x, y = np.asarray(x), np.asarray(y, np.int32)
    data = Dataset([SampleView(x, "x", np.dtype("f"), x.shape[1:])], [SampleView(y, "y", y.dtype, ())])
    data.groups = groups
    return data


def held_rows(data, fraction=0.2, seed=0, **keywords):
    return data.split(fraction, seed, **keywords)[1].x[0].rows


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def test_each_class_gives_about_its_share():
    y = np.repeat([0, 1, 2], [3000, 1000, 4])
    shares = np.bincount(y[held_rows(dataset(noise(len(y), 12), y))]) / np.bincount(y)
    np.testing.assert_allclose(shares[:2], 0.2, atol=0.04)
    assert 0 < shares[2] <= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_added_or_reordered_samples_move_none_from_training_to_validation(seed):
    x, y, random = noise(400, 12, seed=seed), np.arange(400) % 4, np.random.default_rng(seed)
    first, order = random.permutation(400)[:250], random.permutation(400)
    trained = np.delete(first, held_rows(dataset(x[first], y[first]), seed=seed))
    assert not set(trained) & set(order[held_rows(dataset(x[order], y[order]), seed=seed)])


@pytest.mark.parametrize("shape", [(30,), (32, 32, 3)])
@pytest.mark.parametrize("jitter", [0, 0.02])
def test_copies_stay_together(shape, jitter):
    source = np.random.default_rng(0).permutation(np.repeat(np.arange(60), 4))
    x = noise(60, *shape)[source] + jitter * noise(240, *shape, seed=1)
    assert set(np.bincount(source[held_rows(dataset(x, source % 3))])) == {0, 4}


def test_the_frames_of_a_recording_stay_together():
    x = noise(30, 1, 20) + 0.05 * noise(30, 40, 20, seed=1).cumsum(1)
    recording = np.repeat(np.arange(30), 40)
    held = held_rows(dataset(x.reshape(-1, 20), recording % 2))
    assert set(np.bincount(recording[held])) == {0, 40}


def test_a_class_that_is_one_recording_gives_up_its_end():
    x = noise(2, 100, 20).cumsum(1).reshape(-1, 20)
    assert held_rows(dataset(x, np.repeat([0, 1], 100))).tolist() == [*range(80, 100), *range(180, 200)]


def test_groups_are_held_out_whole():
    people, y = np.arange(300) % 10 * 7919, np.arange(300) % 3
    for seed in range(5):
        held = held_rows(dataset(noise(300, 4), y, people), seed=seed)
        assert 0 < len(held) == 30 * len(set(people[held])) <= 150
    with pytest.raises(OptionError, match="one group"):
        dataset(noise(300, 4), y, y).split(0.2)


def test_in_order_the_last_are_held_out():
    data = dataset(noise(40, 4), np.repeat([0, 1], 20))
    assert held_rows(data, 0.1, in_order=True).tolist() == [18, 19, 38, 39]
    data = dataset(noise(40, 4), np.arange(40) % 2, np.repeat([5, 3, 9, 1], 10))
    assert held_rows(data, 0.2, in_order=True).tolist() == list(range(30, 40))
