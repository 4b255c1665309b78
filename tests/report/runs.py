"""Runs to report on: an ordinary one, and the awkward ones."""

from dataclasses import replace
from math import inf, nan

import numpy as np

from onert_train.report import Run

MARKUP = "</title><script>document.title='ran'</script><img src=x>\"'&amp;"
CLOTHES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def confusion(classes, accuracy, samples=48):
    random = np.random.default_rng(classes)
    truth = np.repeat(np.arange(classes), samples)
    mistakes = (truth + random.geometric(0.5, len(truth))) % classes
    matrix = np.zeros((classes, classes), np.int64)
    np.add.at(matrix, (truth, np.where(random.random(len(truth)) < accuracy, truth, mistakes)), 1)
    return matrix


def ordinary(epochs=12, classes=10, **changes):
    random = np.random.default_rng(0)
    done = np.linspace(0, 1, epochs + 1)[1:]
    loss = 0.2 + 1.6 * np.exp(-5 * done)
    held_out = loss * 0.8 + 0.3 * done**2 + random.normal(0.05, 0.01, epochs)
    history = {
        "loss": loss,
        "accuracy": 1 - loss / 3,
        "val_loss": held_out,
        "val_accuracy": 1 - held_out / 3,
        "seconds": random.uniform(1.9, 2.3, epochs),
    }
    steps = np.linspace(0, 1, 301)[1:]
    run = Run(
        title="resnet8.tflite on clothes/",
        facts=[
            ("Model", "resnet8.tflite: 16 operators, float32[1, 32, 32, 3] -> float32[1, 10]"),
            ("Optimizer", "adam, learning rate 0.001"),
            ("To fit", "slices of 4"),
            ("", "recompute 3 activations"),
        ],
        history={name: values.tolist() for name, values in history.items()},
        first_epoch=1,
        best_epoch=int(held_out.argmin()) + 1 if epochs > 1 else None,
        step_losses=[(at * epochs, (0.2 + 1.6 * np.exp(-5 * at)) * random.uniform(0.8, 1.2)) for at in steps],
        subject="Held-out data, 480 samples",
        before={"loss": 1.912, "accuracy": 0.4125, "f1": 0.3871, "auc": 0.8012},
        after={"loss": 0.3904, "accuracy": 0.8729, "f1": 0.8702, "auc": 0.9814},
        verdict="Exported tuned.tflite, 311.2 KiB. Reloaded, it scores 87.29%.",
        is_good=True,
        classes=CLOTHES if classes == 10 else [f"class {n}" for n in range(classes)],
        confusion_before=confusion(classes, 0.41),
        confusion_after=confusion(classes, 0.87),
        bytes_by_kind={"weights": 311_000, "gradients": 622_000, "activations": 5_400_000, "inputs": 0},
        budget=8 << 20,
        peak_resident=61 << 20,
        samples=4320,
    )
    return replace(run, **changes)


NAMES = [MARKUP, "W" * 500, "bad \udcff byte\x1b[2J\u202e", ""]
RUNS = {
    "ordinary": ordinary(),
    "one epoch": replace(ordinary(1, 2), classes=["healthy", "diseased"]),
    "interrupted": ordinary(2, step_losses=[(0.5, 2), (1.5, 1), (2.8, 0.5)]),
    "long": ordinary(500, 1000),
    "twenty classes": ordinary(3, 20, first_epoch=8, best_epoch=None, step_losses=[], confusion_before=None),
    "regression": ordinary(
        history={"loss": [900, 31, 2.5, 0.8, 0.31], "seconds": [4, 0.02, 0.02, 0.03, 0.02]},
        best_epoch=None,
        step_losses=[],
        subject="Training data, 4,320 samples",
        before={"loss": 2210.0, "mae": 40.2, "r2": -3.5},
        after={"loss": 0.29, "mae": 0.41, "r2": 0.97},
        confusion_before=None,
        confusion_after=None,
        budget=None,
    ),
    "diverged": ordinary(
        history={
            "loss": [2, 3e38, inf, nan],
            "accuracy": [0.1, 0.1, nan, nan],
            "val_loss": [nan] * 4,
            "val_f1": [nan] * 4,
        },
        best_epoch=None,
        step_losses=[(0.5, 2.1), (1, nan), (1.5, 1e12), (2.5, -inf)],
        after={"loss": inf, "accuracy": nan, "f1": 0.1, "auc": 0.8012},
        verdict="tuned.tflite was not written: it scores worse than the original.",
        is_good=False,
        confusion_after=np.zeros((10, 10), np.int64),
    ),
    "hostile": replace(
        ordinary(3, 4),
        title=" ".join(NAMES),
        facts=[(name, name) for name in NAMES],
        history={name: [1, 2, 3] for name in NAMES},
        subject=MARKUP,
        before=dict.fromkeys(NAMES, 1),
        after=dict.fromkeys(NAMES, 2),
        verdict="\n".join(NAMES),
        classes=NAMES,
        bytes_by_kind=dict.fromkeys(NAMES, 1),
    ),
    "empty": Run("", [], {}, 1, None, [], "", {}, {}, "", True, [], None, None, {}, None, None, 0),
}
