import threading

import pytest

from onert_train.data import batching
from tests.support import assert_identical, classifier_data, classifier_trainer


def test_slow_batches_are_read_one_ahead_in_order_and_errors_arrive(monkeypatch):
    monkeypatch.setattr(batching, "_SLOW_SECONDS", -1)

    def batches():
        for number in range(6):
            yield number, threading.current_thread() is threading.main_thread()
        raise OSError("the disk is gone")

    seen = []
    with pytest.raises(OSError, match="disk"):
        for batch in batching.prefetched(batches()):
            seen.append(batch)
    assert [number for number, _ in seen] == list(range(6)) and not seen[-1][1]


def test_reading_ahead_changes_no_bit(monkeypatch):
    plain, ahead = classifier_trainer(), classifier_trainer()
    plain.fit(*classifier_data(60), progress=False)
    monkeypatch.setattr(batching, "_SLOW_SECONDS", -1)
    ahead.fit(*classifier_data(60), progress=False)
    assert_identical(ahead.weights, plain.weights)
