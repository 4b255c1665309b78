"""SSD detectors, judged by LiteRT's own post-processing."""

import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import onert_train as ot
from onert_train.formats.tflite.metadata.archive import ARCHIVE, zipped
from onert_train.ir.errors import DataError, UnsupportedError
from onert_train.metrics.detection import AveragePrecision
from onert_train.tasks.table import allowed_tasks
from tests.formats.tflite_files import assert_runs_like_litert, normal, run_litert, small_network
from tests.tasks.ssd_files import SIDE, mediapipe_ssd, squares, ssd

QUICK = {"progress": False, "threads": 1}
X = normal(1, SIDE, SIDE, 3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"background": 0, "order": (2, 0, 3, 1)},
        {"use_regular_nms": True, "detections_per_class": 4},
        {"use_regular_nms": True, "max_detections": 400, "nms_score_threshold": 0.6},
        {"max_classes_per_detection": 2},
    ],
)
def test_the_post_processing_agrees_with_litert(tmp_path, settings):
    path = ssd(tmp_path / "ssd.tflite", **settings)
    assert_runs_like_litert(ot.Session(ot.load(path)), path, X)


def test_a_class_that_stays_keeps_its_detections(tmp_path):
    source = ssd(tmp_path / "ssd.tflite", use_regular_nms=True, detections_per_class=3)
    model = ot.replace_head(ot.load(source).with_classes(["cat", "dog", "fox"]), ["owl", "Fox"])
    model.write(tmp_path / "new.tflite")
    (boxes, classes, scores, _), new = (run_litert(x, [X]) for x in (source, tmp_path / "new.tflite"))
    np.testing.assert_allclose(new[0][new[1] == 1], boxes[classes == 2], atol=1e-6)
    np.testing.assert_allclose(new[2][new[1] == 1], scores[classes == 2], atol=1e-6)
    assert (classes == 2).sum() == 3
    assert new[2][new[1] == 0].max() < 0.02
    assert ot.add_classes(model, ["elk"]).classes == ("owl", "Fox", "elk")


def test_a_label_files_background_line_is_no_class(tmp_path):
    model = ot.load(ssd(tmp_path / "ssd.tflite")).with_classes(["???", "cat", "dog", "fox"])
    assert model.classes == ("cat", "dog", "fox")
    assert [task.name for task in allowed_tasks(model)] == ["detect"]

    model.with_preprocessing({"scale": 1 / 255}).write(tmp_path / "named.tflite")
    named = ot.load(tmp_path / "named.tflite").file.convention
    entries = {**named.entries, ARCHIVE: zipped({"labels.txt": b"background\ncat\ndog\nfox\n"})}
    assert replace(named, entries=entries).read().classes == ("cat", "dog", "fox")


def test_boxes_are_in_the_pixels_of_zipped_images(tmp_path):
    source, _ = ssd(tmp_path / "ssd.tflite"), squares(tmp_path / "images", 2)
    archive = shutil.make_archive(tmp_path / "images", "zip", tmp_path / "images")
    ours, theirs = (
        ot.predict(source, x, top=1, scale=1 / 255, **QUICK).rows() for x in (archive, tmp_path / "images")
    )
    assert [row[1:] for row in ours] == [row[1:] for row in theirs]


def litert_ap50(path, truth, scheme, order):
    metric, names = AveragePrecision(), zipfile.ZipFile(path).read("labels.txt").decode().split()
    for file, objects in truth.items():
        x = np.asarray(Image.open(file).resize((SIDE, SIDE), Image.Resampling.BILINEAR))[None]
        x = {"uint8": x, "int8": (x - 128).view("int8")}.get(scheme, (x / 128 - 1).astype("float32"))
        outputs = run_litert(path, [x])
        boxes, classes, scores, count = (outputs[order.index(at)][0] for at in range(4))
        wanted = [[names.index(name), y0, x0 / 2, y1, x1 / 2] for name, x0, y0, x1, y1 in objects]
        found = np.column_stack([classes, boxes * SIDE, scores])[: int(count)]
        metric.add([found], np.array([wanted]))
    return metric.result()["AP50"]


@pytest.mark.parametrize(
    ("scheme", "activation", "order"),
    [
        ("uint8", "LOGISTIC", (0, 1, 2, 3)),
        ("int8", "LOGISTIC", (2, 0, 3, 1)),
        ("float16", "SOFTMAX", (3, 2, 1, 0)),
    ],
)
def test_new_classes_are_found_in_litert(tmp_path, scheme, activation, order):
    source, out = ssd(tmp_path / "ssd.tflite", scheme, activation, order=order), tmp_path / "tuned.tflite"
    squares(tmp_path / "train", 64)
    truth = squares(tmp_path / "test", 12, seed=1)
    result = ot.finetune(
        source, tmp_path / "train", new_head=True, mean=128, std=128, epochs=2, export=out, **QUICK
    )
    theirs = litert_ap50(out, truth, scheme, order)
    assert result.task == "detect"
    assert theirs > 0.8
    assert ot.evaluate(out, tmp_path / "test", **QUICK).scores["AP50"] == pytest.approx(theirs, abs=0.03)

    _, *rows = ot.predict(out, tmp_path / "test", top=1, progress=False).rows()
    near = [
        any(
            name == x[0] and np.abs(np.subtract(box, x[1:])).max() <= 5
            for x in truth[tmp_path / "test" / file]
        )
        for file, name, _, *box in rows
    ]
    assert len(near) == 12
    assert np.mean(near) > 0.7


def test_anchors_come_from_mediapipes_metadata_which_counts_the_new_classes(tmp_path):
    source, out, page = mediapipe_ssd(tmp_path / "ssd.tflite"), tmp_path / "tuned.tflite", tmp_path / "a.html"
    squares(tmp_path / "train", 64, most=1)
    squares(tmp_path / "test", 12, seed=1)  # With more boxes in an image.
    options = {"validation": tmp_path / "test", "epochs": 1, "export": out, "report": page, **QUICK}
    result = ot.finetune(source, tmp_path / "train", new_head=True, **options)
    assert result.comparison.after["AP50"] > 0.7
    assert page.read_text().count('class="box"') > 12
    assert run_litert(out, [X])[0].shape[-1] == 2
    assert ot.load(out).classes == ("blue", "red")
    # The entry stores the number of anchors, and then that of the classes.
    assert np.array([160, 2], "<i4").tobytes() in out.read_bytes()

    again = ot.finetune(out, tmp_path / "train", **{**options, "export": None, "report": None})
    assert again.comparison.before["AP50"] == pytest.approx(result.comparison.after["AP50"])


def test_what_would_give_a_wrong_model_is_refused(tmp_path):
    source, data = ssd(tmp_path / "ssd.tflite"), tmp_path / "train"
    squares(data, 12)
    with pytest.raises(DataError, match="Boxes need a detector"):
        ot.finetune(small_network().save(tmp_path / "other.tflite"), data, new_head=True, **QUICK)
    with pytest.raises(DataError, match="how its pixels are scaled"):
        ot.finetune(source, data, new_head=True, **QUICK)
    with pytest.raises(DataError, match=r"no boxes of 1 of the model's 3 classes \('green'"):
        ot.finetune(
            source, data, class_names=["red", "green", "blue"], scale=1, export=tmp_path / "a.tflite", **QUICK
        )
    with pytest.raises(UnsupportedError, match="no detector"):
        ot.finetune(small_network().save(tmp_path / "other.tflite"), data, task="detect", **QUICK)
