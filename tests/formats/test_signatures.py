"""Files with several entry points."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from tests.formats.tflite_files import Sketch, filled, normal, options


def two_signatures(path):
    """Both use one dense layer, under different names. "long" has another, whose bias is equal to the first's."""
    first = Sketch()
    kernel, bias = first.buffer(normal(3, 3).tobytes()), first.buffer(normal(3).tobytes())
    first.model.signatureDefs = []
    for key, s in [("short", first), ("long", Sketch(first))]:
        y = s.input(1, 3)
        kernels = [s.tensor((3, 3), buffer=kernel, name=f"{key}/kernel")]
        if key == "long":
            kernels.insert(0, s.constant(normal(3, 3, seed=1), name="other"))
        for each in kernels:
            weights = [each, s.tensor((3,), buffer=bias, name=f"{s.graph.tensors[each].name}/bias")]
            y = s.operator("FULLY_CONNECTED", [y, *weights], options("FullyConnected"), shape=(1, 3))
        x, y = ([filled(schema.TensorMapT(), name=name, tensorIndex=at)] for name, at in [("x", 0), ("y", y)])
        signature = filled(
            schema.SignatureDefT(), signatureKey=key, subgraphIndex=s.index, inputs=x, outputs=y
        )
        first.model.signatureDefs.append(signature)
    return first.save(path)


def litert(path, signature, x):
    return Interpreter(str(path)).get_signature_runner(signature)(x=x)["y"]


@pytest.mark.parametrize("signature", [None, "short", "long"])
def test_signature_chooses_the_subgraph(tmp_path, signature):
    path, x = two_signatures(tmp_path / "model.tflite"), normal(1, 3)
    (y,) = ot.Session(ot.load(path, signature=signature)).run([x])
    np.testing.assert_allclose(y, litert(path, signature or "short", x), atol=1e-5)


def test_unknown_signature_lists_the_names(tmp_path):
    with pytest.raises(ot.Error, match=r"no signature 'wide'.*'short', 'long'"):
        ot.load(two_signatures(tmp_path / "model.tflite"), signature="wide")


def test_export_changes_a_shared_weight_in_every_signature(tmp_path):
    path, x = two_signatures(tmp_path / "model.tflite"), normal(1, 3)
    hidden = x @ normal(3, 3, seed=1).T + normal(3)
    for _ in range(2):  # The weights must still be shared in the export.
        trainer = ot.Trainer(ot.load(path), loss="mse", optimizer=ot.optimizers.SGD(0.1))
        trainer.step(x, -x)
        trainer.export(path, overwrite_source=True)
        kernel, bias = trainer.weights["short/kernel"], trainer.weights["short/kernel/bias"]
        np.testing.assert_allclose(litert(path, "long", x), hidden @ kernel.T + bias, atol=1e-5)
