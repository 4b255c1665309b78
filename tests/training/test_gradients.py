"""Whole models against jax.grad, however the batch is sliced."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler import pipeline
from onert_train.compiler.lowering.micro_batches import Choices
from onert_train.ops.elementwise import Sigmoid
from tests.random_models import RandomModel
from tests.support import assert_close, classifier_data, classifier_trainer, small_classifier


@pytest.mark.parametrize("seed", range(12))
def test_random_models_match_jax(seed, monkeypatch):
    case = RandomModel(seed)
    samples = int(case.random.integers(1, 12))
    x, y = case.data(samples)
    outputs, loss, gradients = case.answers(x, y)

    def forced(placed, invocations, target):
        """Splits the batch, for which these models are too small of their own accord."""
        replicas = min(target.threads, 2 ** (seed % 2 + 1))
        return [Choices(min(seed % 3 + 1, invocations), replicas), Choices(1, replicas), Choices(1)]

    monkeypatch.setattr(pipeline, "fastest_choices", forced)
    for backend, threads, batch_size in [
        ("reference", 1, 4),
        ("native", 1, 3),
        ("native", 2, 8),
        ("native", 4, 6),
    ]:
        options = {"backends": [backend], "threads": threads}
        trainer = ot.Trainer(
            case.model, loss="mse", optimizer=ot.optimizers.SGD(1), batch_size=batch_size, **options
        )
        before = trainer.weights
        wanted = {name: gradients[name] for name in before}
        assert not any(gradients[name].any() for name in gradients.keys() - before.keys())
        assert_close(dict(enumerate(ot.Session(case.model, **options).run(x))), dict(enumerate(outputs)))
        assert_close(trainer.gradients(x, y), wanted)
        assert trainer.evaluate(x, y)["loss"] == pytest.approx(loss, rel=1e-4)
        assert trainer.step(x, y) == pytest.approx(loss, rel=1e-4)
        assert_close({name: before[name] - after for name, after in trainer.weights.items()}, wanted)


@pytest.mark.parametrize("samples", [1, 4, 7])
def test_a_file_with_its_own_batch_size_takes_any_number_of_samples(samples):
    x, y = classifier_data(samples)
    one, four = (classifier_trainer(small_classifier(batch=batch)) for batch in (1, 4))
    assert_close(four.gradients(x, y), one.gradients(x, y))
    np.testing.assert_allclose(four.predict(x), one.predict(x), rtol=1e-5)


def test_a_model_that_mixes_axis_0_is_run_a_sample_at_a_time():
    b = ot.Builder()
    rows = b.dense(b.input([1, 6]), 6).reshape([3, 2])
    model = b.finish((rows - rows.mean([0], keepdims=True)).reshape([1, 6]))
    trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(), batch_size=4)
    assert trainer.plan.slice_size == 1
    x, y = np.random.default_rng(0).random((2, 4, 6), np.float32)
    singly = [trainer.gradients(x[i : i + 1], y[i : i + 1]) for i in range(4)]
    assert_close(trainer.gradients(x, y), {name: sum(g[name] for g in singly) / 4 for name in singly[0]})


def test_an_output_without_a_batch_axis_is_one_sample():
    b = ot.Builder()
    model = b.finish(b.softmax(b.dense(b.input([1, 4]), 3).reshape([3])))
    x, labels = np.random.default_rng(0).random((5, 4), np.float32), np.arange(5) % 3
    trainer = classifier_trainer(model)
    p = trainer.predict(x).reshape(5, 3)
    assert trainer.step(x, labels) == pytest.approx(-np.log(p[range(5), labels]).mean(), rel=1e-5)


def test_a_weight_trains_through_transposes_and_concatenation():
    b, random = ot.Builder(), np.random.default_rng(0)
    left, right = b.weight(random.random((4, 2)), "left"), b.weight(random.random((4, 1)), "right")
    hidden = b.dense(b.input([1, 4]), 3, kernel=b.concat([left, right]).transpose([1, 0]), bias=False)
    report = ot.gradcheck(b.finish(b.dense(hidden, 4, kernel=b.concat([right, left]), bias=False)))
    assert report.ok
    assert [(check.name, check.norm > 0) for check in report.weights] == [("left", True), ("right", True)]


def test_gradcheck_names_the_weights_behind_a_wrong_rule(monkeypatch):
    b = ot.Builder()
    model = b.finish(b.dense(b.dense(b.input([1, 5]), 4, activation="sigmoid", name="a"), 2, name="b"))
    assert ot.gradcheck(model)
    monkeypatch.setattr(Sigmoid, "gradient", lambda op, dy, y, x: (dy * y * (1.05 - y),))
    report = ot.gradcheck(model)
    assert [check.name for check in report.weights if not check.ok] == ["a/kernel", "a/bias"]
    assert "WRONG" in str(report) and "2 of 4" in str(report)


def test_gradcheck_takes_the_users_own_batch_and_loss():
    assert ot.gradcheck(small_classifier(), *classifier_data(3), loss="sparse_categorical_crossentropy").ok
