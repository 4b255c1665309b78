"""Named classes, and tables as data sets."""

from dataclasses import replace

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import find_classes, load_data, load_inputs, load_validation
from onert_train.ir import FLOAT32, INT32, Graph, Operand, TensorType
from onert_train.ir.errors import DataError, OptionError


def model_of(units=3, shape=(2,), dtype=FLOAT32, **fields):
    x, y = TensorType(dtype, (1, *shape)), TensorType(FLOAT32, (1, units))
    return ot.Model(
        "model", Graph((Operand(x, name="x"), Operand(y, name="y")), (), (0,), (1,)), (), None, **fields
    )


@pytest.fixture
def table(tmp_path):
    def table(*lines):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("\n".join(lines) + "\n")
        return path

    return table


@pytest.fixture
def labelled(table):
    return lambda labels: table(
        "a,b,label", *(f"{at},0.5,{label}" for at, label in enumerate(labels.split()))
    )


@pytest.mark.parametrize(
    ("labels", "units", "known", "numbers", "classes"),
    [
        ("c10 c2 a", 3, "", [2, 1, 0], "a c2 c10"),
        ("2 0 2", 3, "", [2, 0, 2], ""),
        ("cat dog", 3, "dog bird cat", [2, 0], "dog bird cat"),
        ("2 0", 3, "dog bird cat", [2, 0], "dog bird cat"),
        ("8 3 -1", 3, "-1 8 3", [1, 2, 0], "-1 8 3"),
        ("0 2", 3, "open shut 2", [0, 2], "open shut 2"),
        ("spam ham", 1, "", [[1], [0]], "ham spam"),
        ("spam ham", 1, "spam ham", [[0], [1]], "spam ham"),
        ("2.5 7", 1, "", [[2.5], [7]], ""),
    ],
)
def test_labels_map_to_the_models_classes(labelled, labels, units, known, numbers, classes):
    train, _ = load_data(labelled(labels), model_of(units, classes=tuple(known.split())))
    _, [y] = train
    assert (y[:].tolist(), train.classes) == (numbers, tuple(classes.split()))
    assert y.dtype == (FLOAT32 if units == 1 else INT32)


@pytest.mark.parametrize(
    ("labels", "known", "message"),
    [
        ("a b", "", "2 class.*the model has 3.*`new_head.*`add_classes"),
        ("0 1 3", "", "line 4 has label 3.*`new_head"),
        ("1 2 3", "", "count from 1"),
        ("0 0.5", "", "line 3 has label 0.5"),
        ("a d", "a b c", "line 3 has the class 'd'.*`add_classes"),
        ("3 1", "3 5 8", "line 3 has the class '1'"),
    ],
)
def test_labels_that_do_not_fit(labelled, labels, known, message):
    with pytest.raises(DataError, match=message):
        load_data(labelled(labels), model_of(classes=tuple(known.split())))


def test_finding_classes(labelled, tmp_path):
    assert find_classes(labelled("10 2 2.0")) == ("2", "10")
    for y, classes in ([5, 3, 5], ("3", "5")), (np.eye(3), ("0", "1", "2")):
        np.savez(tmp_path / "a.npz", x=np.zeros((3, 2)), y=y)
        assert find_classes(tmp_path / "a.npz") == classes
    with pytest.raises(DataError, match="not classes"):
        find_classes(labelled("0.5 1"))


def test_a_split_holds_out_some_of_each_class_but_never_its_last(labelled):
    data, _ = load_data(labelled("a " * 20 + "b " * 10 + "c"), model_of())
    for seed in range(5):
        train, held = data.split(0.2, seed)
        assert set(held.y[0][:]) == {0, 1} and held.size <= 11
        assert (train.classes, held.preprocessing) == (data.classes, data.preprocessing)
    assert set(data.split(0.9)[0].y[0][:]) == {0, 1, 2}


def test_a_row_fills_a_window(table):
    path = table("1,2,3,4,5,6,0", "7,8,9,10,11,12,1")
    train, _ = load_data(path, model_of(shape=(3, 2)), label_column=-1, mean=[1, 2])
    assert train.x[0][:1].tolist() == [[[0, 0], [2, 2], [4, 4]]]
    with pytest.raises(DataError, match=r"6 column.*\[5\]"):
        load_data(path, model_of(shape=(5,)), label_column=-1)
    with pytest.raises(OptionError, match="for images"):
        load_data(path, model_of(shape=(3, 2)), label_column=-1, augment="flip")


def test_tokens_must_be_whole(table):
    assert load_inputs(table("1,2", "3,4"), model_of(dtype=INT32))[0][:].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(DataError, match=r"line 2 holds 3\.5"):
        load_inputs(table("1,2", "3.5,4"), model_of(dtype=INT32))


def test_columns_are_matched_by_name(table):
    train, _ = load_data(table("q,a,b", "1,2,3", "0,4,5"), model_of(), label_column=0)
    model = replace(model_of(), preprocessing=train.preprocessing)
    for lines in ("b,a,q", "3,2,1"), ("q,b,a", "1,3,2"), ("1,2,3", ""):
        [x], [y] = load_validation(table(*lines), model)
        assert (x[:].tolist(), y[:].tolist()) == ([[2, 3]], [1])
    for lines in ("B,_a", "3,2"), ("b,q,a", "3,1,2"), ("2,3", ""), ("1,2,3", ""), ("a,b,label", "2,3,cat"):
        assert load_inputs(table(*lines), model)[0][:].tolist() == [[2, 3]]
    with pytest.raises(DataError, match="no input column named 'b'"):
        load_validation(table("q,a,c", "1,2,3"), model)
    for header in "id,b,q,a", "id,a,b,q":
        with pytest.raises(DataError, match="another order"):
            load_validation(table(header, "0,3,1,2"), model)
