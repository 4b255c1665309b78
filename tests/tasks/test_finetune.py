import numpy as np
import pandas as pd
import pytest

import onert_train as ot
from onert_train.cli import main
from onert_train.ir.errors import OptionError
from onert_train.metrics.base import Metric
from onert_train.report.markup import section
from tests.formats.tflite_files import run_litert

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(0, 3, 240)
X = (np.eye(3, 6)[Y] * 2 + RANDOM.normal(0, 0.4, (240, 6))).astype(np.float32)
QUICK = {"learning_rate": 0.02, "epochs": 8, "threads": 1, "progress": False}


def network(units, activation=None):
    net = ot.Builder()
    return net.finish(
        net.dense(net.dense(net.input([1, 6]), 16, activation="relu"), units, activation=activation)
    )


def test_the_function_writes_the_file_that_the_command_does(tmp_path):
    network(5, "softmax").write(model := tmp_path / "model.tflite")
    np.savez(data := tmp_path / "data.npz", x=X, y=Y)
    assert (
        main(f"{model} --data {data} --new-head --epochs 2 --threads 1 --export {tmp_path}/a.tflite".split())
        == 0
    )
    result = ot.finetune(model, data, new_head=True, epochs=2, threads=1, export=tmp_path / "b.tflite")
    assert (result.task, result.written) == ("classify", [tmp_path / "b.tflite"])
    assert result.written[0].read_bytes() == (tmp_path / "a.tflite").read_bytes()
    assert [fact.label for fact in result.facts].count("Head") == 1
    assert result.comparison.after["accuracy"] > 0.9 and len(result.history["loss"]) == 2


@pytest.mark.parametrize(
    "data", [(X, Y), pd.DataFrame(X).add_prefix("x").assign(label=Y)], ids=["arrays", "frame"]
)
def test_a_model_and_data_in_memory(data, capsys):
    result = ot.finetune(network(3, "softmax"), data, **QUICK)
    assert np.mean(result.trainer.predict(X).argmax(1) == Y) > 0.95
    assert result.is_held_out and not result.written and capsys.readouterr().out == ""


def test_the_task_follows_the_labels_unless_it_is_named():
    assert ot.finetune(network(1), (X, X[:, 0]), **QUICK).task == "regress"
    assert "accuracy" in ot.finetune(network(1), (X, Y == 1), **QUICK).comparison.after
    assert "accuracy" not in ot.finetune(network(1), (X, Y == 1), task="regress", **QUICK).comparison.after
    for units, labels, task in [(1, X[:, 0], "classify"), (3, Y, "regress")]:
        with pytest.raises(ot.Error, match=task):
            ot.finetune(network(units), (X, labels), task=task, **QUICK)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lr": 0.1}, "learning_rate"),
        ({"epochs": 0}, "epochs"),
        ({"epochs": 1.5}, "epochs"),
        ({"new_head": "no"}, "new_head"),
        ({"task": "juggle"}, "classify"),
        ({"validation": (X, Y), "validation_split": 0}, "validation_split"),
    ],
)
def test_a_wrong_keyword_is_named(options, named):
    with pytest.raises(OptionError, match=named):
        ot.finetune(network(3), (X, Y), **options)


def test_a_worse_model_is_not_written_and_the_error_has_the_result(tmp_path):
    ot.finetune(network(3, "softmax"), (X, Y), export=tmp_path / "good.tflite", **QUICK)
    with pytest.raises(ot.WorseModelError) as caught:
        ot.finetune(
            tmp_path / "good.tflite",
            (X[:200], (Y[:200] + 1) % 3),
            validation=(X[200:], Y[200:]),
            export=tmp_path / "bad.tflite",
            **QUICK,
        )
    assert caught.value.result.comparison.is_worse and not (tmp_path / "bad.tflite").exists()


class Rebuild(ot.Task):
    name = "rebuild"

    def recipe(self, job, model):
        return ot.tasks.Recipe({"batch_size": 8, "loss": "mae"}, rates=[0.01], most_epochs=6)

    def read(self, job, model):
        x = np.load(job.options.data)
        return ot.tasks.dataset(x, x)

    def record(self, job, trainer, data):
        return {"threshold": trainer.evaluate(data)["loss"]}

    def illustrate(self, job, original, trainer, data):
        return section("Rebuilt <samples>", "")


def test_a_task_of_the_users_own(tmp_path):
    np.save(tmp_path / "train.npy", X[:200])
    np.save(tmp_path / "test.npy", X[200:])
    files = {
        "export": tmp_path / "tuned.tflite",
        "report": tmp_path / "run.html",
        "validation": tmp_path / "test.npy",
    }
    result = ot.finetune(network(6), tmp_path / "train.npy", task=Rebuild(), **files)
    assert result.trainer.steps == 6 * 200 // 8

    tuned = ot.load(files["export"])
    error = np.abs(ot.Session(tuned).run([X[200:]])[0] - X[200:]).mean()
    assert tuned.preprocessing["threshold"] == pytest.approx(error, rel=1e-4)
    assert error < result.comparison.before["loss"] / 2
    assert ot.evaluate(tuned, files["validation"], task=Rebuild()).scores["loss"] == pytest.approx(
        error, rel=1e-4
    )
    assert "<h2>Rebuilt &lt;samples&gt;</h2>" in files["report"].read_text()


class Agreement(ot.losses.Loss):
    def targets(self, outputs):
        return [ot.losses.Target("sign", ())]

    def emit(self, outputs, targets, inputs):
        return [(outputs[0].value[:, 0] - targets[0]) * (outputs[0].value[:, 0] - targets[0])]


class SameSign(Metric):
    names, higher_is_better, same, seen = ["same_sign"], True, 0, 0

    def add(self, predictions, targets):
        self.same += np.sum(predictions[:, 0] * targets > 0)
        self.seen += len(targets)

    def result(self):
        return {"same_sign": self.same / self.seen}


class Signs(ot.Task):
    def read(self, job, model):
        return ot.tasks.dataset(job.options.data, np.sign(job.options.data[:, 0] - 1))

    def losses(self, job, model, data):
        return [Agreement()]

    def metrics(self, job, model):
        return [SameSign()]

    def deciding_score(self, job, model, held_out, loss):
        return ot.tasks.DecidingScore("same_sign", [held_out.size])


def test_a_tasks_own_loss_trains_and_its_own_metric_decides(tmp_path):
    files = {"export": tmp_path / "tuned.tflite", "report": tmp_path / "run.html"}
    result = ot.finetune(network(4), X, task=Signs(), epochs=10, **files)
    assert list(result.comparison.deciding) == ["same_sign"]
    assert result.comparison.after["same_sign"] > max(0.9, result.comparison.before["same_sign"])
    assert np.mean((ot.Session(ot.load(files["export"])).run([X])[0][:, 0] > 0) == (X[:, 0] > 1)) > 0.9
    assert 'class="worse"' not in files["report"].read_text()


def test_predict_ranks_the_classes():
    model = network(3, "softmax").with_classes(["a", "b", "c"])
    header, *rows = ot.predict(model, X).rows()
    assert header == ["sample", "class", "probability"]
    assert [row[1] for row in rows] == ["abc"[at] for at in ot.Session(model).run([X])[0].argmax(1)]


def test_a_feature_extractor_gets_its_first_head(tmp_path):
    net, labels, out = ot.Builder(), np.arange(90) % 3, tmp_path / "tuned.tflite"
    model = net.finish(net.average_pool(net.conv2d(net.input([1, 4, 4, 3]), 8, 1, activation="relu"), 4))
    images = np.float32(np.random.default_rng(0).random((90, 4, 4, 3)) + np.eye(3)[labels, None, None])
    ot.finetune(model, (images, labels), new_head=True, epochs=1, export=out, threads=1, progress=False)
    assert [run_litert(out, [image[None]])[0].argmax() for image in images[:6]] == [0, 1, 2] * 2
