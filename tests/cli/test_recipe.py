"""The command with no tuning flags, judged in LiteRT."""

import json

import numpy as np
import pytest

import onert_train as ot
from onert_train.data import load_data

NAMES = np.array(["top", "middle", "bottom"])


def answers(path, x):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (into,), (out,), found = interpreter.get_input_details(), interpreter.get_output_details(), []
    for row in x:
        interpreter.set_tensor(into["index"], row.reshape(into["shape"]).astype("f"))
        interpreter.invoke()
        found.append(interpreter.get_tensor(out["index"]).argmax())
    return np.array(found)


def rings(counts, seed):
    """No line parts these classes, so the layer under the head has to learn."""
    random, y = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    angles, x = random.uniform(0, 7, len(y)), random.normal(0, 0.05, (len(y), 12))
    x[:, :2] += (0.3 + y[:, None]) * np.stack([np.cos(angles), np.sin(angles)], 1)
    return x.astype("f"), y


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, x, y, *flags):
        np.savez("data.npz", x=x, y=y)
        return cli(model, "--data", "data.npz", "--threads", 1, "--export", "tuned.tflite", *flags)

    return run


@pytest.fixture
def working(model, samples, tmp_path):
    """Knows the bright row of 0-to-1 pixels, and no names."""
    trainer = ot.Trainer(
        ot.load(model), loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(0.02)
    )
    trainer.fit(samples[0].reshape(-1, 12) / 255, samples[1], epochs=10, progress=False)
    trainer.export(tmp_path / "working.tflite")
    return tmp_path / "working.tflite"


def test_a_rare_class_is_learnt_and_the_run_ends_by_itself(run, save_model, tmp_path):
    outcome = run(save_model(units=7), *rings([300, 300, 20], 0), "--new-head", "--log", "log")
    assert outcome.status == 0, outcome.err
    x, y = rings([100] * 3, 1)
    assert min(np.bincount(y, answers("tuned.tflite", x) == y)) > 80
    assert 5 < len((tmp_path / "log").read_text().splitlines()) < 100


def test_a_new_head_is_good_after_one_epoch(run, working, samples, tmp_path):
    x, y = samples[0] / 255, (samples[1] + 1) % 3
    assert run(working, x, y, "--new-head", "--epochs", 1, "--log", "log").status == 0
    assert np.mean(answers("tuned.tflite", x) == y) > 0.97
    assert json.loads((tmp_path / "log").read_text())["epoch"] == 1


def test_the_recipe_resumes_as_if_it_had_not_stopped(run, model, tmp_path):
    data = model, *rings([60] * 3, 0), "--force"
    run(*data, "--epochs", 30)
    straight = (tmp_path / "tuned.tflite").read_bytes()
    for epochs in (12, 30):
        assert run(*data, "--epochs", epochs, "--checkpoint", "run.ckpt", "--resume").status == 0
    assert (tmp_path / "tuned.tflite").read_bytes() == straight


def test_a_working_model_keeps_the_order_of_its_classes(run, working, samples):
    x, y = samples[0] / 255, samples[1]
    assert run(working, x, NAMES[y], "--epochs", 3).status == 0
    assert ot.load("tuned.tflite").classes == tuple(NAMES)
    assert np.mean(answers("tuned.tflite", x) == y) > 0.97


def test_an_order_that_is_only_likely_is_asked_for(run, working, samples):
    x, y = samples[0] / 255, samples[1].copy()
    y[::5], y[1::5] = (y[::5] + 1) % 3, (y[1::5] + 2) % 3
    outcome = run(working, x, NAMES[y])
    assert outcome.status == 1 and "top,middle,bottom" in outcome.err and "--class-names" in outcome.err


def test_fit_refuses_to_swap_a_working_models_classes(working, samples, tmp_path):
    np.savez(tmp_path / "data.npz", x=samples[0] / 255, y=NAMES[samples[1]])
    model = ot.load(working)
    trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam())
    with pytest.raises(ot.Error, match="'top', 'middle', 'bottom'"):
        trainer.fit(load_data(tmp_path / "data.npz", model)[0])


def test_data_that_lacks_a_class_is_refused_before_training(run, working, samples):
    x, y = (each[samples[1] != 1] for each in samples)
    outcome = run(working, x / 255, y)
    assert outcome.status == 1 and "forget" in outcome.err and "epoch" not in outcome.out
    assert run(working, x / 255, y, "--force", "--epochs", 1).status == 0


def test_a_model_at_chance_is_not_exported(run, model, tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 12))
    outcome = run(model, x, np.arange(600) % 3, "--new-head", "--epochs", 2, "--report", "run.html")
    assert outcome.status == 1 and "commonest class" in outcome.err
    assert not (tmp_path / "tuned.tflite").exists()
    assert "verdict good" not in (tmp_path / "run.html").read_text()


def test_raw_pixels_that_the_model_fails_on_are_refused(run, tmp_path):
    net, path = ot.Builder(), tmp_path / "grey.tflite"
    hidden = net.dense(net.flatten(net.input([1, 4, 4, 1])), 8, activation="relu")
    trainer = ot.Trainer(
        net.finish(net.dense(hidden, 3, activation="softmax")),
        loss="sparse_categorical_crossentropy",
        optimizer=ot.optimizers.Adam(0.03),
    )
    y = np.arange(150) % 3
    x = (np.random.default_rng(0).integers(0, 20, (150, 4, 4, 1)) + 100 * y[:, None, None, None]).astype("B")
    trainer.fit(x / 255, y, epochs=40, progress=False)
    trainer.export(path)
    for labels in (y, NAMES[y]):  # The names are not in alphabetical order.
        outcome = run(path, x, labels)
        assert outcome.status == 1 and "100%  --scale 1/255\n" in outcome.err


def test_copies_of_training_samples_are_not_held_out(run, working, samples):
    x, y = samples
    np.savez("more.npz", x=np.concatenate([x[:30], x[:20] ^ 1]), y=[*y[:30], *y[:20]])
    assert "On 20 held-out samples" in run(working, x, y, "--validation", "more.npz", "--epochs", 1).out


def test_a_report_says_how_unsure_it_is_and_names_no_folder(cli, working, samples, tmp_path):
    (folder := tmp_path / "jane").mkdir()
    np.savez(folder / "data.npz", x=samples[0] / 255, y=samples[1])
    files = (
        "--data",
        folder / "data.npz",
        "--export",
        folder / "out.tflite",
        "--report",
        tmp_path / "run.html",
    )
    assert "the true accuracy may be anywhere from" in cli(working, *files, "--epochs", 2).out
    page = (tmp_path / "run.html").read_text()
    assert "jane" not in page and "out.tflite" in page and "anywhere from" in page.partition("</header>")[0]
