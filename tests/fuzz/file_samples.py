"""Sound data files, checkpoints, adapters and settings, with the models that take them.

Each sample is a folder. Only what lies in its `case` is damaged, and `sound` keeps a copy to compare with.
"""

import gzip
import io
import shutil
import struct

import numpy as np

import onert_train as ot
from onert_train.model.metadata import Metadata
from tests.support import classifier_data, classifier_trainer, small_classifier

CLASSES = ("a", "b", "c")
X, Y = classifier_data(12)
PIXELS = (X[..., [0, 1, 0]] * 160).astype(np.uint8)
LOSS = "sparse_categorical_crossentropy"
FIT = {"validation": (X[:4], Y[:4]), "patience": 5, "progress": False}
OPTIMIZERS = {
    "sgd": lambda: ot.optimizers.SGD(0.01),
    "adam": lambda: ot.optimizers.Adam(0.01),
    "accumulating": lambda: ot.optimizers.Adam(0.01, accumulate=3),
}


def classifier(*shape):
    b = ot.Builder(0)
    x = b.input([1, *shape], name="x")
    return b.finish(b.dense(b.flatten(x) if len(shape) > 1 else x, 3, activation="softmax", name="head"))


def trainer(model, optimizer="sgd"):
    return classifier_trainer(model, optimizer=OPTIMIZERS[optimizer](), batch_size=4, threads=1)


def _sample(root, files, model=None):
    for name, content in files.items():
        (path := root / "case" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    shutil.copytree(root / "case", root / "sound")
    if model is not None:
        trainer(model).export(root / "model.tflite")
    return root


def _saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def _gzipped(files):
    return {f"{name}.gz": gzip.compress(content, mtime=0) for name, content in files.items()}


def _idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def arrays(folder):
    x, y, model = PIXELS[:4, :2, :3], Y[:4], classifier(2, 3, 3)
    npy = {"x.npy": _saved(np.save, x / np.float32(255)), "y.npy": _saved(np.save, y)}
    wide = {"x.npy": _saved(np.save, np.asfortranarray(x, ">f8")), "y.npy": _saved(np.save, np.eye(3)[y])}
    idx = {"train-images-idx3-ubyte": _idx(x), "train-labels-idx1-ubyte": _idx(y)}
    parts = {"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]}
    kinds = {"npy": npy, "npy-wide": wide, "idx": idx, "npy-gzip": _gzipped(npy), "idx-gzip": _gzipped(idx)}
    kinds["stored-zip"] = {"data.npz": _saved(np.savez, **parts)}
    kinds["compressed-zip"] = {"data.npz": _saved(np.savez_compressed, **parts)}
    return [_sample(folder / name, files, model) for name, files in kinds.items()]


def _table(delimiter, labels, header=True):
    rows = [
        [*(f"{value:.2f}" for value in x.flat[:3]), str(label)] for x, label in zip(X, labels, strict=True)
    ]
    return "".join(delimiter.join(row) + "\n" for row in [["p", "q", "r", "label"]] * header + rows)


def tables(folder):
    import pandas as pd

    words = [CLASSES[y] for y in Y]
    quoted = "# a remark\n" + _table(";", [f'"{word}"' for word in words]).replace(".", ",")
    plain = {"data.csv": _table(",", Y).encode()}
    kinds = {"csv": plain, "csv-gzip": _gzipped(plain), "quoted": {"data.csv": quoted.encode("utf-8-sig")}}
    kinds["tsv"] = {"data.tsv": _table("\t", words, header=False).encode()}
    kinds["utf-16"] = {"data.txt": _table("\t", words).replace("\n", "\r\n").encode("utf-16")}
    frame = pd.read_csv(io.BytesIO(plain["data.csv"]))
    kinds["xlsx"] = {"data.xlsx": _saved(frame.to_excel)}
    kinds["parquet"] = {"data.parquet": frame.to_parquet()}
    kinds["jsonl"] = {"data.jsonl": frame.to_json(orient="records", lines=True).encode()}
    kinds["csv-zip"] = {
        "data.zip": _saved(frame.to_csv, compression={"method": "zip", "archive_name": "a.csv"})
    }
    return [_sample(folder / name, files, classifier(3)) for name, files in kinds.items()]


def _picture(pixels, format, mode, options):
    from PIL import Image

    return _saved(lambda file: Image.fromarray(pixels).convert(mode).save(file, format, **options))


def images(folder):
    from PIL import Image

    turned, model = Image.Exif(), classifier(4, 4, 3)
    turned[0x0112] = 6
    kinds = {
        "png": ("png", "RGBA", {"exif": turned}),
        "palette-png": ("png", "P", {"transparency": 0, "bits": 4}),
        "jpeg": ("jpeg", "RGB", {"exif": turned}),
        "progressive": ("jpeg", "CMYK", {"progressive": True}),
        "bmp": ("bmp", "RGB", {}),
        "gif": ("gif", "P", {}),
        "tiff": ("tiff", "RGB", {}),
        "lzw": ("tiff", "RGB", {"compression": "tiff_lzw"}),
        "webp": ("webp", "RGB", {}),
        "lossless": ("webp", "RGBA", {"lossless": True}),
        "ppm": ("ppm", "RGB", {}),
    }
    return [
        _sample(folder / name, {f"{at}/x.{form[0]}": _picture(PIXELS[at], *form) for at in range(3)}, model)
        for name, form in kinds.items()
    ]


def commands(folder):
    return [*arrays(folder), *tables(folder), *images(folder)]


def _written(folder, write):
    write(folder / "written")
    return (folder / "written").read_bytes()


class _Interruption(ot.Callback):
    """Leaves a checkpoint from the middle of the second epoch."""

    def __init__(self, path):
        self.path = path

    def on_step(self, trainer, record):
        if record["step"] == 5:
            trainer.save_checkpoint(self.path)


def checkpoints(folder):
    def interrupted(name):
        fit = trainer(small_classifier(), name).fit
        return _written(folder, lambda path: fit(X, Y, epochs=2, callbacks=[_Interruption(path)], **FIT))

    return [_sample(folder / name, {"run.ckpt": interrupted(name)}) for name in OPTIMIZERS]


def onert_checkpoints(folder):
    def sample(name):
        trainer(small_classifier()).export(folder / "model.circle")
        trained = trainer(ot.load(folder / "model.circle"), name)
        trained.step(X[:4], Y[:4])
        content = _written(folder, lambda path: trained.save_checkpoint(path, format="onert"))
        root = _sample(folder / name, {"run.ckpt": content})
        shutil.copy(folder / "model.circle", root)
        return root

    return [sample("sgd"), sample("adam")]


def adapters(folder):
    from tests.formats.test_adapter import int8_file

    trainer(small_classifier()).export(plain := folder / "plain.tflite")
    kinds = {
        "plain": (plain, lambda model: model.with_classes(CLASSES).with_preprocessing({"scale": 0.5})),
        "wider": (plain, lambda model: ot.add_classes(ot.replace_head(model, CLASSES), ["d"])),
        "inner": (plain, lambda model: ot.add_head(model.with_outputs(["op:3"]), 3)),
        "int8": (int8_file(folder), lambda model: model),
    }
    samples = []
    for name, (path, change) in kinds.items():
        model = ot.add_lora(change(ot.load(path)), rank=2)
        trained = classifier_trainer(model, trainable="all" if name == "int8" else ["new", "biases"])
        trained.fit(X, Y, progress=False)
        samples.append(_sample(folder / name, {"adapter": _written(folder, trained.save_adapter)}))
        shutil.copy(path, samples[-1] / "model.tflite")
    return samples


def notes(folder):
    scaling = {"scale": 0.5, "offset": -1, "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}
    columns = {"columns": ["r", "q", "p"], "label_column": "label", "ignore_columns": []}
    pictures = {
        f"{name}/x.png": _picture(x, "png", "RGB", {}) for name, x in zip(CLASSES, PIXELS, strict=False)
    }
    kinds = {
        "table": ((3,), columns, {"data.csv": _table(",", [CLASSES[y] for y in Y]).encode()}),
        "images": ((4, 4, 3), {"resize": "pad", "size": [4, 4], "channels": 3}, pictures),
    }
    samples = []
    for name, (shape, settings, data) in kinds.items():
        root = _sample(
            folder / name, {"notes.json": Metadata(CLASSES, scaling | settings).encoded()}, classifier(*shape)
        )
        _sample(root / "data", data)
        samples.append(root)
    return samples


def exec_times(folder):
    ot.measure(small_classifier(), folder / "times", backends=("native", "reference"), loss=LOSS, threads=1)
    return [_sample(folder / "measured", {"exec_time.json": (folder / "times").read_bytes()})]
