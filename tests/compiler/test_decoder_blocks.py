"""A decoder's block and its output layer run as few kernels, and train as their parts do."""

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler.passes.output_layer import MANY_CLASSES
from onert_train.ir.errors import BudgetError
from tests.formats.gguf_files import write_model
from tests.formats.onnx.files import graph, node, normal, save
from tests.support import assert_close

TOKENS, WIDTH = 6, 8
BLOCK = ["wq", "wk", "gate", "up", "first"]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    angles = np.outer(np.arange(TOKENS), [1, 0.1]).astype(np.float32)[None]
    nodes = [
        node("MatMul", "x first", "h"),
        node("RMSNormalization", "h scale", "n"),
        node("MatMul", "n wq", "q"),
        node("MatMul", "n wk", "k"),
        node("RotaryEmbedding", "q cos sin", "turned", num_heads=2),
        node("Attention", "turned k k bias", "mixed", q_num_heads=2, kv_num_heads=1, is_causal=1),
        node("MatMul", "mixed gate", "g"),
        node("MatMul", "mixed up", "u"),
        node("Sigmoid", "g", "s"),
        node("Mul", "s g", "silu"),
        node("Mul", "silu u", "gated"),
        node("Add", "gated h", "last"),
        node("Reshape", "last rows", "flat"),
        node("Gemm", "flat head", "scores", transB=1),
        node("Reshape", "scores shape", "y"),
    ]
    constants = {name: normal(WIDTH, 4 if name == "wk" else WIDTH) / 3 for name in BLOCK}
    constants |= {"scale": normal(WIDTH), "bias": normal(TOKENS), "head": normal(MANY_CLASSES, WIDTH)}
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles), "rows": np.int64([-1, WIDTH])}
    main = graph(
        nodes,
        {"x": ["batch", TOKENS, WIDTH]},
        {"y": ["batch", TOKENS, MANY_CLASSES]},
        shape=np.int64([-1, TOKENS, MANY_CLASSES]),
        **constants,
    )
    return ot.load(save(tmp_path_factory.mktemp("decoder") / "model.onnx", main, opset=23, ir_version=10))


class Kernels(ot.observers.Observer):
    def on_compile(self, stage, graph):
        self.names = {each.op.name for each in graph.operations}


@pytest.mark.parametrize(
    ("trainable", "smoothing", "present", "absent"),
    [
        (
            BLOCK,
            0,
            "AttentionGradient RoPE SwiGLUGradient LinearCrossEntropy",
            "Sigmoid CrossEntropy Softmax",
        ),
        ([*BLOCK, "head", "scale"], 0, "AttentionGradient CrossEntropy", "LinearCrossEntropy"),
        (BLOCK, 0.1, "CrossEntropy", "LinearCrossEntropy"),
    ],
)
def test_a_step_is_that_of_the_parts(decoder, trainable, smoothing, present, absent):
    x, kernels = normal(3, TOKENS, WIDTH), Kernels()
    y = ot.Session(decoder).run([x])[0].argmax(-1)
    y[0], y[1, :2], y[2, 3:] = -1, -1, 7
    loss = ot.losses.SparseCategoricalCrossentropy(
        from_logits=True, ignore_label=-1, label_smoothing=smoothing
    )
    options = {"loss": loss, "optimizer": ot.optimizers.SGD(0.1), "batch_size": 3, "trainable": trainable}
    fused = ot.Trainer(decoder, **options, observers=[kernels])
    plain = ot.Trainer(decoder, **options, backends=["reference"])
    assert_close(fused.gradients(x, y), plain.gradients(x, y))
    assert kernels.names.issuperset(present.split()) and kernels.names.isdisjoint(absent.split())
    scores = fused.evaluate(x, y, metrics=["accuracy"])
    assert scores == pytest.approx(plain.evaluate(x, y, metrics=["accuracy"]))
    assert scores["accuracy"] == pytest.approx(0.7)


@pytest.mark.thorough
def test_the_smallest_plan_keeps_about_one_activation_for_each_adapted_block(tmp_path):
    length, width = 64, 32
    tokens = np.arange(length, dtype=np.int32)[None] % 7
    x, sizes = [tokens, np.arange(length, dtype=np.int32)[None], np.full_like(tokens, length)], []
    options = {
        "loss": "sparse_categorical_crossentropy",
        "optimizer": ot.optimizers.SGD(0.1),
        "batch_size": 1,
    }
    for blocks in (2, 6):
        write_model(path := tmp_path / f"{blocks}.gguf", blocks=blocks, width=width)
        model = ot.add_lora(ot.load(path, shapes=[tokens.shape] * 3), rank=1)
        with pytest.raises(BudgetError) as error:
            ot.Trainer(model, **options, threads=1, memory_budget=1).step(x, tokens)
        small = ot.Trainer(model, **options, threads=1, memory_budget=error.value.smallest_bytes)
        losses = [small.step(x, tokens) for _ in range(2)]
        sizes.append(small.plan.bytes_by_kind["activations and scratch"])
    plain = ot.Trainer(model, **options)
    assert losses == pytest.approx([plain.step(x, tokens) for _ in range(2)], rel=1e-5)
    assert sizes[1] - sizes[0] < 4 * 1.5 * length * width * 4
