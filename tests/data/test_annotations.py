"""Boxes land on their objects' pixels, whatever the format, the layout, the resizing and the augmentation."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

import onert_train as ot
from onert_train.data import find_classes, load_data
from onert_train.data.annotations.boxes import move_boxes
from onert_train.data.images.augmentation import augment
from onert_train.data.view import ImageLayout

NAMES = ("red", "green")
WIDTH, HEIGHT = 120, 80
OBJECTS = {"a": [(0, 10, 20, 50, 60), (1, 70, 8, 110, 40)], "b": [(1, 40, 30, 90, 70)], "c": []}  # x, y, x, y


def picture(path, objects, **saving):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for number, left, top, right, bottom in objects:
        pixels[top:bottom, left:right, number] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **saving)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)


def voc(objects, width=WIDTH, height=HEIGHT):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    box = "<object><name>{}</name><bndbox>" + edges + "</bndbox></object>"
    boxes = "".join(box.format(NAMES[number], *edges) for number, *edges in objects)
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>old.jpg</filename>{size}{boxes}</annotation>"


def yolo(objects):
    return "".join(
        f"{n} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}\r\n"
        for n, a, b, c, d in objects
    )


def coco(keys):
    return json.dumps(
        {
            "categories": [{"id": at * 3, "name": name} for at, name in enumerate(("things", *NAMES))],
            "images": [
                {"id": key, "file_name": f"{key}.png", "width": WIDTH, "height": HEIGHT} for key in keys
            ],
            "annotations": [
                {"image_id": key, "category_id": 3 + n * 3, "bbox": [a, b, c - a, d - b]}
                for key in keys
                for n, a, b, c, d in OBJECTS[key]
            ],
        }
    )


def cvat(keys):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    boxes = {key: "".join(box.format(NAMES[n], *edges) for n, *edges in OBJECTS[key]) for key in keys}
    images = (f'<image name="{k}.png" width="{WIDTH}" height="{HEIGHT}">{boxes[k]}</image>' for k in keys)
    return f"<annotations>{''.join(images)}</annotations>"


YAML = "path: /elsewhere\ntrain: {}\nval: {}\nnames: {}"
# Where the images go, where their annotations, in which format, and the other files.
LAYOUTS = {
    "voc": (
        "JPEGImages",
        "Annotations/{key}.xml",
        voc,
        {
            "ImageSets/Main/trainval.txt": "a\nb\nc",
            "ImageSets/Main/val.txt": "b",
            "ImageSets/Main/red_train.txt": "b -1",
        },
    ),
    "labelimg": ("{split}", "{split}/{key}.xml", voc, {}),
    "labelimg yolo": ("{split}", "{split}/{key}.txt", yolo, {"train/classes.txt": "\ufeffred\r\ngreen\r\n"}),
    "ultralytics": (
        "images/{split}",
        "labels/{split}/{key}.txt",
        yolo,
        {"data.yaml": YAML.format("images/train", "[images/valid]", "{0: red, 1: green}")},
    ),
    "roboflow": (
        "{split}/images",
        "{split}/labels/{key}.txt",
        yolo,
        {
            "data.yaml": YAML.format("../train/images", "../valid/images", "['red', 'green']"),
            "README.roboflow.txt": "Hello",
        },
    ),
    "darknet": (
        "obj",
        "obj/{key}.txt",
        yolo,
        {
            "obj.names": "red\ngreen",
            "train.txt": "data/obj/a.png\ndata/obj/c.png",
            "test.txt": "data/obj/b.png",
        },
    ),
    "coco": ("{split}2017", "annotations/instances_{split}2017.json", coco, {}),
    "roboflow coco": ("{split}", "{split}/_annotations.coco.json", coco, {}),
    "cvat": ("images/{split}", "annotations.xml", cvat, {}),
}


def make(root, layout):
    images, annotations, format, others = LAYOUTS[layout]
    for split, keys in {"train": "ac", "valid": "b"}.items():
        for key in keys:
            picture(root / images.format(split=split) / f"{key}.png", OBJECTS[key])
            content = {coco: keys, cvat: "abc"}.get(format, OBJECTS[key])
            write(root / annotations.format(split=split, key=key), format(content))
    for name, text in others.items():
        write(root / name, text)
    return root


def load(path, classes=NAMES, **options):
    builder = ot.Builder()
    model = builder.finish(builder.input((1, 48, 64, 3)) * 2)
    return load_data(path, replace(model, classes=classes), annotations="auto", **options)


def assert_on_objects(data, epoch=0, pixels=1.0):
    for image, boxes in zip(*(view.for_epoch(0, epoch)[:] for view in data.x + data.y), strict=True):
        for number, *box in boxes[boxes[:, 0] >= 0]:
            rows, columns = np.nonzero(image[..., int(number)] > 127)
            seen = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
            np.testing.assert_allclose(np.multiply(box, [48, 64, 48, 64]), seen, atol=pixels)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout_gives_the_same_boxes_and_splits(tmp_path, layout):
    train, held_out = load(make(tmp_path, layout))
    assert train.targets["boxes"][:][..., 0].tolist() == [[0, 1], [-1, -1]]
    assert held_out.targets["boxes"][:][..., 0].tolist() == [[1, -1]]
    assert_on_objects(train)
    assert_on_objects(held_out)
    assert find_classes(tmp_path, annotations="auto") == (
        NAMES if LAYOUTS[layout][2] is yolo else NAMES[::-1]
    )


@pytest.mark.parametrize(
    ("layout", "part", "size"),
    [
        ("ultralytics", "data.yaml", 2),
        ("ultralytics", "images/valid", 1),
        ("roboflow", "valid", 1),
        ("roboflow", "valid/images", 1),
        ("coco", "annotations/instances_valid2017.json", 1),
    ],
)
def test_a_part_of_a_data_set_finds_the_rest(tmp_path, layout, part, size):
    data, _ = load(make(tmp_path, layout) / part, NAMES[::-1])
    assert data.size == size
    assert data.y[0][:][0, 0, 0] == size - 1  # By name, and not by the file's number.


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("is_drawn_upright", [False, True])
def test_boxes_follow_resizing_and_exif(tmp_path, resize, orientation, is_drawn_upright):
    exif = Image.Exif()
    exif[0x112] = orientation
    picture(tmp_path / "a.png", OBJECTS["b"], exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    y, x = np.nonzero(upright[..., 1])
    drawn = voc([(1, x.min(), y.min(), x.max() + 1, y.max() + 1)], *upright.shape[1::-1])
    write(tmp_path / "a.xml", drawn if is_drawn_upright else voc(OBJECTS["b"]), "utf-16")
    data, _ = load(tmp_path, resize=resize)
    assert data.y[0][:][0, 0, 0] == 1
    assert_on_objects(data)


@pytest.mark.parametrize(
    ("kinds", "pixels"), [("flip,shift,crop,colour", 1.5), ("flip,crop,rotate", 4), ("turn", 1)]
)
def test_boxes_follow_augmentation(tmp_path, kinds, pixels):
    data, _ = load(make(tmp_path, "labelimg"), augment=kinds)
    assert not np.allclose(data.y[0].for_epoch(0, 0)[:], data.y[0][:])
    for epoch in range(12):
        assert_on_objects(data, epoch, pixels)


def test_boxes_follow_quarter_turns():
    layout, seen = ImageLayout(16, 16, 1, False), set()
    for seed in range(40):
        image, boxes = np.zeros((16, 16, 1), "float32"), np.float32([[0, 1 / 16, 3 / 16, 4 / 16, 9 / 16]])
        image[1:4, 3:9] = 1
        augment(layout, ("flip", "turn"), image, np.random.default_rng(seed))
        move_boxes(layout, ("flip", "turn"), boxes, np.random.default_rng(seed))
        y, x, _ = np.nonzero(image)
        seen.add(found := (y.min(), x.min(), y.max() + 1, x.max() + 1))
        np.testing.assert_allclose(boxes[0, 1:] * 16, found, atol=1e-4)
    assert len(seen) == 8


@pytest.mark.parametrize(
    ("layout", "name", "text", "message"),
    [
        ("labelimg", "train/a.xml", voc([(0, 10, 20, 130, 60)]), "a.xml has a box of 'red'.*outside"),
        ("labelimg", "train/a.xml", voc([(0, 50, 20, 10, 60)]), "a.xml.*ends before"),
        ("labelimg", "train/a.xml", voc([(0, "", 20, 10, 60)]), "a.xml.*four numbers"),
        (
            "labelimg",
            "train/a.xml",
            voc(OBJECTS["a"], 120, 120),
            "a.xml is for an image 120 wide and 120 high",
        ),
        ("labelimg", "train/a.xml", voc(OBJECTS["a"]).replace("red", "blue"), "a.xml has the class 'blue'"),
        ("labelimg", "train/a.xml", "<annotation>", "a.xml is not well-formed"),
        ("labelimg", "train/z.xml", voc([]), "z.xml: its image is not"),
        ("darknet", "obj/a.txt", "2 .5 .5 .1 .1", "a.txt, line 1, has the class 2"),
        ("darknet", "obj/a.txt", "0 30 30 10 10", "a.txt.*outside"),
        ("darknet", "obj/a.txt", "red .5 .5 .1 .1", "a.txt, line 1, must be"),
        ("darknet", "obj/z.txt", "0 .5 .5 .1 .1", "z.txt: its image is not"),
        ("roboflow coco", "train/_annotations.coco.json", coco("a")[:-9], "coco.json is not COCO JSON"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, layout, name, text, message):
    write(make(tmp_path, layout) / name, text)
    with pytest.raises(ot.Error, match=message):
        load(tmp_path)
