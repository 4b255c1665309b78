"""Small jobs of every task and format. Each writes its files, and returns the command's words and what may vary."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import onert_train as ot

SHARED = Path(__file__).parents[2].parent / "shared"
JOBS = {}


class Job(NamedTuple):
    model: Path
    flags: str
    batch_sizes: tuple = (4, 16, 32)
    variants: tuple = ("", "--trainable last:2", "--lora 4 --save-adapter adapter.safetensors")
    is_light: bool = False  # The trials of the learning rate take little time.


def job(needs=""):
    def add(make):
        if not needs or (SHARED / needs).exists():
            JOBS[make.__name__] = make
        return make

    return add


def arrays(folder, shape, samples, classes, dtype=np.float32):
    x = np.random.default_rng(0).random((samples, *shape)) * (255 if dtype == np.uint8 else 1)
    np.savez(folder / "data.npz", x=x.astype(dtype), y=np.arange(samples) % classes)
    return f"--data {folder}/data.npz"


def some(source, folder, each):
    """Copies a few files from every subfolder."""
    for child in source.iterdir():
        if child.is_file():
            shutil.copyfile(child, folder / child.name)
            continue
        (folder / child.name).mkdir()
        for path in sorted(child.iterdir())[:each]:
            shutil.copyfile(path, folder / child.name / path.name)
    return f"--data {folder}"


def dense(path, *widths, activation="softmax"):
    net = ot.Builder()
    x = net.input([1, widths[0]])
    for width in widths[1:-1]:
        x = net.dense(x, width, activation="relu")
    net.finish(net.dense(x, widths[-1], activation=activation)).write(path)
    return path


def convolutions(path, side, pools):
    net = ot.Builder()
    x = net.input([1, side, side, 3])
    for width in (16, 32, 32):
        x = net.conv2d(x, width, 3, stride=2 if pools else 1, activation="relu")
    net.finish(net.dense(net.flatten(x), 3, activation="softmax") if pools else net.conv2d(x, 3, 1)).write(
        path
    )
    return path


@job()
def wide_dense(folder):
    return Job(dense(folder / "model.tflite", 1024, 1024, 1024, 1024, 5), arrays(folder, (1024,), 64, 5))


@job()
def many_samples(folder):
    model = dense(folder / "model.circle", 512, 256, 64, 10)
    return Job(model, arrays(folder, (512,), 12_000, 10), (64, 256), ("", "--trainable last:2", "--new-head"))


@job()
def many_classes(folder):
    model = dense(folder / "model.tflite", 64, 384, 10)
    return Job(model, arrays(folder, (64,), 600, 120), (32,), ("--new-head",))


@job()
def regression(folder):
    rows = np.random.default_rng(0).normal(size=(3000, 21))
    header = ",".join([*(f"x{n}" for n in range(20)), "target"])
    np.savetxt(folder / "rows.csv", rows, "%.4f", ",", header=header, comments="")
    model = dense(folder / "model.tflite", 20, 64, 1, activation=None)
    return Job(model, f"--data {folder}/rows.csv", is_light=True)


@job()
def large_photos(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    for number in range(12):
        (path := folder / "photos" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.roll(pixels, number, 0)).resize((3000, 2000) if number < 3 else (400, 300))
        image.save(path / f"{number}.{'png' if number % 2 else 'jpg'}", progressive=True, compress_level=1)
    flags = f"--data {folder}/photos --scale 1/255 --validation-split 0.25"
    return Job(
        convolutions(folder / "model.tflite", 96, True),
        flags,
        (4, 8),
        ("--new-head", "--new-head --augment flip"),
    )


@job()
def masks(folder):
    for number in range(16):
        mask = np.random.default_rng(number).integers(0, 3, (4, 4), np.uint8).repeat(24, 0).repeat(24, 1)
        for name, pixels in (("images", np.eye(3, dtype=np.uint8)[mask] * 200), ("masks", mask)):
            (path := folder / "data" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path / f"{number}.png")
    flags = f"--data {folder}/data --scale 1/255 --task segment"
    return Job(convolutions(folder / "model.tflite", 96, False), flags, (2, 8), ("", "--new-head"))


@job()
def boxes(folder):
    from tests.tasks.ssd_files import squares, ssd

    squares(folder / "data", 24)
    flags = f"--data {folder}/data --task detect --scale 1/255"
    return Job(ssd(folder / "model.tflite"), flags, (4, 8), ("--new-head",))


@job()
def texts(folder):
    import onnx
    import tokenizers

    from tests.formats.onnx.files import node

    random, words = np.random.default_rng(0), ["[PAD]", "[UNK]", *(f"w{n}" for n in range(8000))]
    shapes = {"words": (len(words), 256), "up": (256, 1024), "down": (1024, 256)}
    nodes = [node("Gather", "words input_ids", "a"), node("MatMul", "a up", "b"), node("Relu", "b", "c")]
    nodes += [node("MatMul", "c down", "hidden")]
    graph = onnx.helper.make_graph(
        nodes,
        "encoder",
        [
            onnx.helper.make_tensor_value_info(x, 7, ["batch", "length"])
            for x in ("input_ids", "attention_mask")
        ],
        [onnx.helper.make_tensor_value_info("hidden", 1, ["batch", "length", 256])],
        [onnx.numpy_helper.from_array(random.normal(0, 0.05, x).astype("f"), k) for k, x in shapes.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    rows = (f"{' '.join(random.choice(words[2:], random.integers(3, 40)))},{'abc'[n % 3]}" for n in range(90))
    (folder / "texts.csv").write_text("\n".join(["text,label", *rows]))
    flags = f"--data {folder}/texts.csv --tokenizer {folder}/tokenizer.json"
    return Job(folder / "model.onnx", flags, (8, 16), ("--new-head", "--task embed"))


@job()
def chats(folder):
    from tests.formats.gguf_files import write_model
    from tests.tasks.test_chat import CHATS, METADATA, TOKENS

    sizes = {"width": 256, "hidden": 1024, "blocks": 3, "head_width": 64, "vocabulary": len(TOKENS)}
    model = write_model(folder / "model.gguf", storage="Q4_0", metadata=METADATA, **sizes)
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS[:60])))
    return Job(model, f"--data {folder}/chats.jsonl", (1, 2), ("", "--lora 16 --save-adapter adapter.gguf"))


@job("models")
def mobilenet(folder):
    return Job(
        SHARED / "models/mobilenet_v2.tflite",
        _images(folder, "models/mobilenet_v2.tflite", 10) + " --scale 1/255",
        (2, 8),
    )


@job("public")
def int8(folder):
    return Job(
        SHARED / "public/resnet8_int8.tflite",
        _images(folder, "public/resnet8_int8.tflite", 60) + " --scale 1",
    )


@job("public")
def digits(folder):
    return Job(SHARED / "public/mnist.onnx", arrays(folder, (1, 28, 28), 300, 10), is_light=True)


@job("public")
def recurrent(folder):
    return Job(
        SHARED / "public/mnist_lstm.tflite", arrays(folder, (28, 28), 100, 10), variants=("", "--new-head")
    )


def _images(folder, model, samples):
    shape = ot.load(SHARED / model).input_types[0].shape[1:]
    return f"{arrays(folder, shape, samples, 2, np.uint8)} --validation-split 0.2"


@job("jobs")
def photos(folder):
    flags = f"{some(SHARED / 'jobs/photos/train', folder, 5)} --new-head --validation-split 0.2"
    return Job(SHARED / "jobs/models/mobilenet_v1_uint8.tflite", flags, (8, 32), ("", "--trainable last:6"))


@job("jobs")
def keywords(folder):
    flags = f"{some(SHARED / 'jobs/keywords/train', folder, 5)} --new-head --front-end mlperf-kws"
    return Job(
        SHARED / "public/dscnn_kws.tflite",
        f"{flags} --validation-split 0.2",
        variants=("", "--trainable last:6"),
    )


@job("jobs")
def sounds(folder):
    flags = f"{some(SHARED / 'jobs/sounds/train', folder, 3)} --new-head --validation-split 0.34"
    return Job(SHARED / "jobs/models/yamnet.tflite", flags, (4, 16), ("", "--trainable new"))


@job("jobs")
def sensors(folder):
    flags = f"--data {SHARED}/jobs/sensors/train.csv --new-head --window 64 --hop 16 --group-column recording"
    return Job(SHARED / "jobs/models/exercises.onnx", flags, (16, 32), ("",), is_light=True)


@job("jobs")
def anomalies(folder):
    flags = (
        f"--data {SHARED}/jobs/anomaly/train.csv --task anomaly --window 64 --hop 16 --group-column recording"
    )
    return Job(SHARED / "jobs/models/motion_autoencoder.onnx", flags, (16, 32), ("",), is_light=True)


@job()
def package(folder):
    (root := folder / "model" / "metadata").mkdir(parents=True)
    dense(folder / "model/model.circle", 256, 512, 4)
    manifest = {"major-version": "1", "minor-version": "0", "patch-version": "0"}
    (root / "MANIFEST").write_text(
        json.dumps(manifest | {"models": ["model.circle"], "model-types": ["circle"]})
    )
    return Job(folder / "model", arrays(folder, (256,), 100, 4), is_light=True)
