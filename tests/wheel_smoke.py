"""Checks an installed wheel with nothing but its own dependencies. Run it as a script."""

import os
import platform
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot
from onert_train.backends.native import available_isas
from onert_train.demo import MODEL


def trainer(backend):
    b = ot.Builder(0)
    x = b.conv2d(b.input([1, 8, 8, 3]), 12, 3, activation="relu")
    model = b.finish(b.dense(b.flatten(b.max_pool(x)), 4))
    optimizer, loss = ot.optimizers.SGD(0.05), "sparse_categorical_crossentropy"
    return ot.Trainer(model, loss=loss, optimizer=optimizer, batch_size=8, threads=2, backends=[backend])


def losses(trainer):
    random = np.random.default_rng(0)
    x, y = random.random((8, 8, 8, 3), np.float32), random.integers(0, 4, 8)
    return [trainer.step(x, y) for _ in range(3)]


if __name__ == "__main__":
    assert Path(ot.__file__).is_relative_to(sysconfig.get_path("platlib")), ot.__file__
    assert platform.machine() != "aarch64" or "neon" in available_isas()
    for isa in available_isas():
        os.environ["ONERT_TRAIN_ISA"] = isa
        np.testing.assert_allclose(losses(trainer("native")), losses(trainer("reference")), rtol=1e-4)
    # These need the files that are not Python, and the command.
    with TemporaryDirectory() as folder:
        ot.export_c(trainer("native"), Path(folder, "c"), isa=available_isas()[-1])
    subprocess.run([Path(sysconfig.get_path("scripts"), "onert-train"), "inspect", MODEL], check=True)
    print("The wheel works with", *available_isas())
