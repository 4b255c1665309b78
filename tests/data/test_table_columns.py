"""Which column is which, which rows are data, and which labels are one class."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data, load_inputs, load_validation
from onert_train.data.tables import read_table
from tests.data.test_classes import model_of

X = np.random.default_rng(0).normal(size=(30, 2)).round(2).astype(np.float32)
INPUTS = {"a": X[:, 0], "b": X[:, 1]}
NAMES, SEXES = ["sit", "run", "walk"] * 10, ["male", "female"] * 15
MODEL = model_of(classes=("sit", "run", "walk"))


@pytest.fixture
def table(tmp_path):
    def table(**columns):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        pd.DataFrame(columns).to_csv(path, index=False)
        return path

    return table


def trained(path, **reading):
    return replace(MODEL, preprocessing=load_data(path, MODEL, **reading)[0].preprocessing)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age": X[:, 0], "sex": SEXES, "price": X[:, 1]}, "'sex'.*'price'.*`label_column"),
        ({"sex": SEXES, "age": X[:, 0], "price": X[:, 1]}, "'sex'.*'price'.*`label_column"),
        ({"survived": [0, 1, 1] * 10, **INPUTS, "sex": SEXES}, "'sex'.*'survived'.*`label_column"),
        ({**INPUTS, "sex": SEXES, "label": NAMES}, "'sex'.* holds words.*ignore_columns=.2"),
    ],
)
def test_an_input_in_words_is_neither_taken_for_the_labels_nor_dropped(table, columns, message):
    with pytest.raises(ot.Error, match=message):
        read_table(table(**columns))


def test_words_that_are_clearly_the_labels(table):
    for columns in (
        {"move": NAMES, "x0": X[:, 0], "y0": X[:, 1]},
        {"a": X[:, 0], "Activity": NAMES, "b": X[:, 1]},
    ):
        assert find_classes(table(**columns)) == ("run", "sit", "walk")
    assert load_data(table(a=X[:, 0], move=NAMES, b=X[:, 1]), MODEL)[0].y[0][:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "counter",
    [
        {"PassengerId": range(1, 31)},
        {"id": np.random.default_rng(0).permutation(99)[:30]},
        {"timestamp": 1709287200000 + np.arange(30) ** 2},
        {"n": np.arange(30) * 0.02, "time": np.arange(30) // 2},
    ],
)
def test_columns_that_count_rows_are_left_out(table, counter):
    data, _ = load_data(table(**counter, **INPUTS, label=NAMES), MODEL)
    np.testing.assert_array_equal(data.x[0][:], X)


def test_a_counter_that_the_model_was_trained_on_stays(table):
    model = replace(MODEL, preprocessing={"columns": ["id", "a"]})
    assert load_inputs(table(id=range(30), a=X[:, 0]), model)[0][:][:, 0].tolist() == list(range(30))


@pytest.mark.parametrize("labels", [[""] * 30, NAMES[:20] + [""] * 10, [1] * 29 + [""]])
def test_rows_to_predict_need_no_labels(table, labels):
    for model in MODEL, trained(table(**INPUTS, label=NAMES)):
        np.testing.assert_array_equal(load_inputs(table(**INPUTS, label=labels), model)[0][:], X)


def test_an_unfilled_column_of_any_name_is_what_to_predict(table):
    np.testing.assert_array_equal(load_inputs(table(**INPUTS, move=["?"] * 30), MODEL)[0][:], X)


def test_soft_labels_stay_values_for_a_model_with_names(table):
    data, _ = load_data(table(**INPUTS, label=[0, 0.5, 1] * 10), model_of(1, classes=("no", "yes")))
    assert data.y[0][:3].tolist() == [[0], [0.5], [1]]


def test_groups_are_no_input_and_may_be_absent_later(table):
    path = table(who=np.repeat(range(5), 6), **INPUTS, label=NAMES)
    data, _ = load_data(path, MODEL, group_column="who")
    assert [len(set(each)) for each in (data.groups, data.groups[:6])] == [5, 1]
    assert data.subset(np.array([7, 0])).groups.tolist() == data.groups[[7, 0]].tolist()
    model = trained(path, group_column="who")
    for other in path, table(**INPUTS, label=NAMES):
        np.testing.assert_array_equal(load_inputs(other, model)[0][:], X)
        np.testing.assert_array_equal(load_validation(other, model, group_column="who").x[0][:], X)


@pytest.mark.parametrize("name", ["{}_{}", "t{1}.{0}", "imu2_{}[{}]"])
@pytest.mark.parametrize("is_time_major", [True, False])
def test_a_header_gives_the_order_of_a_window(table, name, is_time_major):
    window = np.arange(12).reshape(3, 4)
    cells = [(axis, step) for axis in range(3) for step in range(4)]
    cells.sort(key=lambda cell: cell[is_time_major])
    path = table(**{name.format("xyz"[axis], step): [window[axis, step]] for axis, step in cells})
    for wanted in window, window.T:
        np.testing.assert_array_equal(load_inputs(path, model_of(shape=wanted.shape))[0][:], [wanted])


@pytest.mark.parametrize("names", [("1.1", "1.2", "1.10"), ("007", "010", "100")])
def test_numbers_that_are_names_keep_their_spelling(table, names):
    path = table(**INPUTS, label=names * 10)
    assert set(find_classes(path)) == set(names)
    assert load_data(path, model_of(classes=names))[0].y[0][:3].tolist() == [0, 1, 2]
    np.testing.assert_allclose(load_data(path, model_of(1))[0].y[0][:3].flat, list(map(float, names)))


def test_a_last_row_is_a_footer_only_if_it_sums_up(table):
    def size(*last):
        return len(
            read_table(table(a=[*X[:, 0], last[0]], b=[*X[:, 1], last[1]], label=[*NAMES, "average"])).lines
        )

    assert (size(*X.mean(axis=0).round(3)), size(1.5, 0.75)) == (30, 31)


def test_spellings_match_the_models_classes(table):
    def numbers(labels, *classes):
        return load_data(table(**INPUTS, label=labels * 10), model_of(classes=classes))[0].y[0][:3].tolist()

    assert numbers(["Hot dog", "CAT", "cat"], "cat", "x", "hot_dog") == [2, 0, 0]
    assert numbers(["CO", "Co", "Fe"], "Co", "fe", "CO") == [2, 0, 1]
    assert numbers(["cat"] * 3, "crane", "crane", "cat") == [2, 2, 2]
    with pytest.raises(ot.Error, match="could be the model's class 0 or 1"):
        numbers(["cat", "cat", "crane"], "crane", "crane", "cat")
    with pytest.raises(ot.Error, match=r"count from 1.*class_names=.1,2,3"):
        numbers([1, 2, 3], "a", "b", "c")


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_an_array_of_names(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", x=X, y=np.array(["Sit", *NAMES[1:]], dtype))
    assert load_data(tmp_path / "a.npz", MODEL)[0].y[0][:].tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize("labels", [NAMES, [0, 1, 2] * 10])
def test_a_few_bad_rows_may_be_skipped(table, labels):
    a, labels = [*X[:5, 0], "", *X[6:, 0]], [*labels[:29], "NaN" if labels is NAMES else "l"]
    with pytest.raises(ot.Error, match=r"line 7: .*`skip_bad"):
        read_table(path := table(a=a, b=X[:, 1], label=labels))
    found = read_table(path, skip_bad=True)
    assert (found.bad_lines, len(found.label_names)) == ([7, 31], 3)
    np.testing.assert_array_equal(found.features, np.delete(X, [5, 29], axis=0))
    with pytest.raises(ot.Error, match=r"6 of the 30 rows .* The first: .*line 7"):
        read_table(table(a=a, b=[*X[:20, 1], *"????", *X[24:, 1]], label=labels), skip_bad=True)


def test_nan_is_never_held_out(tmp_path):
    spoilt = np.where(np.arange(30)[:, None] == 3, np.nan, X)
    np.savez(tmp_path / "a.npz", x=X, y=NAMES, x_test=spoilt, y_test=NAMES)
    with pytest.raises(ot.Error, match=r"x_test.*sample 3 holds NaN"):
        load_data(tmp_path / "a.npz", MODEL)
    np.savez(tmp_path / "a.npz", x=spoilt, y=NAMES)
    data, _ = load_data(tmp_path / "a.npz", MODEL)
    assert all(np.isfinite(data.split(0.5, seed)[1].x[0][:]).all() for seed in range(6))


def test_a_models_own_normalisation_is_not_applied_twice(tmp_path):
    model = model_of(shape=(4, 4, 3), preprocessing={"mean": [127.5], "std": [127.5]})
    np.save(tmp_path / "x.npy", np.full((2, 4, 4, 3), 255.0))
    assert (load_inputs(tmp_path / "x.npy", model)[0][:] == 1).all()
    np.save(tmp_path / "x.npy", np.ones((2, 4, 4, 3)))
    with pytest.raises(ot.Error, match="scale=1"):
        load_inputs(tmp_path / "x.npy", model)
    assert (load_inputs(tmp_path / "x.npy", model, scale=1)[0][:] == 1).all()


def test_a_trainer_matches_pandas_by_name():
    net = ot.Builder()
    model = net.finish(net.dense(net.input([1, 2]), 3, activation="softmax"))
    model = model.with_classes(MODEL.classes).with_preprocessing({"columns": ["a", "b"]})
    frame, y = pd.DataFrame({"label": NAMES, "B": X[:, 1], "a": X[:, 0]}), np.arange(30) % 3
    for loss, numbers in ("sparse_categorical_crossentropy", y), ("categorical_crossentropy", np.eye(3)[y]):
        trainer = ot.Trainer(model, loss=loss, optimizer=ot.optimizers.SGD(0.1), threads=1)
        assert trainer.evaluate(frame, frame.label) == trainer.evaluate(X, numbers)
    np.testing.assert_array_equal(ot.Session(model).run(frame), ot.Session(model).run(X))
    with pytest.raises(ot.Error, match="one column named 'b'"):
        trainer.predict(frame.rename(columns={"B": "c"}))
