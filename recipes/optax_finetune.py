"""Adapts the bundled model to a new camera with an optax chain. The forward and backward passes stay native.

python recipes/optax_finetune.py --epochs 3
"""

import argparse
from math import ceil

import optax

import onert_train as ot
from onert_train import demo
from onert_train.data import load_data

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    model = ot.load(demo.MODEL)
    train, test = load_data(demo.DATA, model, scale=1 / 255)
    assert test is not None
    steps = epochs * ceil(train.size / BATCH_SIZE)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            optax.warmup_cosine_decay_schedule(0, 3e-3, warmup_steps=steps // 10, decay_steps=steps),
            weight_decay=0.01,
            # The parameters are a flat dictionary by weight name. Biases are not decayed.
            mask=lambda weights: {name: weight.ndim > 1 for name, weight in weights.items()},
        ),
    )

    loss = "sparse_categorical_crossentropy"
    trainer = ot.Trainer(model, loss=loss, optimizer=optimizer, batch_size=BATCH_SIZE)
    print(f"Before: accuracy {trainer.evaluate(test.x, test.y)['accuracy']:.2%}", flush=True)
    trainer.fit(train.x, train.y, epochs=epochs)
    print(f"After:  accuracy {trainer.evaluate(test.x, test.y)['accuracy']:.2%}")


if __name__ == "__main__":
    main()
