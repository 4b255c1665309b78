"""A further kind of data is one entry in the table, with its own settings, target fields and augmentation."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import load_data, source
from onert_train.data.kinds import Inputs, Kind, Split
from onert_train.data.preprocessing import Preprocessing, setting, whole
from onert_train.data.view import SampleView
from tests.support import classifier_data, small_classifier

SIGNALS = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)


@dataclass(frozen=True)
class SignalPreprocessing(Preprocessing):
    rate: int | None = setting(partial(whole, 1, 48_000), "a sample rate")


def roll(sample, random):
    sample[...] = np.roll(sample, random.integers(8))


def signal_inputs(model, asked):
    x, mask = (
        SampleView(each, "signals", each.dtype, (8,), augment=(roll,)) for each in (SIGNALS, SIGNALS > 0)
    )
    count = SampleView((SIGNALS > 0).sum(1), "signals", np.dtype(np.int32), ())
    asked = SignalPreprocessing.of(asked)
    return Inputs([x], replace(asked, rate=asked.rate or 8000), targets={"mask": mask, "count": count})


@pytest.fixture
def load(tmp_path, monkeypatch):
    kind = Kind("signals", lambda _: (Split("file", signal_inputs, list), None), (), SignalPreprocessing)
    monkeypatch.setattr(source, "KINDS", (kind, *source.KINDS))
    return lambda **saved: load_data(tmp_path, replace(small_classifier(), preprocessing=saved))[0]


def test_a_kind_records_and_checks_its_own_settings(load):
    assert load().preprocessing == {"rate": 8000}
    assert load(rate=100, scale=2).preprocessing == {"rate": 100, "scale": 2}
    with pytest.raises(ot.Error, match="rate"):
        load(rate=0)


def test_inputs_and_targets_are_augmented_alike(load):
    train, held_out = load().split(0.25)
    x, mask, count = (view.for_epoch(1, 2)[:] for view in train.x + train.y)
    assert (mask.dtype, count.dtype) == (bool, np.int32)
    assert not np.array_equal(x, train.x[0][:])
    assert np.array_equal(mask, x > 0)
    assert np.array_equal(count, mask.sum(1))
    assert np.array_equal(held_out.targets["mask"].for_epoch(1, 2)[:], held_out.x[0][:] > 0)


def test_a_pair_of_arrays_reads_as_its_npz(tmp_path):
    model = small_classifier()
    x, y = classifier_data(20)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    ours, theirs = (load_data(data, model, scale=2)[0] for data in ((x, y), tmp_path / "a.npz"))
    for a, b in zip(ours.x + ours.y, theirs.x + theirs.y, strict=True):
        np.testing.assert_array_equal(a[:], b[:], strict=True)
