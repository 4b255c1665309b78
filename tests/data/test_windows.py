import tracemalloc

import numpy as np
import pandas as pd
import pytest

import onert_train as ot
from onert_train.data import load_data
from onert_train.files.resident import limiting
from onert_train.ir.errors import DataError, OptionError


def network(*shape, units=2, unfolds=None):
    net = ot.Builder()
    x = net.input([1, *shape])
    x = x.reshape((1, *unfolds)).transpose((0, 2, 1)) if unfolds else x
    return net.finish(net.dense(net.flatten(x), units))


def steps(count, **columns):
    """Column a tells the row's number."""
    rows = np.arange(count)
    return pd.DataFrame({"a": rows + 0.5, "b": np.sin(rows), "c": np.cos(rows), **columns})


def firsts(data):
    return data.x[0][:].reshape(data.size, -1)[:, 0].astype(int).tolist()


@pytest.mark.parametrize(
    ("model", "options", "is_transposed"),
    [
        (network(4, 3), {}, False),
        (network(3, 4), {}, True),
        (network(4, 3, 1), {}, False),
        (network(3, 1, 4), {}, True),
        (network(12, unfolds=(3, 4)), {}, True),
        (network(12), {"window_layout": "steps-first"}, False),
        (network(12), {"window_layout": "channels-first"}, True),
    ],
)
def test_windows_take_the_models_layout_and_are_scaled_by_channel(model, options, is_transposed):
    frame = steps(10, label=0)
    data, _ = load_data(frame, model, window=4, hop=3, mean=[1, 2, 3], **options)
    wanted = np.stack([frame.to_numpy()[at : at + 4, :3] - [1, 2, 3] for at in (0, 3, 6)])
    wanted = wanted.transpose(0, 2, 1) if is_transposed else wanted
    np.testing.assert_allclose(data.x[0][:].ravel(), wanted.ravel(), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network(12), {"window": 4}, "window_layout"),
        (network(3, 3), {"window": 3}, "window_layout"),
        (network(3, 4), {"window": 4, "window_layout": "steps-first"}, "cannot be"),
        (network(3, 4), {}, "window=4"),
        (network(3, 4), {"window": 5}, "window=4"),
        (network(3, 4), {"hop": 2}, "need `window`"),
        (network(3, 40), {"window": 40}, "longest run has 10"),
    ],
)
def test_what_cannot_be_windowed(model, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        load_data(steps(10, label=0), model, **options)


@pytest.mark.parametrize("classes", [("sit", "walk"), (0, 1)])
def test_no_window_crosses_a_group_a_class_or_a_skipped_row(tmp_path, classes):
    frame = steps(24, take=[7] * 6 + [3] * 18, label=[classes[0]] * 13 + [classes[1]] * 11)
    frame.loc[18, "b"] = np.nan
    frame.to_csv(path := tmp_path / "steps.csv", index=False)
    data, _ = load_data(path, network(4, 3), window=4, hop=2, group_column="take", skip_bad=True)
    assert firsts(data) == [0, 2, 6, 8, 13, 19]
    assert data.class_numbers().tolist() == [0, 0, 0, 0, 1, 1]


def test_a_measurement_is_that_of_the_last_step():
    data, _ = load_data(steps(9, target=np.arange(9) * 3), network(4, 3, units=1), window=4)
    assert data.y[0][:].ravel().tolist() == [9, 15, 21]


def test_a_folders_recordings_are_held_out_whole(tmp_path):
    for number, part in steps(80).groupby(np.arange(80) // 10):
        (folder := tmp_path / ("sit", "walk")[number % 2]).mkdir(exist_ok=True)
        part.to_csv(folder / f"{number}.csv", index=False)
    train, held = load_data(tmp_path, network(4, 3), window=4, hop=1)[0].split(0.2)
    assert train.size + held.size == 8 * 7 and set(held.class_numbers()) == {0, 1}
    assert {row // 10 for row in firsts(train)}.isdisjoint(row // 10 for row in firsts(held))


@pytest.mark.parametrize(("seed", "in_order"), [(0, False), (1, False), (0, True)])
def test_without_recordings_no_step_is_on_both_sides(seed, in_order):
    data, _ = load_data(steps(600, label=np.arange(600) // 300), network(8, 3), window=8, hop=1)
    train, held = data.split(0.2, seed, in_order=in_order)
    assert abs(np.subtract.outer(firsts(train), firsts(held))).min() == 8
    assert set(held.class_numbers()) == {0, 1} and train.size > data.size / 2


@pytest.mark.thorough
def test_a_folder_of_many_recordings_is_not_held_in_memory(tmp_path):
    def held(recordings):
        (folder := tmp_path / str(recordings)).mkdir()
        for at in range(recordings):
            rows = "".join(f"{at},{step},{'ab'[at % 2]}\n" for step in range(2000))
            (folder / f"{at}.csv").write_text(f"u,v,label\n{rows}")
        tracemalloc.start()
        with limiting(2**30):
            data, _ = load_data(folder, model, window=200, hop=200)
        nbytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert np.array_equal(data.x[0][:][:, 0, 0], np.repeat(range(recordings), 10))
        assert np.array_equal(data.class_numbers(), np.repeat(np.arange(recordings) % 2, 10))
        return nbytes

    net = ot.Builder()
    model = net.finish(net.dense(net.flatten(net.input([1, 200, 2])), 2))
    held(2)  # Imports.
    assert held(40) < 40 * 2000 * 4  # The rows alone take 20 bytes each.
