"""Fine-tunes a model on a data set. With neither named, it adapts the bundled model to a new camera.

python recipes/train.py --epochs 3
python recipes/train.py model.tflite --data data.npz --scale 1/255 --epochs 3 --export tuned.tflite
"""

import argparse
import sys
from fractions import Fraction

import onert_train as ot
from onert_train import demo
from onert_train.data import load_data


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", help="a .tflite or .circle file")
    parser.add_argument("--data", help="an .npz, .npy or IDX file, or a folder of .npy or IDX files")
    parser.add_argument("--labels", help="if they are neither in the data nor beside it")
    parser.add_argument("--scale", type=Fraction, default=1, help="multiplies the inputs, such as 1/255")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--export", help="where to write the tuned model")
    arguments = parser.parse_args()
    if (arguments.model is None) != (arguments.data is None):
        parser.error("name both a model and --data, or neither for the demo")
    if arguments.model is None:
        print(demo.STORY, end="\n\n")
        arguments.model, arguments.data, arguments.scale = demo.MODEL, demo.DATA, Fraction(1, 255)
    return arguments


def describe(scores: dict[str, float]) -> str:
    accuracy = f"accuracy {scores['accuracy']:.2%}, " if "accuracy" in scores else ""
    return f"{accuracy}loss {scores['loss']:.4f}"


def main() -> None:
    arguments = parse_arguments()
    model = ot.load(arguments.model)
    train, test = load_data(arguments.data, model, labels=arguments.labels, scale=float(arguments.scale))
    if test is None:
        train, test = train.split(0.1)
    losses = [choice.name for choice in ot.infer_losses(model, train.y)]
    print(f"{train.size:,} samples to train on and {test.size:,} held out; inputs times {arguments.scale}")
    print(f"Minimising {' + '.join(losses)} with Adam\n")

    trainer = ot.Trainer(model, loss=losses, optimizer=ot.optimizers.Adam(1e-3), batch_size=32)
    print("Before:", describe(trainer.evaluate(test.x, test.y)), flush=True)
    trainer.fit(train.x, train.y, epochs=arguments.epochs, validation=(test.x, test.y))
    print("After: ", describe(trainer.evaluate(test.x, test.y)))

    if arguments.export:
        trainer.export(arguments.export)
        print("Wrote", arguments.export)


if __name__ == "__main__":
    try:
        main()
    except ot.Error as error:
        sys.exit(f"error: {error}")
