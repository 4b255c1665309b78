"""Adapters whose checksum is right, and whose contents are not."""

import json

import numpy as np
import pytest

import onert_train as ot
from tests.formats.test_adapter import int8_file, trained
from tests.fuzz.fields import rewrite
from tests.support import classifier_trainer, small_classifier

A, B = "hidden/kernel/lora_A", "hidden/kernel/lora_B"


@pytest.fixture
def saved(tmp_path):
    trained(ot.add_lora(ot.replace_head(small_classifier(), 3), rank=2), tmp_path / "adapter")
    return tmp_path / "adapter"


def head(function="replace_head", with_outputs=(), **arguments):
    arguments = {"classes": 3, "output": None} | arguments
    return [{"with_outputs": with_outputs, "function": function, "arguments": arguments}]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rank", 0, "'rank' cannot be 0"),
        ("rank", 3, r"has the shape .*, and not \[.*3"),
        ("alpha", float("nan"), "'alpha' cannot be"),
        ("targets", ["conv/kernel"], "does not fit.*does not apply"),
        ("targets", [[]], "'targets' cannot be"),
        ("base", [], "'base' cannot be"),
        ("classes", ["a", 2, "b"], "'classes' cannot be"),
        ("classes", ["a", "b"], "names 2 class"),
        ("preprocessing", None, "'preprocessing' cannot be"),
        ("head", head("load"), "'head' cannot be"),
        ("head", head(classes=10**8), "'head' cannot be"),
        ("head", head(colour="red"), "'head' cannot be"),
        ("head", head(with_outputs=[[[]]]), "'head' cannot be"),
        ("head", head() * 100, "'head' cannot be"),
    ],
)
def test_settings(saved, name, value, message):
    rewrite(saved, lambda _, metadata: metadata.update({name: json.dumps(value)}))
    with pytest.raises(ot.Error, match=message):
        ot.load_adapter(small_classifier(), saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(A), "lacks 'hidden/kernel/lora_A'"),
        (lambda tensors: tensors.pop("head/kernel"), "lacks 'head/kernel'"),
        (lambda tensors: tensors.update(other=tensors[A]), "has no weight 'other'"),
        (lambda tensors: tensors.update({"conv/bias": tensors[A]}), "'conv/bias' has the shape"),
        (lambda tensors: tensors[A].fill(np.inf), "does not hold finite real numbers"),
        (lambda tensors: tensors.update({A: tensors[A] > 0}), "does not hold finite real numbers"),
    ],
)
def test_tensors(saved, change, message):
    rewrite(saved, lambda tensors, _: change(tensors))
    with pytest.raises(ot.Error, match=message):
        ot.load_adapter(small_classifier(), saved)


@pytest.mark.parametrize(("kind", "value"), [("scale", -1), ("scale", 3e38), ("zero point", 1e9)])
def test_ranges(tmp_path, kind, value):
    base = ot.load(int8_file(tmp_path))
    trained(ot.add_lora(base, rank=2), tmp_path / "a", trainable="all", optimizer=ot.optimizers.Adam(1.0))
    rewrite(
        tmp_path / "a", lambda tensors, _: [tensors[name].fill(value) for name in tensors if kind in name]
    )
    with pytest.raises(ot.Error, match="its range for"):
        ot.load_adapter(base, tmp_path / "a")


def test_a_bias_too_large_to_quantize_exports_nothing(tmp_path):
    base = ot.load(int8_file(tmp_path))
    trained(ot.add_lora(base, rank=2), tmp_path / "a", trainable="all")
    rewrite(tmp_path / "a", lambda tensors, _: tensors["hidden/bias"].fill(3e38))
    with pytest.raises(ot.Error, match="too large to quantize"):
        classifier_trainer(ot.load_adapter(base, tmp_path / "a")).export(tmp_path / "m.tflite")


def test_a_merge_that_overflows_exports_nothing(saved, tmp_path):
    rewrite(saved, lambda tensors, _: [tensors[name].fill(1e30) for name in (A, B)])
    with pytest.raises(ot.Error, match="merging its adapter makes 'hidden/kernel' infinite"):
        classifier_trainer(ot.load_adapter(small_classifier(), saved)).export(tmp_path / "m.tflite")
    assert not (tmp_path / "m.tflite").exists()
