"""Gives image classifiers the same training on Fashion-MNIST, and scores each export in LiteRT.

python recipes/int8_accuracy.py resnet8.tflite resnet8_int8.tflite

The models take 32 x 32 x 3 pixels from 0 to 255, as MLPerf Tiny's ResNet-8 does. Needs ai-edge-litert.
"""

import argparse
import gzip
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from onert_train.ir import Array


def fashion(folder: Path, part: str, count: int) -> tuple[Array, Array]:
    def read(name: str, header: int) -> Array:
        return np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header:
        ]

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)[:count]
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).astype(np.float32)
    return np.broadcast_to(padded, (len(images), 32, 32, 3)), read("labels-idx1", 8)[:count]


def litert_accuracy(path: Path, images: Array, labels: Array) -> float:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero_point), hits = source["quantization"], 0
    for image, label in zip(images, labels, strict=True):
        stored = np.rint(image / scale + zero_point) if scale else image
        interpreter.set_tensor(source["index"], stored[None].astype(source["dtype"]))
        interpreter.invoke()
        hits += interpreter.get_tensor(result["index"]).argmax() == label
    return float(hits / len(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.samples < 1:
        parser.error("--samples must be at least 1")
    try:
        train, test = (
            fashion(arguments.data, "train", arguments.samples),
            fashion(arguments.data, "t10k", 10_000),
        )
    except OSError as error:
        parser.error(f"{error}. Install dataset-fashion-mnist, or name the folder of its files with --data")

    for path in arguments.models:
        loss, optimizer = "sparse_categorical_crossentropy", ot.optimizers.Adam(1e-3)
        trainer = ot.Trainer(
            ot.load(path), loss=loss, optimizer=optimizer, batch_size=32, seed=arguments.seed
        )
        (seconds,) = trainer.fit(*train, progress=False)["seconds"]
        with TemporaryDirectory() as folder:
            exported = Path(folder) / "tuned.tflite"
            trainer.export(exported)
            accuracy = litert_accuracy(exported, *test)
        print(f"{path.name}: trained in {seconds:.0f} s, scores {accuracy:.2%} in LiteRT", flush=True)


if __name__ == "__main__":
    main()
