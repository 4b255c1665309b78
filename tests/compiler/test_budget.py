"""Plans under a memory budget fit it, and give the numbers of those without one."""

import tracemalloc

import numpy as np
import pytest

import onert_train as ot
from onert_train.ir.arguments import parse_size
from onert_train.ops.normalization import BatchNorm, Dropout
from tests.random_models import RandomModel
from tests.support import assert_close, classifier_data, classifier_trainer


def smallest_budget(make):
    with pytest.raises(ot.BudgetError) as refusal:
        make(memory_budget=1)
    stated = str(refusal.value).partition("would do is ")[2].partition(":")[0]
    assert 0 <= parse_size(stated) - refusal.value.smallest_bytes < 0.11 * 2**20
    return refusal.value.smallest_bytes


def moves(trainer, x, y, steps=2):
    start = trainer.weights
    losses = [trainer.step(x, y) for _ in range(steps)]
    return losses, {name: array - start[name] for name, array in trainer.weights.items()}


def assert_fits_and_agrees(make, x, y, shares):
    free = make()
    peak, smallest = free.plan.peak_bytes, smallest_budget(make)
    wanted_losses, wanted = moves(free, x, y)
    choices = []
    for budget in (int(smallest + share * max(peak - smallest, 0)) for share in shares):
        trainer = make(memory_budget=budget)
        assert trainer.plan.peak_bytes <= budget
        losses, moved = moves(trainer, x, y)
        assert losses == pytest.approx(wanted_losses, rel=1e-4)
        assert_close(moved, wanted, 1e-3)
        assert trainer.evaluate(x, y)["loss"] == pytest.approx(free.evaluate(x, y)["loss"], rel=1e-3)
        choices += trainer.plan.choices
    return " ".join(choices)


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_and_budgets(seed):
    case, samples = RandomModel(200 + seed, layers=14), [1, 2, 5, 8][seed % 4]
    options = {"loss": "mse", "batch_size": samples, "threads": 1 + seed % 3}

    def make(**budget):
        return ot.Trainer(case.model, optimizer=ot.optimizers.SGD(0.01, momentum=0.5), **options, **budget)

    assert_fits_and_agrees(make, *case.data(samples), [0, *case.random.random(2)])


def deep_model(layer=lambda b, x: x, size=24, channels=8):
    b = ot.Builder()
    x = b.input([1, size, size, 3])
    for _ in range(10):
        x = layer(b, b.conv2d(x, channels, 3, activation="relu"))
    return b.finish(b.dense(x.mean([1, 2]), 3))


def deep_data(samples, size=24):
    random = np.random.default_rng(0)
    return random.random((samples, size, size, 3), np.float32), random.integers(0, 3, samples)


def test_recomputation_draws_the_same_dropout_masks():
    model = deep_model(lambda b, x: x.apply(Dropout(0.2)))

    def make(**budget):
        return classifier_trainer(model, optimizer=ot.optimizers.SGD(0.1), batch_size=6, threads=2, **budget)

    assert "computed again" in assert_fits_and_agrees(make, *deep_data(6), [0, 0.3])


def test_batch_statistics_forbid_micro_batches():
    model = deep_model(lambda b, x: x.apply(BatchNorm(1e-3, 0.9), *(b.weight(np.ones(8)) for _ in range(4))))

    def make(**budget):
        return classifier_trainer(
            model, optimizer=ot.optimizers.SGD(0.01), batch_size=4, batch_norm="update", **budget
        )

    assert "computed again" in assert_fits_and_agrees(make, *deep_data(4), [0.2])
    assert make(memory_budget=smallest_budget(make)).plan.slice_size == 4


def test_early_updates_save_the_gradients():
    b = ot.Builder()
    x = b.flatten(b.input([1, 6, 6, 2]))
    shared = b.weight(np.eye(72), "shared")
    for layer in range(12):
        x = b.dense(x, 72, activation="relu", kernel=shared if layer % 5 == 0 else None)
    model = b.finish(b.dense(x, 3))

    def make(**budget):
        return classifier_trainer(model, optimizer=ot.optimizers.SGD(0.1), batch_size=2, **budget)

    assert "as soon as its gradient" in assert_fits_and_agrees(make, *classifier_data(2), [0])
    tight = make(memory_budget=smallest_budget(make))
    assert tight.plan.peak_bytes < 0.7 * make().plan.peak_bytes
    with pytest.raises(ot.Error, match="at most its batch_size"):
        tight.step(*classifier_data(3))
    with pytest.raises(ot.NonFiniteError):
        tight.step(classifier_data(2)[0] * np.nan, [0, 1])
    assert np.isfinite(tight.step(*classifier_data(2)))


def test_a_larger_batch_fits_the_same_budget_and_is_never_held_whole():
    model, (x, y) = deep_model(size=64), deep_data(80, size=64)
    budget = smallest_budget(lambda **budget: classifier_trainer(model, **budget))
    trainer = classifier_trainer(model, batch_size=80, memory_budget=budget)
    trainer.fit(x[:1], y[:1], progress=False)  # Its modules are imported on first use.
    tracemalloc.start()
    trainer.fit(x, y, progress=False)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert allocated < x.nbytes / 10


def test_a_run_resumes_under_another_budget(tmp_path):
    model, (x, y) = deep_model(), deep_data(8)
    first = classifier_trainer(model)
    first.step(x, y)
    first.save_checkpoint(tmp_path / "run")
    second = classifier_trainer(model, memory_budget=first.plan.peak_bytes // 2)
    second.load_checkpoint(tmp_path / "run")
    assert moves(second, x, y)[0] == pytest.approx(moves(first, x, y)[0], rel=1e-4)


def test_a_session_keeps_a_budget_too():
    model, (x, _) = deep_model(), deep_data(5)
    budget = smallest_budget(lambda **budget: ot.Session(model, **budget).run([x]))
    got = ot.Session(model, memory_budget=budget).run([x])[0]
    np.testing.assert_allclose(got, ot.Session(model).run([x])[0], atol=1e-6)


def test_a_backend_without_a_bound_is_refused_by_name():
    with pytest.raises(ot.Error, match="backend 'xla'"):
        classifier_trainer(backends=["xla"], memory_budget="1GiB")


def test_sizes():
    assert [parse_size(x) for x in ("64MiB", "1.5 kb", "2GiB", "10B", 7)] == [2**26, 1500, 2**31, 10, 7]
    for wrong in ("64", "64M", "-1MiB", "0B", 0, 1.5, True, "lots"):
        with pytest.raises(ot.Error, match="64MiB"):
            parse_size(wrong)


def test_a_nan_gradient_never_reaches_a_weight_that_is_updated_early():
    b = ot.Builder()
    x = b.input([1, 64])
    for _ in range(8):
        x = b.dense(x, 64, bias=False)
    model = b.finish((x * x).sqrt())

    def make(**budget):
        return ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(), batch_size=1, **budget)

    trainer, ones = make(memory_budget=smallest_budget(make)), np.ones((1, 64))
    with pytest.raises(ot.NonFiniteError, match="not applied in full"):
        trainer.step(ones * 0, ones)
    assert trainer.step(ones, ones) > trainer.step(ones, ones)


def test_predictions_further_plans_and_checkpoints_add_little_to_a_step(tmp_path):
    b = ot.Builder()
    h = b.input([1, 2048])
    for size in (32, 256, 256, 256, 256, 256):
        h = b.dense(h, size, kernel=b.weight(np.eye(h.shape[1], size)).transpose([1, 0]), bias=False)
    model, x, y = b.finish(b.dense(h, 512, name="head")), np.ones((127, 2048)), np.zeros(127)
    trainer = classifier_trainer(model, trainable="head", memory_budget="5MiB")
    trainer.step(x[:8], y[:8])
    trainer.save_checkpoint(tmp_path / "run"), trainer.load_checkpoint(tmp_path / "run")
    tracemalloc.start()
    trainer.predict(x), trainer.evaluate(x, y)
    trainer.save_checkpoint(tmp_path / "run"), trainer.load_checkpoint(tmp_path / "run")
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The frozen weights, the inputs as float32 and the checkpoint each take a MiB or more.
    assert allocated < 2**20


@pytest.mark.parametrize(("size", "stride"), [((9, 14), 1), ((11, 8), 2), ((40, 2), 1)])
def test_a_depthwise_layer_writes_its_gradient_over_its_input(size, stride):
    b = ot.Builder()
    x = b.conv2d(b.input((1, *size, 3)), 19, 1, activation="relu6")
    model = b.finish(b.dense(b.flatten(b.depthwise_conv2d(x, 3, stride=stride)), 2))
    random = np.random.default_rng(0)
    x, y = random.normal(size=(3, *size, 3)).astype(np.float32), np.ones((3, 2), np.float32)
    ours, reference = (
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.01), batch_size=3, backends=[name])
        for name in ("native", "reference")
    )
    got = ours.gradients(x, y)
    for name, expected in reference.gradients(x, y).items():
        np.testing.assert_allclose(got[name], expected, atol=1e-5 * np.abs(expected).max())
