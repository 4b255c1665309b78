"""What `inspect` says of a file's types, quantization and metadata."""

import onert_train as ot
from tests.formats.test_quantized_ranges import chain, regressor


def test_a_quantized_file_is_shown_as_its_runtime_sees_it(cli, tmp_path):
    outcome = cli("inspect", chain(tmp_path / "m.tflite", (-5, 6)))
    assert "x: int8[1, 8]" in outcome.field("Input") and "zero point -4" in outcome.field("Input")
    assert outcome.field("Output").endswith("y: float32[1, 8]")
    assert "weights: int8 per tensor; activations: int8" in outcome.field("Quantized")


def test_classes_and_preprocessing_are_shown(cli, model, tmp_path):
    described = ot.load(model).with_classes(["ant", "bee", "fly"]).with_preprocessing({"scale": 0.5})
    regressor(described).export(tmp_path / "described.tflite")
    outcome = cli("inspect", tmp_path / "described.tflite")
    assert "3: ant, bee, fly" in outcome.field("Classes") and "scale 0.5" in outcome.field("Preprocess")
    assert "Quantized" not in outcome.out
