"""Models: each damaged one is loaded, compiled, run, trained for a step and exported."""

import json
from contextlib import suppress
from importlib import import_module

import numpy as np

import onert_train as ot
from onert_train.formats.gguf.file import Strings
from onert_train.formats.gguf.reader import gguf_of
from onert_train.ir.types import UNKNOWN
from tests.fuzz import structure
from tests.fuzz.mutations import any_file, damaged
from tests.fuzz.target import Target

# Damage can make a valid model that simply takes long. Such a one is compiled, and not run.
_MOST_WORK = 2**22


def _samples(name):
    return lambda folder: getattr(import_module("tests.fuzz.model_samples"), name)(folder)


def _manifest(content, random):
    manifest = json.loads(content)
    odd = (
        None,
        1,
        "",
        "0:0:9",
        "1:0:0",
        "-1:0:0",
        "..",
        "metadata",
        "\0",
        [],
        {},
        [[]],
        {"from": 1, "to": 1},
    )
    key = random.choice(sorted(manifest))
    changed = structure.sequence(manifest[key], random, lambda _: random.choice(odd))
    return json.dumps(manifest | {key: random.choice((changed, changed, random.choice(odd)))}).encode()


_STRUCTURES = {
    ".tflite": structure.flatbuffer,
    ".circle": structure.flatbuffer,
    ".onnx": structure.protobuf,
    ".gguf": structure.gguf,
}


def damage(path, random):
    file = any_file(path, random)
    aimed = _manifest if file.name == "MANIFEST" else _STRUCTURES.get(file.suffix, damaged)
    file.write_bytes(random.choices((aimed, damaged), (3, 1))[0](file.read_bytes(), random))


def _work(graph):
    elements = sum(abs(operand.type.size) for operand in graph.operands)
    return elements + sum(map(graph.work, graph.operations))


def _input(type, random):
    shape = [3 if size == UNKNOWN else size for size in type.shape]
    if type.is_float:
        return random.standard_normal(shape, np.float32).astype(type.dtype)
    return random.integers(0, 3, shape).astype(type.dtype)


def exercise(path):
    model = ot.load(path / "model.onnx" if (path / "model.onnx").exists() else path)
    random = np.random.default_rng(0)
    ot.list_weights(model)
    session = ot.Session(model, threads=1)
    if _work(model.graph) > _MOST_WORK:
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.01), batch_size=1, threads=1)
        return "too large to run"
    inputs = [_input(type, random) for type in model.graph.types(model.graph.inputs)]
    outputs = session.run(inputs)
    # Many a sound model has no weights, or an operator without a gradient.
    with suppress(ot.Error):
        # Three runs at once, where they can be joined, so that the graph is rebatched.
        if all(x.ndim for x in (*inputs, *outputs)) and not model.dynamic_shapes:
            inputs, outputs = ([np.concatenate([x] * 3) for x in side] for side in (inputs, outputs))
        batch = max(len(inputs[0]), 1) if inputs and inputs[0].ndim else 1
        trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(), batch_size=batch, threads=1)
        trainer.step(inputs, [np.zeros_like(output) for output in outputs])
        is_onnx = path.suffix == ".onnx" or (path / "model.onnx").exists()
        trainer.export(
            path.with_name(
                "tuned.onnx" if is_onnx else "tuned.tflite" if path.suffix == ".tflite" else "tuned.circle"
            )
        )
        return "trained and exported"
    return "ran"


def exercise_language_model(path):
    if path.is_dir():
        base = ot.load(path / "model.gguf")
        model = ot.load_adapter(base, path / "peft" if (path / "peft").exists() else path / "adapter.gguf")
    else:
        model = ot.add_lora(ot.load(path), rank=2)
    for value in gguf_of(model).metadata.values():
        list(value if isinstance(value, Strings) else ())
    x = [np.array([row], np.int32) for row in ((0, 1, 0), (0, 1, 2), (3, 3, 3))]
    loss = "sparse_categorical_crossentropy"
    trainer = ot.Trainer(model, loss=loss, optimizer=ot.optimizers.SGD(0.1), batch_size=1, threads=1)
    trainer.step(x, x[0])
    trainer.save_adapter(path.with_name("tuned-adapter"))
    trainer.export(path.with_name("tuned.gguf"))
    return "trained and exported"


TARGETS = [
    Target("tflite-operators", _samples("tflite_operators"), exercise, damage, share=6),
    Target("tflite", _samples("tflite_networks"), exercise, damage, (".tflite", ".circle"), share=3),
    Target("onnx-operators", _samples("onnx_operators"), exercise, damage, share=5),
    Target("onnx", _samples("onnx_networks"), exercise, damage, (".onnx",), share=2),
    Target("gguf", _samples("language_models"), exercise_language_model, damage, (".gguf",)),
    Target("nnpackage", _samples("packages"), exercise, damage),
]
