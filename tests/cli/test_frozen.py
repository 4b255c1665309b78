import numpy as np
import pytest

from tests.formats.onnx.files import graph, node, normal, save


@pytest.fixture
def rounding(tmp_path):
    nodes = [node("Sub", "x mean", "c"), node("MatMul", "c first", "h"), node("Round", "h", "r")]
    constants = {"mean": normal(3), "first": normal(3, 4), "last": normal(4, 2)}
    main = graph([*nodes, node("MatMul", "r last", "y")], {"x": ["n", 3]}, {"y": ["n", 2]}, **constants)
    np.savez(tmp_path / "data.npz", x=normal(8, 3), y=normal(8, 2))
    model, checkpoint = save(tmp_path / "model.onnx", main), tmp_path / "run.safetensors"
    return (
        "train",
        model,
        "--data",
        tmp_path / "data.npz",
        "--loss",
        "mse",
        "--epochs",
        1,
        "--checkpoint",
        checkpoint,
    )


@pytest.mark.parametrize("trainable", ["all", "first,last"])
def test_the_run_says_what_is_frozen_and_why(cli, rounding, trainable):
    run = cli(*rounding, "--trainable", trainable)
    assert run.status == 0 and "1 of 3 weights, 8 values" in run.field("Trains")
    assert "through Round (1); input normalisation (1)" in run.field("Frozen")


@pytest.mark.parametrize(
    ("trainable", "cause"),
    [
        ("first", "through Round"),
        ("first:2", "through Round"),
        ("mea*", "'mean' is frozen (input normalisation)"),
    ],
)
def test_a_run_in_which_nothing_can_learn_says_why(cli, rounding, trainable, cause):
    run = cli(*rounding, "--trainable", trainable)
    assert run.status and cause in run.err
