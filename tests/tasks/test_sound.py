"""Classifiers of sound, tuned on generated tones and judged by LiteRT."""

import numpy as np
import pytest

import onert_train as ot
from tests.data.test_sounds import RATE, mlperf, tone, write
from tests.formats.tflite_files import Sketch, ints, normal, options, run_litert

PITCHES = {"high": 2500, "low": 400, "middle": 1200}
QUICK = {"new_head": True, "epochs": 3, "threads": 1, "progress": False}


@pytest.fixture(autouse=True)
def without_trials(monkeypatch):
    monkeypatch.setattr("onert_train.tasks.training.choose_rate", lambda *_, **__: 1e-4)


def tones(root, seconds):
    for name, hertz in PITCHES.items():
        for at in range(6):
            write(root / name / f"{at}.wav", tone(hertz + 20 * at, seconds, 22050), 22050)
    return root


def test_a_waveform_model_keeps_its_sigmoid_and_learns_probabilities(tmp_path):
    s = Sketch()
    x = s.operator("RESHAPE", [s.input(256), ints(4, 1, 64)])
    x = s.operator("COMPLEX_ABS", [s.operator("RFFT2D", [x, ints(1, 64)], dtype="complex64")])
    x = s.operator("MEAN", [x, ints(0)], options("Reducer"))
    x = s.operator("FULLY_CONNECTED", [x, normal(7, 33), normal(7)], options("FullyConnected"))
    s.operator("LOGISTIC", [x], shape=(1, 7))
    data, out = tones(tmp_path / "data", 0.064), tmp_path / "tuned.tflite"
    ot.finetune(s.save(tmp_path / "model.tflite"), data, sample_rate=RATE, export=out, **QUICK)

    scores = [run_litert(out, [np.float32(tone(hertz + 50, 0.032))])[0][0] for hertz in PITCHES.values()]
    np.testing.assert_allclose(scores, np.eye(3), atol=0.25)
    assert ot.load(out).file.convention.read() == (tuple(PITCHES), {"sample_rate": RATE})
    _, *rows = ot.predict(out, data / "low/0.wav", progress=False).rows()
    assert [(row[0][-8:], row[1]) for row in rows] == [(f"#t=0.0{at}", "low") for at in ("00", "16", "32")]


def test_a_feature_model_records_its_front_end_and_reports_spectrograms(tmp_path):
    net = ot.Builder()
    model = net.finish(net.dense(net.input([1, 490]), 5, activation="softmax"))
    data, out, page = tones(tmp_path / "data", 1), tmp_path / "tuned.tflite", tmp_path / "report.html"
    for name, hertz in PITCHES.items():
        write(tmp_path / "held" / name / "0.wav", tone(hertz + 50, 1, 22050), 22050)
    write(tmp_path / "held/low/mislabelled.wav", tone(2530, 1, 22050), 22050)
    ot.finetune(
        model, data, validation=tmp_path / "held", front_end="mlperf-kws", export=out, report=page, **QUICK
    )

    samples = [np.float32(mlperf(tone(hertz + 50, 1, 16000))).reshape(1, -1) for hertz in PITCHES.values()]
    assert [run_litert(out, [x])[0].argmax() for x in samples] == [0, 1, 2]
    assert ot.evaluate(out, tmp_path / "held", progress=False).scores["accuracy"] == 0.75
    assert page.read_text("utf-8").count("<img") == 1
