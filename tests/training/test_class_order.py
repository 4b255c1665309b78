import numpy as np
import pytest

import onert_train as ot
from onert_train.data import load_data
from onert_train.training import answers
from tests.support import classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(150)


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    trainer = classifier_trainer(small_classifier(), optimizer=ot.optimizers.Adam(0.03))
    assert trainer.fit(X, Y, epochs=25, progress=False)["accuracy"][-1] > 0.9
    trainer.export(path := tmp_path_factory.mktemp("model") / "unnamed.tflite")
    return ot.load(path)


def dataset(model, labels, path):
    np.savez(path, x=X, y=labels)
    return load_data(path, model)[0]


@pytest.mark.parametrize("is_tight", [False, True])
def test_classes_in_another_order_are_refused_also_under_the_smallest_budget(unnamed, is_tight, tmp_path):
    with pytest.raises(ot.BudgetError) as caught:
        classifier_trainer(unnamed, memory_budget=1)
    trainer = classifier_trainer(unnamed, memory_budget=caught.value.smallest_bytes if is_tight else None)
    data = dataset(unnamed, np.array(["fly", "ant", "bee"])[Y], tmp_path / "data.npz")
    for _ in range(2):
        with pytest.raises(ot.Error, match=r"'fly', 'ant', 'bee'"):
            trainer.fit(data, progress=False)
    assert trainer.steps == 0


def test_the_order_is_checked_once_for_each_data_set(unnamed, tmp_path, monkeypatch):
    checked, trainer = [], classifier_trainer(unnamed)
    monkeypatch.setattr(
        answers, "require_class_order", lambda model, data, runtime: checked.append(data.size)
    )
    data = dataset(unnamed, Y, tmp_path / "data.npz")
    for each in (data, data, data.subset(np.arange(30)), data):
        trainer.fit(each, progress=False)
    assert checked == [150, 30]
