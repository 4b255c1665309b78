"""Segmenters of several shapes, tuned on generated masks and judged by their stock runtimes."""

import runpy
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import onert_train as ot
from onert_train import cli
from onert_train.data.images.augmentation import MOVES
from onert_train.data.images.file import open_image
from onert_train.data.masks.decoding import COLOUR, Mask
from onert_train.ir.errors import DataError, FileError
from onert_train.tasks.table import allowed_tasks
from tests.formats.onnx.files import graph, node, normal, save, stock
from tests.formats.test_quantized_tflite import Quantizer
from tests.formats.tflite_files import ints, options, run_litert

COLOURS = np.array([[30, 40, 200], [220, 40, 30], [40, 210, 60]], np.uint8)
QUICK = {"scale": 1 / 255, "learning_rate": 0.02, "epochs": 4, "threads": 1, "progress": False}


def blocks(count, classes=3, seed=0):
    return np.random.default_rng(seed).integers(0, classes, (count, 4, 4), np.uint8).repeat(4, 1).repeat(4, 2)


def write(root, masks, saved=Image.fromarray, image="images/{}.png", mask="masks/{}.png"):
    for at, each in enumerate(masks):
        for name, picture in ((image, Image.fromarray(COLOURS[each % 3])), (mask, saved(each))):
            (path := root / name.format(at)).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    return root


def plain(classes=3, stride=1, activation=None):
    net = ot.Builder()
    x = net.conv2d(net.input([1, 16, 16, 3]), 8, 1, stride=stride, activation="relu")
    return net.finish(net.conv2d(x, classes, 1, activation=activation))


def onnx_model(path, ending):
    nodes = [node("Conv", "x a", "c", strides=[2, 2]), node("Tanh", "c", "h")]
    constants, output = {"a": normal(8, 3, 2, 2) / 2}, (1, 5, 16, 16)
    if ending == "transposed":
        nodes.append(node("ConvTranspose", "h w b", "y", strides=[2, 2]))
        constants |= {"w": normal(8, 5, 2, 2), "b": normal(5)}
    elif ending == "sigmoid":
        nodes += [node("Resize", "h - twice", "r"), node("Conv", "r w b", "z", pads=[1] * 4)]
        nodes.append(node("Sigmoid", "z", "y"))
        constants |= {"twice": np.float32([1, 1, 2, 2]), "w": normal(1, 8, 3, 3) / 9, "b": normal(1)}
        output = (1, 1, 16, 16)
    else:
        nodes += [node("Conv", "h w b", "z"), node("Resize", "z - - sizes", "r", mode="linear")]
        nodes.append(node("ArgMax", "r", "y", axis=1, keepdims=0))
        constants |= {"w": normal(5, 8, 1, 1), "b": normal(5), "sizes": np.int64([1, 5, 16, 16])}
        output = np.zeros((1, 16, 16), np.int64)
    return save(path, graph(nodes, {"x": (1, 3, 16, 16)}, {"y": output}, **constants))


def mean_iou(chosen, truth):
    return np.mean(
        [((chosen == k) & (truth == k)).sum() / ((chosen == k) | (truth == k)).sum() for k in set(truth.flat)]
    )


def onnx_outputs(path, masks):
    return np.vstack(
        [stock(path, [x[None]])[0] for x in COLOURS[masks].transpose(0, 3, 1, 2) / np.float32(255)]
    )


def read(root, model=None, **given):
    data = ot.data.load_data(root, model or plain(), **given)[0]
    return data.y[0][:], data.preprocessing["mask_values"]


@pytest.mark.parametrize("ending", ["transposed", "sigmoid", "argmax"])
def test_an_onnx_segmenter_learns_new_classes(tmp_path, ending):
    model, out, test = onnx_model(tmp_path / "a.onnx", ending), tmp_path / "b.onnx", blocks(4, seed=1)
    data = write(tmp_path / "data", blocks(16), lambda x: Image.fromarray(x * 7 + 3))
    assert ot.finetune(model, data, new_head=True, export=out, **QUICK).task == "segment"
    chosen = y if (y := onnx_outputs(out, test)).ndim == 3 else y.argmax(1)
    assert (score := mean_iou(chosen, test)) > 0.85
    assert ot.load(out).classes == ("3", "10", "17")

    folder = write(tmp_path / "test", test, lambda x: Image.fromarray(x * 7 + 3))
    assert ot.evaluate(out, folder, progress=False).scores["mean_iou"] == pytest.approx(score, abs=2e-3)
    header, first, *_ = ot.predict(out, folder / "images", progress=False).rows()
    assert header == ["file", "3", "10", "17"]
    assert first[1:] == pytest.approx(np.bincount(chosen[0].ravel()) / 256, abs=0.01)


def test_a_quantized_tflite_segmenter_learns_new_classes(tmp_path):
    s, strides = Quantizer("int8"), {"strideH": 2, "strideW": 2}
    x = s.operator("QUANTIZE", [s.input(1, 16, 16, 3)], shape=(1, 16, 16, 3), **s.range(0, 1))
    weights = s.weights("low", x, normal(8, 4, 4, 3) / 8, axis=0)
    window = options("Conv2D", strideH=4, strideW=4)
    x = s.operator("CONV_2D", [x, *weights], window, shape=(1, 4, 4, 8), **s.range(-3, 3))
    kernel, bias = s.weights("up", x, normal(5, 2, 2, 8), axis=0)
    inputs = [ints(1, 8, 8, 5), kernel, x, bias]
    x = s.operator(
        "TRANSPOSE_CONV", inputs, options("TransposeConv", **strides), shape=(1, 8, 8, 5), **s.range(-4, 4)
    )
    x = s.operator("RESIZE_NEAREST_NEIGHBOR", [x, ints(16, 16)], shape=(1, 16, 16, 5), **s.range(-4, 4))
    s.operator("DEQUANTIZE", [x], shape=(1, 16, 16, 5))
    data, out, test = write(tmp_path / "data", blocks(16)), tmp_path / "b.tflite", blocks(1, seed=1)
    ot.finetune(
        s.save(tmp_path / "a.tflite"), data, new_head=True, export=out, **QUICK | {"learning_rate": 1e-4}
    )
    [scores] = run_litert(out, [COLOURS[test] / np.float32(255)])
    assert scores.shape == (1, 16, 16, 3) and mean_iou(scores.argmax(-1), test) > 0.9


def test_classes_are_added_by_name(tmp_path):
    (write(tmp_path, blocks(16)) / "labels.txt").write_text("sea\nroof\nlawn\n")
    model = plain(2).with_classes(["lawn", "sea"])
    with pytest.raises(DataError, match="lacks: 'roof'"):
        ot.finetune(plain().with_classes(["lawn", "sea", "sand"]), tmp_path, **QUICK)
    trainer = ot.finetune(
        model, tmp_path, add_classes=True, **QUICK | {"epochs": 12, "batch_size": 2}
    ).trainer
    chosen = trainer.predict(COLOURS[blocks(2)] / np.float32(255)).argmax(-1)
    assert np.array_equal(chosen, (blocks(2) + 1) % 3)


def test_one_sigmoid_stays_and_ignores_255(tmp_path):
    model, out, masks = onnx_model(tmp_path / "a.onnx", "sigmoid"), tmp_path / "b.onnx", blocks(16)
    data = write(tmp_path / "data", masks, lambda x: Image.fromarray(np.uint8([0, 1, 255])[x]))
    ot.finetune(model, data, export=out, report=tmp_path / "run.html", **QUICK | {"epochs": 10})
    chosen = onnx_outputs(out, masks)[:, 0] > 0.5
    assert (score := mean_iou(chosen[masks < 2], masks[masks < 2])) > 0.85
    scores = ot.evaluate(out, data, progress=False).scores
    assert scores["mean_iou"] == pytest.approx(score, abs=2e-3)
    assert scores["accuracy"] == pytest.approx((chosen == masks)[masks < 2].mean(), abs=2e-3)
    assert "Before: " in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(("layout", "moves"), [("anywhere", 2), ("sky above", 1), ("left lane", 0)])
def test_the_data_decides_on_mirrors_and_turns(tmp_path, layout, moves):
    masks = blocks(12, 2)
    if layout != "anywhere":  # The third class looks like the first, so only its place tells.
        part = masks[:, :8] if layout == "sky above" else masks[:, :, :8]
        part[part == 0] = 3
    plain(5, stride=2).write(tmp_path / "a.tflite")
    given = {"new_head": True, "scale": 1 / 255, "epochs": 2, "threads": 1, "progress": False}
    result = ot.finetune(
        tmp_path / "a.tflite", write(tmp_path / "data", masks), export=tmp_path / "b.tflite", **given
    )
    kinds = next(fact.value for fact in result.facts if fact.label == "Augment").split(", ")
    assert [kind for kind in kinds if kind in ("flip", "turn")] == ["flip", "turn"][:moves]

    chosen = run_litert(tmp_path / "b.tflite", [COLOURS[masks[:1] % 3] / np.float32(255)])[0].argmax(-1)
    assert np.array_equal(chosen == 1, masks[:1, ::2, ::2] == 1)


def paletted(mask, order=(0, 1, 2), colours=COLOURS):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[mask])
    image.putpalette(colours[list(order)].ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("saved", "values", "order"),
    [
        (paletted, [0, 1, 2], [0, 1, 2]),
        (lambda x: Image.fromarray(x.astype(np.uint16) * 1000), [0, 1000, 2000], [0, 1, 2]),
        (lambda x: Image.fromarray(x * 9).convert("RGBA").resize((48, 48), 0), [0, 9, 18], [0, 1, 2]),
        (lambda x: paletted(x, (2, 0, 1), np.uint8([[0] * 3, [5] * 3, [9] * 3])), [0, 5, 9], [0, 1, 2]),
        (lambda x: Image.fromarray(COLOURS[x]), ["#1e28c8", "#28d23c", "#dc281e"], [0, 2, 1]),
        (lambda x: paletted(x, np.roll([0, 1, 2], x[0, 0])), ["#1e28c8", "#28d23c", "#dc281e"], [0, 2, 1]),
    ],
    ids=["palette", "16 bits", "larger RGBA", "grey palette", "colour", "a palette each"],
)
def test_masks_are_read_however_they_are_saved(tmp_path, saved, values, order):
    labels, found = read(write(tmp_path, blocks(6), saved))
    assert found == values and np.array_equal(labels, np.array(order)[blocks(6)])


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("1", "png"), ("RGB", "jpg")])
def test_black_and_white_are_two_classes(tmp_path, mode, suffix):
    write(
        tmp_path, blocks(3, 2), lambda x: Image.fromarray(x * 255).convert(mode), mask=f"masks/{{}}.{suffix}"
    )
    labels, values = read(tmp_path, plain(1))
    assert values == [0, 255] and np.array_equal(labels, blocks(3, 2))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("VOC2012/JPEGImages/{}.png", "VOC2012/SegmentationClass/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("train_images/img_{}.png", "train_labels/mask_{}.png"),
        ("tile {}/images/a.png", "tile {}/masks/a.png"),
        ("img_dir/train/{}.png", "ann_dir/train/{}.png.png"),
    ],
)
def test_masks_are_found(tmp_path, image, mask):
    assert np.array_equal(read(write(tmp_path, blocks(3), image=image, mask=mask))[0], blocks(3))


def test_vocs_lists_split_the_images_and_its_label_map_names_them(tmp_path):
    write(tmp_path, blocks(5), image="JPEGImages/{}.png", mask="SegmentationClass/{}.png")
    (tmp_path / "SegmentationClass/4.png").unlink()
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("0\n1\n3\n")
    (lists / "val.txt").write_text("2\n")
    (tmp_path / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nsea:0,0,0::\nroof:9,0,0::\nlawn:0,9,0::\n"
    )
    train, held_out = ot.data.load_data(tmp_path, plain().with_classes(["lawn", "sea", "roof"]))
    assert train.size == 3 and np.array_equal(held_out.y[0][:], (blocks(5)[2:3] + 1) % 3)


def test_masks_move_with_their_images(tmp_path):
    data = ot.data.load_data(write(tmp_path, blocks(24)), plain(stride=2), augment=MOVES)[0]
    x, y = (side[0].for_epoch(0, 1)[:] for side in data)
    shown = np.abs(x.reshape(24, 8, 2, 8, 2, 1, 3).mean((2, 4)) - COLOURS).sum(-1).argmin(-1)
    assert (shown == y).mean() > 0.93 and (y == data.y[0][:]).mean() < 0.6


@pytest.mark.parametrize(
    ("values", "resize"),
    [([0, 1, 2], "pad"), ([0, 300, 9], "stretch"), (["#1e28c8", 0, "#dc281e"], "pad"), ([4, 5, 6], "crop")],
)
def test_predict_writes_masks_that_lie_over_their_images(tmp_path, values, resize):
    # Each pixel's class is its brightest channel.
    nodes, kernel = [node("Conv", "x w", "y")], np.eye(3, dtype="float32")[[2, 0, 1], :, None, None]
    path = save(tmp_path / "a.onnx", graph(nodes, {"x": (1, 3, 16, 16)}, {"y": (1, 3, 16, 16)}, w=kernel))
    ot.load(path).with_preprocessing({"mask_values": values, "resize": resize}).write(tmp_path / "b.onnx")
    truth = blocks(2)[:, :8].repeat(4, 1).repeat(4, 2)
    data = shutil.make_archive(
        tmp_path / "data", "zip", write(tmp_path / "data", truth, image="{}/a.png", mask="../{}.png")
    )
    words = ["predict", str(tmp_path / "b.onnx"), "--data", data, "--out", str(tmp_path / "found")]
    assert cli.main(words) == 0

    for at, classes in enumerate(truth):
        wanted = np.array([COLOUR + int(x[1:], 16) if isinstance(x, str) else x for x in values])[classes]
        if resize == "crop":
            wanted[:, :16] = wanted[:, -16:] = 255
        with open_image(tmp_path / f"found/{at}/a.png") as image:
            assert image.frame[:2] == wanted.shape
            assert (Mask.read(image, *map(np.arange, wanted.shape)).values == wanted).mean() > 0.98
    assert cli.main(words) != 0  # It could be the folder of the true masks.


def test_a_classifiers_last_map_is_no_segmentation():
    net = ot.Builder()
    model = net.finish(
        net.dense(net.flatten(net.conv2d(net.input([1, 16, 16, 3]), 8, 1)), 4, activation="softmax")
    )
    assert [[task.name for task in allowed_tasks(x)] for x in (model, plain(5))] == [
        ["classify"],
        ["segment", "regress"],
    ]


def test_the_recipe_runs(tmp_path, monkeypatch, capsys):
    plain(5).with_preprocessing({"scale": 1 / 255}).write(tmp_path / "a.tflite")
    paths = [
        tmp_path / "a.tflite",
        write(tmp_path / "train", blocks(12)),
        write(tmp_path / "test", blocks(2, seed=1)),
    ]
    monkeypatch.setattr(sys, "argv", ["segment.py", *map(str, paths), str(tmp_path / "b.tflite")])
    runpy.run_module("recipes.segment")
    assert float(capsys.readouterr().out.split("Mean IoU: ")[-1].strip("%\n")) > 95


def test_padding_is_ignored(tmp_path):
    labels = read(write(tmp_path, blocks(3)[:, :8]), resize="pad")[0]
    assert np.array_equal(labels[:, 4:12], blocks(3)[:, :8]) and (labels[:, :4] == 255).all()


def test_a_bad_mask_is_named(tmp_path):
    write(tmp_path, blocks(30))
    (tmp_path / "masks/1.png").unlink()
    (tmp_path / "masks/2.png").write_bytes(b"?")
    Image.new("L", (16, 9)).save(tmp_path / "masks/3.png")
    with pytest.raises(FileError, match=r"(?s)1\.png: it has no mask.*2\.png.*3\.png: it is 16x9"):
        read(tmp_path)
    assert np.array_equal(read(tmp_path, skip_bad=True)[0], np.delete(blocks(30), [1, 2, 3], 0))
    Image.new("L", (16, 16), 7).save(tmp_path / "masks/4.png")
    with pytest.raises(DataError, match=r"4\.png has the value 7"):
        read(tmp_path, plain().with_preprocessing({"mask_values": [0, 1, 2]}), skip_bad=True)
