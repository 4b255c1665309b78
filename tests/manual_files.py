"""Tiny models and data, under the names that the manual's examples use."""

import json

import numpy as np
import onnx
import onnx.parser
from PIL import Image

import onert_train as ot

CLASSES = ["bird", "cat", "dog"]
ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
encoder (int64[batch, 6] input_ids, int64[batch, 6] attention_mask) => (float[batch, 6, 8] features) {
    embedded = Gather(embeddings, input_ids)
    queries = MatMul(embedded, query_kernel)
    values = MatMul(embedded, value_kernel)
    features = Mul(queries, values)
}
"""


def write(folder):
    """Fills the folder, and returns the arrays that the examples take for granted."""
    random = np.random.default_rng(0)
    y = np.arange(128) % 3
    # Each class is one bright channel, under noise.
    pixels = (random.integers(0, 128, (128, 8, 8, 3)) + 127 * np.eye(3)[y, None, None]).astype(np.uint8)
    x, one_hot = pixels / np.float32(255), np.eye(3, dtype=np.float32)[y]
    arrays = {"x": x[:96], "y": y[:96], "x_test": x[96:], "y_test": y[96:]}
    np.savez(folder / "data.npz", **arrays)
    for name, array in {"x": x, "y": one_hot}.items():
        np.save(folder / f"{name}.npy", array)
        array.tofile(folder / f"{name}.bin")
    for at, (image, label) in enumerate(zip(pixels, y, strict=True)):
        path = folder / ("photos" if at < 96 else "more-photos") / CLASSES[label] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    Image.fromarray(pixels[0]).save(folder / "one.jpg")

    b = ot.Builder(seed=0)
    features = b.flatten(b.average_pool(b.conv2d(b.input([1, 8, 8, 3]), 8, 3, activation="relu"), 4))
    _train(b, features, x, y, CLASSES, folder / "model.tflite", folder / "model.circle")
    trainer = ot.Trainer(
        ot.load(folder / "model.tflite"),
        loss="sparse_categorical_crossentropy",
        optimizer=ot.optimizers.SGD(),
    )
    trainer.save_checkpoint(folder / "state.bin", format="c")

    readings, names = (random.normal(size=(128, 3)) + 4 * one_hot).astype(np.float32), ["run", "sit", "walk"]
    rows = [f"{at % 10},{a},{b},{c},{names[y[at]]}" for at, (a, b, c) in enumerate(readings)]
    (folder / "readings.csv").write_text("\n".join(["subject,ax,ay,az,activity", *rows]))
    b = ot.Builder(seed=0)
    _train(b, b.input([1, 3]), readings, y, names, folder / "gestures.tflite")

    (folder / "spots").mkdir()
    for name, count in {"train": 200, "test": 30}.items():
        lines = []
        for at, (left, top) in enumerate(random.integers(2, 6, (count, 2)).tolist()):
            image = random.integers(0, 16, (8, 8, 3), np.uint8)
            image[top, left] = 255
            Image.fromarray(image).save(folder / f"spots/{name}{at}.png")
            lines.append(json.dumps({"file": f"{name}{at}.png", "point": [left, top]}))
        (folder / f"spots/{name}.jsonl").write_text("\n".join(lines))
    b = ot.Builder(seed=0)
    b.finish(b.dense(b.flatten(b.input([1, 8, 8, 3])), 2)).write(folder / "locator.tflite")

    encoder = onnx.parser.parse_model(ENCODER)
    for name, rows in {"embeddings": 20, "query_kernel": 8, "value_kernel": 8}.items():
        weight = random.normal(size=(rows, 8)).astype(np.float32)
        encoder.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(encoder, folder / "encoder.onnx")
    return arrays | {
        "token_ids": random.integers(0, 20, (96, 6)),
        "attention_mask": np.ones((96, 6), np.int64),
    }


def _train(builder, features, x, y, classes, *paths):
    model = builder.finish(builder.dense(features, len(classes), activation="softmax")).with_classes(classes)
    trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(0.03))
    trainer.fit(x, y, epochs=5, progress=False)
    for path in paths:
        trainer.export(path)
