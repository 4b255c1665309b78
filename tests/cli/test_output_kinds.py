"""The command on channels-first outputs, and on outputs that do not show what they hold."""

import numpy as np
import pytest

from tests.formats.onnx.files import graph, node, normal, save, stock


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_channels_first_segmenter_learns_its_pixels_classes(cli, is_one_hot, tmp_path):
    main = graph([node("Conv", "x w b", "y")], {"x": ["n", 3, 4, 5]}, "y", w=normal(3, 3, 1, 1), b=normal(3))
    x, tuned = normal(64, 3, 4, 5), tmp_path / "tuned.onnx"
    classes = x.argmax(1)
    np.savez(tmp_path / "d.npz", x=x, y=np.eye(3)[classes].transpose(0, 3, 1, 2) if is_one_hot else classes)
    flags = (
        "--epochs",
        20,
        "--learning-rate",
        0.2,
        "--class-weights",
        "balanced",
        "--metrics",
        "f1",
        "--export",
        tuned,
    )
    run = cli("train", save(tmp_path / "m.onnx", main), "--data", tmp_path / "d.npz", *flags)
    assert run.status == 0, run.err
    assert "classes along axis 1" in run.out
    assert (stock(tuned, [x])[0].argmax(1) == classes).mean() > 0.9


@pytest.mark.parametrize("flags", [[], ["--from-logits"]])
def test_an_unknown_output_is_named_with_its_flag_until_that_is_given(cli, flags, tmp_path):
    main = graph([node("MatMul", "x w", "z"), node("Tanh", "z", "y")], {"x": ["n", 4]}, "y", w=normal(4, 3))
    np.savez(tmp_path / "d.npz", x=normal(30, 4), y=np.arange(30) % 3)
    run = cli("evaluate", save(tmp_path / "m.onnx", main), "--data", tmp_path / "d.npz", *flags)
    assert run.status == 0, run.err
    assert ("--no-from-logits" in run.err) == (not flags)
