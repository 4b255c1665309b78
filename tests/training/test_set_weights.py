import numpy as np
import pytest

import onert_train as ot
from tests.formats import test_quantized_tflite as quantized
from tests.support import assert_identical, classifier_data, classifier_trainer, small_classifier

X, Y = classifier_data(8)


@pytest.mark.parametrize("backend", ["native", "reference", "xla"])
def test_training_goes_on_as_in_a_new_trainer(backend):
    new, used = (
        classifier_trainer(
            small_classifier(seed), optimizer=ot.optimizers.Adam(accumulate=2), backends=[backend]
        )
        for seed in (0, 1)
    )
    for _ in range(3):  # Leaves moments, and a pending batch.
        used.step(X, Y)
    used.set_weights({name: x.astype(np.float64) for name, x in new.weights.items()})
    for trainer in (new, used) * 2:
        trainer.step(X, Y)
    assert_identical(used.weights, new.weights)
    assert used.steps == 5


def test_the_others_stay_and_the_callers_array_is_copied():
    trainer = classifier_trainer()
    before = trainer.weights
    name = next(iter(before))
    ones = np.ones_like(before[name])
    trainer.set_weights({name: ones})
    ones[...] = 2
    assert_identical(trainer.weights, {**before, name: ones / 2})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:1], "has the shape"),
        (lambda x: x.astype(np.int8), "holds int8"),
        (lambda x: None, "holds object"),
        (lambda x: [[1.0], []], "not an array"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x.astype(np.float64) + 1e300, "infinite or NaN in float32"),
    ],
)
def test_one_bad_value_changes_nothing(spoil, message):
    trainer = classifier_trainer()
    before = trainer.weights
    last = list(before)[-1]
    with pytest.raises(ot.Error, match=f"{last!r}.*{message}"):
        trainer.set_weights({**{name: x + 1 for name, x in before.items()}, last: spoil(before[last])})
    assert_identical(trainer.weights, before)


def test_frozen_and_unnamed_weights_are_refused():
    weights, trainer = classifier_trainer().weights, classifier_trainer(trainable="head*")
    with pytest.raises(ot.Error, match="does not train a weight 'conv"):
        trainer.set_weights(weights)
    with pytest.raises(ot.Error, match="mapping of names"):
        trainer.set_weights(list(weights.values()))


def test_it_is_refused_during_fit():
    class Setter(ot.Callback):
        def on_step(self, trainer, record):
            trainer.set_weights(trainer.weights)

    with pytest.raises(ot.Error, match="is in `fit`"):
        classifier_trainer().fit(X, Y, callbacks=[Setter()], progress=False)


def test_quantized_weights_get_the_scales_that_an_export_gives_them(tmp_path):
    trainer = classifier_trainer(ot.load(quantized.network("int8").save(tmp_path / "int8.tflite")))
    trainer.set_weights({name: x * 1.5 for name, x in trainer.weights.items()})
    trainer.export(tmp_path / "out.tflite")
    (exported,) = ot.Session(ot.load(tmp_path / "out.tflite")).run([quantized.X])
    np.testing.assert_allclose(trainer.predict(quantized.X), exported, atol=0.01)
