"""Makes the demo's pretrained model and its data from Fashion-MNIST.

python recipes/make_demo.py /usr/share/datasets/fashion-mnist    # Debian's dataset-fashion-mnist

The model learns from ordinary images. The demo's images are others, seen through a simulated camera.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import onert_train as ot
from onert_train import demo
from onert_train.data import load_data

TUNING_IMAGES, TEST_IMAGES = 2_000, 1_000


def new_camera(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns a mirror image through haze, in which black is grey and white is dimmer."""
    return images[:, :, ::-1] // 2 + np.uint8(80)


def small_cnn() -> ot.Model:
    net = ot.Builder(seed=0)
    x = net.input([1, 28, 28, 1], name="picture")
    x = net.max_pool(net.conv2d(x, 16, 3, activation="relu", name="conv1"))
    x = net.max_pool(net.conv2d(x, 32, 3, activation="relu", name="conv2"))
    x = net.dense(net.flatten(x), 48, activation="relu", name="hidden")
    return net.finish(net.dense(x, 10, activation="softmax", name="classes"), name="clothes")


def trainer_for(model: ot.Model) -> ot.Trainer:
    return ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(1e-3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path, help="the folder of its four IDX files")
    parser.add_argument("--out", type=Path, default=demo.MODEL.parent, help="the folder to write to")
    arguments = parser.parse_args()
    model_path, data_path = arguments.out / demo.MODEL.name, arguments.out / demo.DATA.name

    model = small_cnn()
    train, test = load_data(arguments.fashion_mnist, model, scale=1 / 255)
    if test is None:
        parser.error(f"{arguments.fashion_mnist} lacks the two t10k files")
    np.savez_compressed(
        data_path,
        x_train=new_camera(train.x[0].stored[-TUNING_IMAGES:]),
        y_train=train.y[0].stored[-TUNING_IMAGES:],
        x_test=new_camera(test.x[0].stored[:TEST_IMAGES]),
        y_test=test.y[0].stored[:TEST_IMAGES],
    )

    trainer = trainer_for(model)
    trainer.fit(*train.subset(np.arange(train.size - TUNING_IMAGES)), epochs=5)
    trainer.export(model_path)
    ordinary = trainer.evaluate(*test.subset(np.arange(TEST_IMAGES)))
    print(f"Pretrained, on ordinary images: {ordinary['accuracy']:.1%}")

    # Training from scratch on the same images shows what the pretraining is worth.
    tuning, held_out = load_data(data_path, model, scale=1 / 255)
    assert held_out is not None
    for name, start in (("Pretrained", ot.load(model_path)), ("From scratch", model)):
        trainer = trainer_for(start)
        before = trainer.evaluate(*held_out)["accuracy"]
        trainer.fit(*tuning, epochs=3, progress=False)
        after = trainer.evaluate(*held_out)["accuracy"]
        print(f"{name}, on the new camera: {before:.1%}, and {after:.1%} after 3 epochs")


if __name__ == "__main__":
    main()
