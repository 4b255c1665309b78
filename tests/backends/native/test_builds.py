"""What the builds of builds.mk run besides the kernel tests: every operation, and whole steps on several lanes."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.backends.native import program
from tests.ops import test_backends
from tests.ops.table import ROWS, has_gradient
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("build")


@pytest.fixture(autouse=True)
def share_small_commands(monkeypatch):
    monkeypatch.setattr(program, "SHARED_WORK", 64)


def test_every_operation_and_its_gradient(monkeypatch):
    monkeypatch.setattr(test_backends, "THREADS", (3,))
    for row in ROWS:
        for sample in row.samples:
            test_backends.check_forward("native", sample, constants=())
            if has_gradient(sample):
                test_backends.test_gradient("native", row, sample)


def train(backend, threads, batch):
    b = ot.Builder(0)
    x = b.conv2d(b.input([1, 6, 6, 3]), 9, 3, activation="relu")
    model = b.finish(b.dense(b.flatten(b.max_pool(x)), 4))
    optimizer, loss = ot.optimizers.SGD(0.01), "sparse_categorical_crossentropy"
    trainer = ot.Trainer(
        model, loss=loss, optimizer=optimizer, batch_size=batch, threads=threads, backends=[backend]
    )
    random = np.random.default_rng(0)
    for size in (batch, batch, max(batch - 1, 1)):
        trainer.step(random.random((size, 6, 6, 3), np.float32), random.integers(0, 4, size))
    return dict(trainer.weights)


@pytest.mark.parametrize(("threads", "batch"), [(1, 5), (2, 12), (3, 7), (4, 2), (3, 1)])
def test_training_steps(threads, batch):
    assert_close(train("native", threads, batch), train("reference", 1, batch))
