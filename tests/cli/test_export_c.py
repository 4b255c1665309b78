import numpy as np

import onert_train as ot
from recipes.benchmarks.c_targets import TARGETS, write_batches


def test_a_model_goes_to_a_device_and_comes_back_tuned(cli, model, samples, tmp_path):
    x, y = (samples[0] / 255).astype("float32").reshape(25, 8, 12), samples[1].astype("int32").reshape(25, 8)
    words, folder = ("export-c", model, "--batch-size", 8, "--learning-rate", 0.05), tmp_path / "c"
    assert "smallest budget" in cli(*words, "--out", folder, "--memory-budget", "1KiB").err
    assert cli(*words, "--out", folder, "--memory-budget", "6KiB").field("Arena").split()[2] == "KiB,"
    write_batches(folder / "batches", list(zip(x, y, strict=True)))
    TARGETS["gcc"].run(TARGETS["gcc"].build(folder, flags="-O0"), "batches", "state")
    outcome = cli(*words, "--state", folder / "state", "--export", tmp_path / "tuned.tflite")
    assert "after 25 steps" in outcome.field("State")
    (scores,) = ot.Session(ot.load(tmp_path / "tuned.tflite")).run([x.reshape(-1, 12)])
    assert np.mean(scores.argmax(1) == y.ravel()) > 0.9


def test_data_gives_a_new_head_its_classes_and_the_header_its_preprocessing(cli, model, samples, tmp_path):
    np.savez(data := tmp_path / "data.npz", x=samples[0], y=np.array(["on", "off"])[samples[1] % 2])
    words = ("export-c", model, "--new-head", "--scale", "1/255", "--name", "m")
    assert "needs --data" in cli(*words, "--out", tmp_path / "c").err
    outcome = cli(*words, "--data", data, "--out", tmp_path / "c")
    assert "2 of 4" in outcome.field("Trains")
    header = (tmp_path / "c" / "m_train.h").read_text()
    assert '#define M_CLASS_NAMES {"off", "on"}' in header and "M_PREPROCESSING_SCALE 0.003921569f" in header
    assert ot.load(tmp_path / "c" / "m_model.tflite").classes == ("off", "on")
