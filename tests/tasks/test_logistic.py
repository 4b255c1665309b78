import numpy as np

from onert_train.tasks.recipe.logistic import fit_logistic
from onert_train.tasks.recipe.pieces import Pieces


def problem(samples, seed=0):
    """Labels drawn from a known softmax, on features far from zero."""
    random = np.random.default_rng(seed)
    kernel, bias, x = random.normal(size=(3, 5)), np.array([1, 0, -1]), random.normal(size=(samples, 5))
    logits = x @ kernel.T + bias
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return (40 * x + 300).astype("f"), labels, logits - logits.mean(1, keepdims=True)


def fitted_logits(x, labels, weights=(1, 1, 1)):
    fit = fit_logistic(
        Pieces([x]), labels, np.array(weights), np.zeros((3, x.shape[1]), "f"), np.zeros(3, "f")
    )
    logits = x @ fit.kernel.T + fit.bias
    return logits - logits.mean(1, keepdims=True), fit


def test_it_finds_the_model_that_made_the_labels():
    x, labels, wanted = problem(6000)
    got, fit = fitted_logits(x, labels)
    assert np.abs(got - wanted).mean() < 0.1
    assert abs(fit.correct.mean() - np.mean(wanted.argmax(1) == labels)) < 0.04


def test_a_class_weight_shifts_its_logit_by_the_logarithm():
    x, labels, _ = problem(6000)
    shift = (fitted_logits(x, labels, (1, 1, 5))[0] - fitted_logits(x, labels)[0]).mean(0)
    assert abs(shift[2] - shift[0] - np.log(5)) < 0.15


def test_noise_is_not_learnt_by_heart():
    random = np.random.default_rng(0)
    got, fit = fitted_logits(random.normal(size=(60, 200)).astype("f"), np.arange(60) % 3)
    assert np.abs(got).max() < 1 and fit.correct.mean() < 0.55
