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
