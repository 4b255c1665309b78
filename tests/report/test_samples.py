"""The report's real samples, read back from their HTML."""

import re
from base64 import b64decode
from io import BytesIO

import numpy as np
from PIL import Image

import onert_train as ot
from onert_train.report import samples
from tests.report.runs import MARKUP


def test_an_image_holds_its_pixels_and_boxes():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    html = samples.image(pixels, [samples.Box(0.25, -1, 0.5, 0.75, "cat")])
    assert np.array_equal(Image.open(BytesIO(b64decode(re.search(r'base64,(.*?)"', html)[1]))), pixels)
    assert "left:25.0%;top:0.0%;right:50.0%;bottom:25.0%" in html


def test_a_long_signal_keeps_its_peak():
    values = np.zeros(16000)
    values[7001] = 1
    assert samples.signal(values).count(",0 ") == 1 and len(samples.signal(values)) < 6000


def test_text_stays_text():
    picture = samples.image(np.zeros((4, 4)), [samples.Box(0, 0, 1, 1, "<u>")])
    panel = samples.panel(samples.text(MARKUP), "<u>", samples.judged("<u>", True))
    html = samples.gallery([samples.row(picture, panel), samples.key(["<u>"], [0])])
    assert html.count("&lt;u&gt;") == 4 and MARKUP not in html


def test_a_classifiers_wrong_label_is_shown_first(tmp_path):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).integers(0, 60, (60, 4, 4, 3), np.uint8)
    x[..., 0] += 150 * y.astype(np.uint8)[:, None, None]
    y[45] = 0
    net = ot.Builder()
    model = net.finish(net.dense(net.flatten(net.input([1, 4, 4, 3])), 2)).with_classes(["dark", "<red>"])
    options = {"scale": 1 / 255, "learning_rate": 0.05, "epochs": 10, "report": tmp_path / "run.html"}
    ot.finetune(model, (x[:40], y[:40]), validation=(x[40:], y[40:]), **options)
    html = options["report"].read_text().partition("Wrong after training (1 of 1)")[2]
    assert samples.image(x[45]) + "<p>Truth: dark</p>" in html and "After: &lt;red&gt;" in html
