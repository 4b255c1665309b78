"""Circle's own operators, against their formulas in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from circle_schema.v0_10 import circle

import onert_train as ot
from tests.formats.tflite_files import Sketch, filled, normal


def instance_norm(x, scale, offset):
    return jax.nn.relu(
        (x - x.mean((1, 2), keepdims=True)) / jnp.sqrt(x.var((1, 2), keepdims=True) + 0.01) * scale + offset
    )


def rms_norm(x, scale):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * scale


def rope(x, sines, cosines):
    return x * cosines + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * sines


def gru(x, recurrent, recurrent_bias, kernel, bias, h):
    def step(h, x):
        (xz, xr, xn), (hz, hr, hn) = (
            jnp.split(x @ kernel.T + bias, 3, 1),
            jnp.split(h @ recurrent.T + recurrent_bias, 3, 1),
        )
        z = jax.nn.sigmoid(xz + hz)
        return (z * h + (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn),) * 2

    return jax.lax.scan(step, h, x)[1]


GRU = [normal(5, 1, 3), normal(6, 2), normal(6), normal(6, 3), normal(6, seed=1), normal(1, 2)]
# The operator, its options and their fields, its inputs, its formula, and the inputs that train.
ROWS = [
    (
        "INSTANCE_NORM",
        "InstanceNorm",
        {"epsilon": 0.01, "fusedActivationFunction": 1},
        [normal(1, 3, 5, 4), normal(4), normal(4, seed=1)],
        instance_norm,
        (1, 2),
    ),
    ("RMS_NORM", "RmsNorm", {"epsilon": 0.01}, [normal(1, 3, 4), normal(4)], rms_norm, (1,)),
    ("ROPE", "RoPE", {}, [normal(1, 2, 1, 4), normal(1, 1, 1, 4), normal(1, 1, 1, 4, seed=1)], rope, ()),
    ("GRU", "GRU", {"returnSequences": True}, GRU, gru, (1, 2, 3, 4)),
    ("GRU", "GRU", {}, GRU, lambda *inputs: gru(*inputs)[-1:], (1, 2, 3, 4)),
]


def save(folder, kind, name, fields, inputs, shape):
    s = Sketch()
    s.operator("ADD", [s.input(*inputs[0].shape), *inputs[1:]], shape=shape)
    code = getattr(circle.BuiltinOperator.BuiltinOperator, kind)
    filled(s.model.operatorCodes[0], builtinCode=code, deprecatedBuiltinCode=code)
    table = getattr(getattr(circle, f"{name}Options"), f"{name}OptionsT")()
    tag = getattr(circle.BuiltinOptions.BuiltinOptions, f"{name}Options")
    filled(s.graph.operators[0], builtinOptions=filled(table, **fields), builtinOptionsType=tag)
    return s.save(folder / "model.circle", b"CIR0")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_operator_follows_its_formula(tmp_path, row):
    *_, inputs, formula, trained = row
    wanted = np.asarray(jax.jit(formula)(*inputs))
    model = ot.load(save(tmp_path, *row[:4], wanted.shape))
    np.testing.assert_allclose(*ot.Session(model).run(inputs[:1]), wanted, atol=1e-5, strict=True)
    assert sorted(w.name for w in ot.list_weights(model) if not w.frozen_because) == [
        f"t{at}" for at in trained
    ]
