"""Resuming after the data, the classes or the selection of weights has changed, and beside another run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import load_data
from onert_train.training.checkpoints.provenance import sample_digests, was_trained_on
from tests.support import assert_identical, classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(40)
RUN = {"epochs": 2, "checkpoint": "run", "resume": True, "progress": False}
VERSION_1 = Path(__file__).parents[1] / "formats/samples/checkpoint-v1.safetensors"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(array, at):
    array = array.copy()
    array[at] = array[at] == 0
    return array


def data_set(**reading):
    np.savez("data.npz", x=X, y=Y)
    return load_data("data.npz", small_classifier(), **reading)[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((X, Y), (X, changed(Y, 2))),
        ((X, Y), (changed(X, (2, 5, 5, 1)), Y)),
        ((X, Y), (X, Y, changed(np.ones(40), 2))),
        ((X[:39], Y[:39]), (X, Y)),
        ([(X[:8], Y[:8]), (X[8:], Y[8:])], [(X[:8], Y[:8]), (X[8:], changed(Y[8:], 2))]),
    ],
    ids=["label", "pixel", "weight", "added", "batches"],
)
def test_a_finished_run_learns_changed_data_as_a_new_run_from_its_weights_would(first, second):
    def make():
        return classifier_trainer(optimizer=ot.optimizers.Adam(ot.optimizers.cosine_decay(0.01, 4)))

    make().fit(first, shuffle=False, **RUN)
    wanted, resumed, again = make(), make(), make()
    wanted.load_checkpoint("run", weights_only=True)
    wanted.fit(second, epochs=2, shuffle=False, progress=False)
    with pytest.warns(UserWarning, match="training data has changed"):
        resumed.fit(second, shuffle=False, **RUN)
    again.fit(second, shuffle=False, **RUN)
    assert_identical(resumed.weights, wanted.weights)
    assert_identical(again.weights, wanted.weights)


def test_digests_tell_apart_signs_places_and_columns():
    rows = np.array([[1, 2], [-1, -2], [2, 1], [1, 2], [0, 0]], np.float32)
    digests = sample_digests([rows], 5)
    assert (len(set(digests)), digests[0]) == (4, digests[3])
    assert sample_digests([rows[:1], rows[1:2]], 1) != sample_digests([rows[1:2], rows[:1]], 1)


@pytest.mark.filterwarnings("ignore:the .* data has changed")
def test_nothing_that_a_run_ever_trained_on_is_held_out():
    classifier_trainer().fit(X[:20], Y[:20], validation=(X[30:], Y[30:]), **RUN)
    classifier_trainer().fit(X[10:25], Y[10:25], validation=(X[25:], Y[25:]), **RUN)
    assert was_trained_on(Path("run"), [X]).tolist() == [True] * 25 + [False] * 15
    content = Path("run").read_bytes()
    with pytest.raises(ot.Error, match="has trained on 3 of the samples that are now held out"):
        classifier_trainer().fit(X[10:25], Y[10:25], validation=(X[:3], Y[:3]), **RUN)
    assert Path("run").read_bytes() == content


def test_validation_that_overlapped_from_the_start_resumes():
    for epochs in (1, 2):
        history = classifier_trainer().fit(X, Y, validation=(X[:9], Y[:9]), **RUN | {"epochs": epochs})
    assert history.epochs == range(1, 3)


def test_a_best_score_is_not_kept_for_other_validation_data():
    classifier_trainer().fit(X[:20], Y[:20], validation=(X[20:30], Y[20:30]), patience=1, **RUN)
    with pytest.warns(UserWarning, match="validation data has changed"):
        history = classifier_trainer().fit(X[:20], Y[:20], validation=(X[30:], Y[30:]), patience=1, **RUN)
    assert history.best_epoch > 2


def test_a_checkpoint_that_lists_no_samples_is_not_resumed_on_another_split():
    train, held_out = data_set().split(0.2)
    with pytest.raises(ot.Error, match="does not list them"):
        classifier_trainer().fit(train, validation=held_out, resume=VERSION_1)


def test_other_preprocessing_is_refused():
    classifier_trainer().fit(data_set(scale=0.5), **RUN)
    with pytest.raises(ot.Error, match=r"its scale was 0\.5, and is now 2"):
        classifier_trainer().fit(data_set(scale=2), **RUN)


def test_classes_keep_their_names_and_order():
    def named(names):
        return classifier_trainer(small_classifier().with_classes(list(names)))

    named("abc").fit(X, Y, **RUN)
    with pytest.raises(ot.Error, match="output 2 learnt 'c', and would now be 'd'"):
        named("abd").fit(X, Y, **RUN)
    named("abd").load_checkpoint("run", weights_only=True)
    with pytest.raises(ot.Error, match="output 0 learnt 'a'"):
        named("bac").load_checkpoint("run", weights_only=True)


@pytest.mark.parametrize("resumes", [False, True])
def test_the_default_selection_gives_way_to_a_checkpoints(resumes):
    first, second = classifier_trainer(trainable=["head", "conv/bias"]), classifier_trainer()
    first.fit(X, Y, **RUN)
    first.fit(X, Y, progress=False)
    with pytest.warns(UserWarning, match="trained 3 weight"):
        if resumes:
            second.fit(X, Y, **RUN | {"epochs": 3})
        else:
            second.load_checkpoint("run")
            second.fit(X, Y, progress=False)
    assert_identical(second.weights, first.weights)


@pytest.mark.parametrize("format", ["safetensors", "c", "onert"])
def test_a_constant_that_an_earlier_default_trained_trains_on(format):
    b = ot.Builder()
    scores = b.dense(b.dense(b.flatten(b.input([1, 6, 6, 2])), 8, activation="relu"), 3).sigmoid()
    classifier_trainer(b.finish(scores * np.float32([8, 16, 32])), loss="mse").export("model.tflite")
    model, y = ot.load("model.tflite"), np.ones((40, 3))
    first = classifier_trainer(model, loss="mse", trainable=[x.name for x in ot.list_weights(model)])
    second = classifier_trainer(model, loss="mse")
    first.step(X, y)
    first.save_checkpoint("run", format=format)
    with pytest.warns(UserWarning, match="trained 5 weight.* in place of the 4"):
        second.load_checkpoint("run")
    assert first.step(X, y) == second.step(X, y)
    assert_identical(second.weights, first.weights)


def test_a_checkpoint_has_one_run_at_a_time():
    class Intruder(ot.Callback):
        def on_epoch(self, trainer, record):
            with pytest.raises(ot.Error, match="another run is using run"):
                classifier_trainer().fit(X, Y, **RUN)
            with pytest.raises(ot.Error, match="another run is using link"):
                classifier_trainer().save_checkpoint("link")
            trainer.save_checkpoint("run")

    Path("link").symlink_to("run")
    classifier_trainer().fit(X, Y, callbacks=[Intruder()], **RUN)
    assert {each.name for each in Path().iterdir()} == {"link", "run", "run.previous"}


def test_a_killed_run_frees_its_checkpoint():
    script = "from onert_train.files.atomic import *\nwith locked(Path('run')): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ot.Error, match="another run"):
            classifier_trainer().fit(X, Y, **RUN)
        other.kill()
    assert classifier_trainer().fit(X, Y, **RUN).epochs == range(1, 3)
