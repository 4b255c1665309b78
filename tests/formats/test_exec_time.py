"""exec_time.json: onert's files and ours."""

import json
from pathlib import Path

import pytest

import onert_train as ot
from onert_train.formats.state.exec_time import (
    UNSUPPORTED,
    ExecTimes,
    Key,
    layer_key,
    operator_name,
    transfer_key,
)

SAMPLES = Path(__file__).parent / "samples"
KEY = Key("xla", "Conv2D")


def times_of(*pairs):
    times = ExecTimes()
    for pair in pairs:
        times.record(KEY, *pair)
    return times


def test_a_file_of_the_onert_wheel_is_read():
    times = ExecTimes.read(SAMPLES / "exec_time-onert.json")
    assert times.lookup(layer_key("native", operator_name("CONV_2D"), False, False), 512) == 470
    assert times.lookup(layer_key("native", operator_name("FULLY_CONNECTED"), False, False), 140) == 91.5
    assert times.lookup(layer_key("native", operator_name("MAX_POOL_2D"), False, False), 160) == 4
    assert times.lookup(layer_key("native", "Conv2D", False, True), 512) is None
    assert times.lookup(layer_key("native", "Conv2D", True, False), 512) is None


def test_version_1_is_read_and_written_back_whole(tmp_path):
    sample = SAMPLES / "exec_time-v1.json"
    times = ExecTimes.read(sample)
    stored = json.loads(sample.read_text())
    size, time = stored["cpu"]["xla"]["0"][0]
    assert times.lookup(transfer_key("native", "xla"), size) == time
    times.write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == stored


def test_repeats_are_averaged_unless_support_changes():
    assert times_of((8, 10), (8, 30)).lookup(KEY, 8) == 20
    assert times_of((8, 10), (8, UNSUPPORTED)).lookup(KEY, 8) == UNSUPPORTED
    assert times_of((8, UNSUPPORTED), (8, 10)).lookup(KEY, 8) == 10


def test_other_sizes_are_interpolated():
    times = times_of((100, 10), (200, 30), (250, UNSUPPORTED), (400, 40))
    assert [times.lookup(KEY, size) for size in (0, 75, 150, 300, 600)] == [1, 5, 20, 35, 50]
    assert times_of((100, 10)).lookup(KEY, 999) == 10
    assert times_of((100, 10), (101, 9)).lookup(KEY, 999) == 9
    assert times_of((100, UNSUPPORTED)).lookup(KEY, 999) == UNSUPPORTED


def test_whole_runs_are_replaced_by_setting():
    times = ExecTimes()
    times.replace_runs("one", {"0=xla": 5, "0=native": 7})
    times.replace_runs("two", {"0=xla": 3})
    times.replace_runs("one", {"0=xla": 9.4})
    assert (times.runs("one"), times.runs("two"), times.runs("three")) == ({"0=xla": 9}, {"0=xla": 3}, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"cpu": {"Add": {"0": [[1, ', "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (b"[]", "top level must be an object"),
        (b'{"cpu": 3}', "'cpu' must be an object"),
        (b'{"cpu": {"Add": {"2": []}}}', "'Add' of 'cpu' must map"),
        *(
            (b'{"cpu": {"Add": {"0": [%s]}}}' % pair, "pairs of whole numbers")
            for pair in (b"[1]", b"[1, -1]", b"[1, NaN]", b"[1, true]", b'[1, "2"]', b"4")
        ),
        (b'{"onert_train": {"version": {"0": [[0, 2]]}}}', "version 2.*Upgrade"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "times.json").write_bytes(content)
    with pytest.raises(ot.Error, match=message):
        ExecTimes.read(tmp_path / "times.json")
