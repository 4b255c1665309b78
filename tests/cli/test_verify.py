"""`verify`, and the flags that choose a signature, outputs and sizes."""

import os
import sys

import numpy as np
import pytest

import onert_train as ot
from tests.formats.test_signatures import two_signatures
from tests.formats.test_state import streaming
from tests.formats.tflite_files import Sketch, ints, normal, options


def test_file_agrees_with_litert(cli, model, data):
    for words in ([], ["--data", data, "--scale", "1/255"]):
        outcome = cli("verify", model, *words)
        assert outcome.status == 0, outcome
        assert "agrees" in outcome.out


def test_circle_is_compared_as_tflite(cli, model):
    ot.load(model).source.export({}, model.with_suffix(".circle"))
    assert "as .tflite" in cli("verify", model.with_suffix(".circle")).field("Against")


def test_onnx_is_compared_with_onnx_runtime(cli, tmp_path, monkeypatch):
    import onnxruntime  # noqa: F401 (while its telemetry is off)
    from onnx import parser

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 3] x) => (float[N, 3] y) { y = Tanh(x) }'
    (tmp_path / "model.onnx").write_bytes(parser.parse_model(text).SerializeToString())
    outcome = cli("verify", tmp_path / "model.onnx")
    assert (outcome.status, "ONNX Runtime" in outcome.field("Against")) == (0, True)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_signatures_and_state(cli, tmp_path):
    assert cli("verify", two_signatures(tmp_path / "two.tflite"), "--signature", "long").status == 0
    assert cli("verify", streaming().save(tmp_path / "stream.tflite")).status == 0


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_disagreement_fails(cli, model, monkeypatch, factor):
    run = ot.Session.run
    monkeypatch.setattr(ot.Session, "run", lambda self, x: [y * factor for y in run(self, x)])
    outcome = cli("verify", model)
    assert (outcome.status, "DIFFERS" in outcome.out) == (1, True)


def test_missing_runtime_is_explained(cli, model, monkeypatch):
    for name in ("ai_edge_litert.interpreter", "tflite_runtime.interpreter"):
        monkeypatch.setitem(sys.modules, name, None)
    outcome = cli("verify", model)
    assert (outcome.status, "pip install ai-edge-litert" in outcome.err) == (1, True)


def test_tokens_of_any_length_train_before_an_argmax(cli, tmp_path):
    s = Sketch()
    tokens = s.open_input(-1, -1, dtype="int32")
    vectors = s.operator("GATHER", [normal(5, 3), tokens], options("Gather"))
    logits = s.operator("MEAN", [vectors, ints(1)], options("Reducer"))
    s.operator("ARG_MAX", [logits, ints(1)], options("ArgMax", outputType=2), dtype="int32")
    x = np.random.default_rng(0).integers(0, 5, (40, 7))
    np.savez(tmp_path / "data.npz", x=x, y=x[:, 0] % 3)
    words = ["--data", tmp_path / "data.npz", "--outputs", "op:1", "--no-dropout"]
    outcome = cli(s.save(tmp_path / "model.tflite"), *words)
    assert outcome.status == 0, outcome
    assert "sparse_categorical_crossentropy" in outcome.field("Loss")


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_batch_norm_flag_reaches_the_trainer(cli, model, command):
    assert "Converters fold them" in cli(command, model, "--batch-norm", "update").err
