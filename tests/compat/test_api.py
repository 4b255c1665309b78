from pathlib import Path

import numpy as np
import pytest

import onert_train as ot
import onert_train.compat as onert
from onert_train.compat.experimental.train import DataLoader, losses, optimizer, session, traininfo
from onert_train.compat.native.libnnfw_api_pybind import exception, nnfw_session
from onert_train.formats.onert.circle_plus import read_training_info
from tests.formats.test_quantized_tflite import network
from tests.formats.tflite_files import run_litert


def compiled(rule="sgd", last=-1, path="m.circle", loss="categorical_crossentropy", metrics=()):
    rule = optimizer.SGD(0.1) if rule == "sgd" else rule
    rule.nums_trainable_ops = last
    trainer = session(path)
    trainer.compile(rule, loss, metrics, batch_size=4)
    return trainer


def three_losses(trainer, data):
    return [trainer.train_step([data[0][:4]], [data[1][:4]])["loss"][0] for _ in range(3)]


def saved(b, outputs, path="other.circle"):
    b.finish(outputs).write(Path(path))
    return path


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optimizer.SGD(0.1, 0.9), ot.optimizers.SGD(0.1, momentum=0.9)),
        (optimizer.Adam(0.01, 0.5, 0.6, 1e-3), ot.optimizers.Adam(0.01, beta1=0.5, beta2=0.6, epsilon=1e-3)),
    ],
)
def test_the_optimizers_constants_count_and_resume(data, theirs, ours):
    plain = ot.Trainer(ot.load("m.circle"), loss="categorical_crossentropy", optimizer=ours, batch_size=4)
    first, second = compiled(theirs), compiled(theirs)
    losses = three_losses(first, data)
    first.train_export_checkpoint(path := "a name that is far longer than fifteen bytes.ckpt")
    second.train_import_checkpoint(path)
    wanted = [plain.step(data[0][:4], data[1][:4]) for _ in range(6)]
    assert losses + three_losses(second, data) == pytest.approx(wanted, rel=1e-5)


def test_outputs_are_written_and_accuracy_is_right(data):
    x = data[0][:4]
    (before,) = onert.infer.session("m.circle").infer([x])
    trainer = compiled(metrics=["categorical_accuracy"])
    labels = np.eye(3, dtype=np.float32)[(before.argmax(1) + np.array([0, 0, 0, 1])) % 3]
    assert trainer.eval_step([x], [labels])["metrics"] == {"CategoricalAccuracy": 0.75}
    trainer.train_set_output(0, output := np.zeros((4, 3), np.float32))
    trainer.session.train()
    np.testing.assert_allclose(output, before, atol=1e-5)


def test_a_session_that_trains_nothing_evaluates_any_checkpoint(data):
    trained, frozen, batch = compiled(), compiled(last=0), ([data[0][:4]], [data[1][:4]])
    assert len(set(three_losses(frozen, data))) == 1
    three_losses(trained, data)
    trained.train_export_checkpoint("c")
    frozen.train_import_checkpoint("c")
    assert frozen.eval_step(*batch)["loss"] == pytest.approx(trained.eval_step(*batch)["loss"])
    with pytest.raises(exception.OnertError, match="loaded from"):
        frozen.train_export_circle("m.circle")


def test_only_kernels_and_biases_train_and_each_output_has_its_loss(data):
    b = ot.Builder()
    x = b.dense(b.flatten(b.input([1, 6, 6, 2])), 3, name="dense") * b.weight(np.arange(1, 4), name="scale")
    trainer = compiled(path=saved(b, [x, b.relu(x)]), loss="mean_squared_error")
    x, y = data[0][:4], data[1][:4]
    wanted = [np.mean((each - y) ** 2) for each in onert.infer.session("other.circle").infer([x])]
    assert trainer.train_step([x], [y, y])["loss"] == pytest.approx(wanted, rel=1e-5)
    trainer.train_export_circle("tuned.tflite")
    before, after = (
        ot.Trainer(
            ot.load(path), loss="mse", optimizer=ot.optimizers.SGD(), trainable=["all", "scale"]
        ).weights
        for path in ("other.circle", "tuned.tflite")
    )
    assert {name for name in before if (before[name] == after[name]).all()} == {"scale"}


def test_an_empty_checkpoint_path_means_no_checkpoint(data):
    trainer, before = compiled(), set(Path().iterdir())
    trainer.train(DataLoader([data[0]], [data[1]], 4), 1, checkpoint_path="")
    assert set(Path().iterdir()) == before


def test_circle_plus_names_the_operators_that_were_asked_for():
    compiled(optimizer.Adam(0.25, 0.5), 4, loss=losses.MeanSquaredError("sum")).train_export_circleplus(
        "plus"
    )
    assert Path("plus").read_bytes()[4:8] == b"CIR0"
    stored, info = read_training_info(ot.load("plus")), session("plus").train_info
    assert (stored.trainable_ops, stored.beta1) == ((3, 4, 5, 6), 0.5)
    assert (info.learning_rate, info.batch_size, info.opt, info.num_of_trainable_ops) == (0.25, 4, 2, 4)
    assert (info.loss_info.loss, info.loss_info.reduction_type) == (1, 2)


def test_inference_follows_the_batch_the_layout_and_the_image_size(data):
    x, b = data[0], ot.Builder()
    predictor = onert.infer.session(saved(b, b.conv2d(b.input([1, 6, 6, 2]), 2, 1)), "acl_cl;cpu")
    (whole,) = predictor.infer([x])
    np.testing.assert_allclose(predictor.infer([x[:2].reshape(2, -1)])[0], whole[:2], atol=1e-5)
    np.testing.assert_allclose(predictor.infer([x[:3, :4, :5]])[0], whole[:3, :4, :5], atol=1e-5)
    predictor.set_input_layout(0, "NCHW")
    predictor.set_input(0, x[3:6, :4, :5].transpose(0, 3, 1, 2))
    predictor.run()
    np.testing.assert_allclose(predictor.get_output(0), whole[3:6, :4, :5], atol=1e-5)
    assert onert.tensorinfo().dims == []


def test_a_quantized_model_takes_and_gives_its_integers(tmp_path):
    path = network("int8").save(tmp_path / "int8.tflite")
    predictor, x = onert.infer.session(path), np.arange(-36, 36, dtype=np.int8).reshape(1, 6, 6, 2)
    (ours,), (theirs,) = predictor.infer([x]), run_litert(path, [x])
    assert predictor.input_tensorinfo(0).dtype == predictor.output_tensorinfo(0).dtype == ours.dtype == "int8"
    np.testing.assert_allclose(ours.astype(int), theirs, atol=3)
    with pytest.raises(ValueError, match="cannot hold"):
        predictor.infer([x / 7])


def test_the_loader_keeps_the_order_and_fills_the_last_batch():
    numbers = np.arange(7)[:, None]
    loader = DataLoader(numbers, [numbers], 5)
    assert [x[0].ravel().tolist() for x, _ in loader] == [[0, 1, 2, 3, 4], [5, 6, 5, 6, 5]]
    assert [part.num_samples for part in loader.split(0.3)] == [4, 3]


def pickled():
    np.save("p.npy", np.array([{}], object))
    return "p.npy"


@pytest.mark.parametrize(
    ("call", "kind", "reason"),
    [
        (lambda x, y: session("none.circle"), exception.OnertError, "does not exist"),
        (lambda x, y: session("m.circle").train_step([x], [y]), RuntimeError, r"Call compile\(\)"),
        (lambda x, y: session("m.circle").compile("lion", "mse"), ValueError, "sgd, adam"),
        (lambda x, y: compiled(last=8), ValueError, "-1 to 7"),
        (lambda x, y: compiled(optimizer.SGD(0)), ValueError, "above 0"),
        (lambda x, y: compiled().train_prepare(), exception.OnertInvalidStateError, "too late"),
        (lambda x, y: compiled().train_get_loss(0), exception.OnertInvalidStateError, "no loss yet"),
        (
            lambda x, y: compiled().train_set_traininfo(traininfo()),
            exception.OnertInvalidStateError,
            "too late",
        ),
        (
            lambda x, y: nnfw_session("m.circle", "train").train_prepare(),
            exception.OnertError,
            "no training settings",
        ),
        (
            lambda x, y: nnfw_session("m.circle", "cpu").run(),
            exception.OnertInvalidStateError,
            r"prepare\(\)",
        ),
        (lambda x, y: compiled().train_step([x[:3]], [y[:3]]), ValueError, r"\[4, 6, 6, 2\]"),
        (lambda x, y: compiled().train_step([x.transpose(0, 3, 1, 2)], [y]), ValueError, "model's order"),
        (lambda x, y: compiled().train_step([x.astype("u1")], [y]), ValueError, "float32"),
        (lambda x, y: compiled().train_step([x], [y * 5]), ValueError, "0 to 1"),
        (lambda x, y: compiled().train_step([x * np.nan], [y]), ot.NonFiniteError, "nan"),
        (lambda x, y: compiled().train(DataLoader(x, y, 4), 1, 1.0), ValueError, "no sample is left"),
        (lambda x, y: compiled().train_import_checkpoint("x.bin"), exception.OnertError, "x.bin"),
        (lambda x, y: onert.infer.session("m.circle").infer([]), ValueError, "1 array"),
        (lambda x, y: onert.infer.session("m.circle").infer([x[:, :3]]), ValueError, "cannot take"),
        (lambda x, y: DataLoader(x, y[:3], 2), ValueError, "same number"),
        (lambda x, y: DataLoader("x.bin", y, 2, x.shape), ValueError, "3,168 bytes"),
        (lambda x, y: DataLoader(pickled(), y, 2), exception.OnertError, "p.npy"),
    ],
)
def test_errors_are_onerts_and_ours_and_give_the_reason(data, call, kind, reason):
    with pytest.raises(kind, match=reason) as caught:
        call(data[0][:4], data[1][:4])
    assert isinstance(caught.value, exception.OnertError) and isinstance(caught.value, ot.Error)
