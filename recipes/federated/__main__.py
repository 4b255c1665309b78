"""Trains one model on several Flower nodes on this machine, each with a skewed share of the data.

python -m recipes.federated
python -m recipes.federated --data /usr/share/datasets/fashion-mnist --rounds 10 --alone --kill 3

Without --data, the demo's model is fine-tuned on the demo's images. With it, the same network starts from random
weights, since the demo's model has seen Fashion-MNIST. Needs the `federated` extra and ai-edge-litert.
"""

import argparse
import re
import shutil
import signal
import sys
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from math import prod
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train import demo
from onert_train.data import Dataset, load_data

from .cluster import Cluster, Failure
from .fleet.task import make_trainer
from .shares import skewed_shares


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="the folder of Fashion-MNIST's four IDX files")
    add("--nodes", type=int, default=4)
    add("--rounds", type=int, default=3)
    add("--epochs", type=int, default=1, help="on each node, in each round")
    add("--alpha", type=float, default=0.3, help="of the Dirichlet split; smaller is more skewed")
    add("--seed", type=int, default=0, help="of the split and the random weights")
    add("--timeout", type=int, default=300, help="the seconds that a round waits for a node")
    add("--kill", type=int, metavar="ROUND", help="kill the last node while it trains in this round")
    add("--alone", action="store_true", help="also train each node by itself, for as many epochs")
    add("--export", type=Path, default=Path("global.tflite"))
    options = parser.parse_args()
    for name in ("nodes", "rounds", "epochs", "alpha", "timeout"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be above 0")
    if options.seed < 0:
        parser.error("--seed must be at least 0")
    if options.kill is not None and not (1 <= options.kill <= options.rounds and options.nodes > 1):
        parser.error(f"--kill needs two nodes or more, and a round from 1 to {options.rounds}")
    if options.export.suffix != ".tflite" or not options.export.parent.is_dir():
        parser.error("--export must name a .tflite file in a folder that exists")
    if not (find_spec("flwr") and find_spec("ai_edge_litert")):
        parser.error("this needs Flower and LiteRT: pip install '.[federated]' ai-edge-litert")
    return options


def write_untrained(path: Path, seed: int) -> None:
    trainer, random = make_trainer(ot.load(demo.MODEL)), np.random.default_rng(seed)
    spreads = {
        name: (2 / prod(x.shape[1:])) ** 0.5 if x.ndim > 1 else 0 for name, x in trainer.weights.items()
    }
    trainer.set_weights(
        {name: random.normal(0, spreads[name], x.shape) for name, x in trainer.weights.items()}
    )
    trainer.export(path)


def write_shares(data: Dataset, folder: Path, options: argparse.Namespace) -> list[Path]:
    labels, paths = data.y[0][:].reshape(-1), []
    for node, rows in enumerate(skewed_shares(labels, options.nodes, options.alpha, options.seed)):
        if not len(rows):
            raise Failure(f"node {node} gets no samples. Use fewer nodes, or a larger --alpha")
        print(
            f"node {node}: {len(rows):,} samples, by class {np.bincount(labels[rows], minlength=10).tolist()}"
        )
        paths.append(folder / f"share{node}.npz")
        np.savez(paths[-1], x=data.x[0].stored[rows], y=labels[rows])
    return paths


def federate(model: Path, shares: list[Path], folder: Path, options: argparse.Namespace) -> Path:
    export, victim = folder / "global.tflite", f"node{len(shares) - 1}"
    settings = {name: getattr(options, name) for name in ("nodes", "rounds", "epochs", "timeout")}
    with closing(Cluster(folder)) as cluster:
        cluster.start([{"model": model, "data": share} for share in shares])
        cluster.submit(Path(__file__).parent, {"model": model, "export": export, **settings})
        shown, kill_in, is_running = 0, options.kill, True
        while is_running:
            time.sleep(0.01 if kill_in else 0.2)
            is_running = cluster.is_running()
            # The node logs the first step of each round.
            if kill_in and cluster.log(victim).count("step 1:") >= kill_in:
                cluster.kill(victim)
                print(f"round {kill_in}: killed node {len(shares) - 1} as it trained")
                kill_in = None
            for count in re.findall(r"aggregate_train: Received (\d+) results", cluster.log("run"))[shown:]:
                shown += 1
                print(f"round {shown}: {count} of {len(shares)} nodes replied")
    if not export.exists():
        raise Failure("the run ended without a model")
    if kill_in:
        raise Failure(f"{victim} never trained in round {kill_in}, so it was not killed")
    return export


def litert_accuracy(path: Path, data: Dataset) -> float:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, hits = Interpreter(str(path)), 0
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    for image, label in zip(data.x[0][:], data.y[0][:].reshape(-1), strict=True):
        interpreter.set_tensor(source["index"], image.reshape(source["shape"]))
        interpreter.invoke()
        hits += interpreter.get_tensor(result["index"]).argmax() == label
    return float(hits / data.size)


def run(options: argparse.Namespace, folder: Path) -> None:
    start = demo.MODEL
    if options.data:
        write_untrained(start := folder / "untrained.tflite", options.seed)
    model = ot.load(start)
    train, test = load_data(options.data or demo.DATA, model, scale=1 / 255)
    if test is None:
        raise Failure(f"{options.data} has no test set. Name the folder of Fashion-MNIST's four files")
    shares = write_shares(train, folder, options)
    shutil.copyfile(federate(start, shares, folder, options), options.export)
    print(f"Wrote {options.export}. Accuracy in LiteRT, on {test.size:,} test images:")
    print(f"before: {litert_accuracy(start, test):.2%}")
    print(f"global: {litert_accuracy(options.export, test):.2%}")
    for node, share in enumerate(shares if options.alone else ()):
        trainer = make_trainer(model)
        data, _ = load_data(share, model, scale=1 / 255)
        trainer.fit(data, epochs=options.rounds * options.epochs, progress=False)
        trainer.export(folder / "alone.tflite")
        print(f"node {node} alone: {litert_accuracy(folder / 'alone.tflite', test):.2%}")


def main() -> None:
    options = parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="federated-"))
    try:
        run(options, folder)
    except (Failure, ot.Error, OSError, KeyboardInterrupt) as error:
        reason = str(error) or "stopped"
        if any(folder.glob("*.log")):
            sys.exit(f"error: {reason}\nThe logs are in {folder}")
        shutil.rmtree(folder)
        sys.exit(f"error: {reason}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
