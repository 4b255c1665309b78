"""What the node cases leave out: older opsets and mixed attributes against ONNX Runtime, and gradients."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onert_train as ot
from onert_train.compiler.passes.modes import with_dropout
from onert_train.ops.normalization import DropoutMask

IMAGE, SEQUENCE, VOLUME = (2, 4, 7, 6), (2, 4, 9), (2, 4, 5, 4, 3)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


class Form:
    """One node, whose first input is the model's and whose others are initializers."""

    def __init__(self, kind, shape, *constants, opset=22, outputs=1, **attributes):
        self.kind, self.shape, self.constants, self.opset = kind, shape, constants, opset
        self.outputs, self.attributes = [f"y{at}" for at in range(outputs)], attributes

    def __str__(self):
        return "-".join(map(str, [self.kind, self.opset, len(self.shape), *self.attributes.values()]))

    def save(self, path, first=None):
        """With `first`, the input is multiplied by that weight on its way to the node."""
        names = ["" if data is None else f"c{at}" for at, data in enumerate(self.constants)]
        tensors = {name: data for name, data in zip(names, self.constants, strict=True) if name}
        nodes = [helper.make_node(self.kind, ["h", *names], self.outputs, **self.attributes)]
        if first is None:
            nodes.insert(0, helper.make_node("Identity", ["x"], ["h"]))
        else:
            nodes.insert(0, helper.make_node("MatMul", ["x", "first"], ["h"]))
            tensors["first"] = first
        graph = helper.make_graph(
            nodes,
            "form",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)],
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [numpy_helper.from_array(data, name) for name, data in tensors.items()],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path / "form.onnx")
        return path / "form.onnx"


def resize(scales=None, sizes=None, shape=IMAGE, **attributes):
    return Form("Resize", shape, None, scales, sizes, opset=19, **attributes)


TWICE = ints([0, 2, 0, 0, 1], [1, 1, 3, 1, 1])
CHANNEL = normal(4), normal(1, 4)[0]
# Each of these has its gradients checked too. The number says how many of its initializers must train.
TRAINED = [
    (Form("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1]), 2),
    (Form("Conv", IMAGE, normal(8, 1, 3, 3), normal(8), group=4, dilations=[2, 1]), 2),
    (Form("Conv", SEQUENCE, normal(4, 1, 4), group=4, strides=[2], auto_pad="SAME_LOWER"), 1),
    (Form("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, strides=[2, 3], pads=[1, 0, 0, 1]), 2),
    (Form("ConvTranspose", SEQUENCE, normal(4, 1, 3), group=4, strides=[3], output_padding=[2]), 1),
    (Form("Conv", VOLUME, normal(6, 2, 3, 2, 2), normal(6), group=2, strides=[2, 1, 1], pads=[1, 0, 1, 2, 1, 0]), 2),
    (Form("Conv", VOLUME, normal(8, 1, 2, 3, 3), normal(8), group=4, dilations=[2, 1, 1], pads=[1] * 6), 2),
    (Form("Conv", VOLUME, normal(3, 4, 3, 1, 1), strides=[1, 2, 3], pads=[1, 1, 0, 1, 0, 1]), 1),
    (Form("ConvTranspose", VOLUME, normal(4, 3, 3, 2, 2), normal(6), group=2, strides=[2, 1, 2],
          pads=[1, 0, 0, 0, 1, 0], output_padding=[1, 0, 1]), 2),
    (Form("MaxPool", VOLUME, kernel_shape=[2, 3, 2], strides=[2, 2, 1], ceil_mode=1), 0),
    (Form("AveragePool", VOLUME, kernel_shape=[3, 2, 2], pads=[1] * 6, strides=[2, 2, 1]), 0),
    (Form("Gemm", (2, 5), normal(3, 5), normal(1, 3), transB=1, alpha=0.5, beta=2.0), 2),
    (Form("Einsum", SEQUENCE, normal(9, 3, 4), equation="...ij,jki->...k"), 1),
    (Form("Einsum", (2, 4, 4), normal(4, 3), normal(3, 5), equation="bii,ij,jk->bk"), 2),
    (Form("BatchNormalization", SEQUENCE, *CHANNEL, normal(4, 1)[:, 0], floats(1, 2, 3, 4), opset=9), 2),
    (Form("InstanceNormalization", IMAGE, *CHANNEL), 2),
    (Form("InstanceNormalization", SEQUENCE, *CHANNEL), 2),
    (Form("GroupNormalization", IMAGE, *CHANNEL, num_groups=2), 2),
    (Form("LayerNormalization", SEQUENCE, normal(4, 9), normal(9), axis=1), 2),
    (Form("PRelu", IMAGE, normal(4, 1, 1)), 1),
    (Form("LpNormalization", SEQUENCE, axis=1), 0),
    (Form("LRN", IMAGE, size=3, alpha=0.5), 0),
    (Form("MaxPool", SEQUENCE, kernel_shape=[2], strides=[2], ceil_mode=1), 0),
    (Form("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2], count_include_pad=1), 0),
    (Form("LpPool", IMAGE, kernel_shape=[2, 2], p=3), 0),
    (resize(floats(1, 1, 1.5, 2), mode="cubic"), 0),
    (resize(sizes=ints(2, 4, 3, 4), mode="linear", antialias=1), 0),
    (Form("Pad", IMAGE, ints(0, 0, 2, -1, 0, 0, 1, 2), mode="reflect"), 0),
    (Form("DepthToSpace", IMAGE, blocksize=2, mode="CRD"), 0),
    (Form("GatherElements", (2, 4), TWICE, axis=1), 0),
    *[
        (Form("ScatterElements", (2, 4), TWICE, normal(2, 5), axis=1, reduction=reduction), 0)
        for reduction in ("none", "add", "mul", "max", "min")
    ],
    *[
        (Form("GridSample", IMAGE, normal(2, 3, 5, 2), mode=mode, padding_mode=padding, align_corners=aligns), 0)
        for mode, padding, aligns in (("linear", "border", 0), ("cubic", "zeros", 1), ("linear", "reflection", 1))
    ],
    (Form("Trilu", SEQUENCE, ints(1).reshape(())), 0),
    (Form("CumSum", SEQUENCE, ints(1).reshape(()), exclusive=1, reverse=1), 0),
    (Form("Softmax", IMAGE, opset=11, axis=2), 0),
    *[(Form(f"Reduce{kind}", SEQUENCE, opset=13, axes=[-1]), 0) for kind in ("L2", "LogSumExp", "Min", "Prod")],
    *[(Form(kind, SEQUENCE), 0) for kind in ("Asinh", "Sinh", "Atan", "Selu", "Celu", "Mish", "Softsign")],
    (Form("Attention", (2, 3, 8), normal(2, 5, 4), normal(2, 5, 6), np.tri(3, 5, -1, bool), opset=23,
          q_num_heads=4, kv_num_heads=2), None),
    (Form("RotaryEmbedding", (2, 3, 5, 4), normal(2, 5, 2), normal(2, 5, 2) ** 2, opset=23, interleaved=1), None),
]  # fmt: skip
FORMS = [
    *[form for form, _ in TRAINED],
    Form("Clip", SEQUENCE, opset=7, min=-0.5, max=0.25),
    Form("Slice", SEQUENCE, opset=9, starts=[1, -4], ends=[3, 99], axes=[1, 2]),
    Form("Slice", SEQUENCE, ints(-99, 7), ints(-(2**63), -(2**63)), ints(1, 2), ints(-1, -3)),
    Form("Pad", SEQUENCE, opset=7, pads=[0, 1, -2, 0, 0, 3], value=1.5),
    Form("Split", SEQUENCE, opset=11, outputs=2, axis=-1, split=[2, 7]),
    Form("Squeeze", (2, 1, 3, 1), opset=11, axes=[-1]),
    Form("Unsqueeze", SEQUENCE, opset=11, axes=[-1, 1]),
    Form("TopK", SEQUENCE, opset=9, outputs=2, k=3),
    Form("LogSoftmax", IMAGE, opset=11),
    Form("Hardmax", IMAGE, opset=11),
    Form("Dropout", SEQUENCE, opset=7, ratio=0.3),
    Form("BatchNormalization", SEQUENCE, *[abs(normal(4, 9)) + at for at in range(4)], opset=7, spatial=0),
    Form("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    Form("Upsample", IMAGE, floats(1, 1, 2.5, 3), opset=9),
    Form("Resize", IMAGE, floats(1, 1, 0.6, 1.7), opset=10),
    Form("Resize", IMAGE, floats(), floats(), ints(2, 4, 5, 9), opset=11,
         coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"),
    resize(floats(1, 1, 0.7), shape=(2, 3, 10), mode="linear"),
    *[
        resize(sizes=ints(2, 4, *size), coordinate_transformation_mode=coordinates, **mode)
        for coordinates, size, mode in product(
            ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
            ((14, 9), (3, 1)),
            ({"mode": "linear"}, {"nearest_mode": "floor"}, {"nearest_mode": "round_prefer_ceil"}),
        )
    ],
    *[
        Form(kind, IMAGE, kernel_shape=[3, 2], strides=[3, 2], pads=pads, ceil_mode=1, dilations=steps, **more)
        for (kind, more), pads, steps in product(
            (("MaxPool", {"outputs": 2}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})),
            ([0, 0, 0, 0], [1, 1, 1, 1], [2, 0, 1, 1]),
            ([1, 1], [1, 2]),
        )
    ],
    Form("Conv", VOLUME, normal(3, 4, 2, 3, 2), strides=[2, 1, 2], auto_pad="SAME_LOWER"),
    Form("AveragePool", VOLUME, kernel_shape=[2] * 3, strides=[2] * 3, count_include_pad=1, ceil_mode=1),
    Form("LpPool", VOLUME, kernel_shape=[2, 2, 3], p=3),
    Form("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    Form("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], output_shape=[14, 12]),
    Form("ConvTranspose", SEQUENCE, normal(4, 2, 3), strides=[2], dilations=[3], pads=[4, 1], output_padding=[1]),
]  # fmt: skip


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_outputs_match_onnx_runtime(form, tmp_path):
    path, x = form.save(tmp_path), normal(*form.shape)
    expected = onnxruntime.InferenceSession(path).run(None, {"x": x})
    for ours, theirs in zip(ot.Session(ot.load(path)).run([x]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("form", "count"), TRAINED, ids=str)
def test_gradients_match_finite_differences(form, count, tmp_path):
    width = form.shape[-1]
    report = ot.gradcheck(ot.load(form.save(tmp_path, normal(width, width) / width**0.5)))
    assert report.ok, str(report)
    norms = {weight.name: weight.norm for weight in report.weights}
    assert all(norms[name] > 0 for name in ["first", *[f"c{at}" for at in range(count or 0)]])


def test_the_ones_and_zeros_of_an_exported_group_norm_are_not_weights(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        group_norm (float[1, 4, 3, 3] x) => (float[1, 2, 18] y)
        <int64[3] shape = {0, 2, -1}, float[2] ones = {1, 1}, float[2] zeros = {0, 0}, float[2, 1] gain = {2, 3}> {
            groups = Reshape(x, shape)
            normalised = InstanceNormalization(groups, ones, zeros)
            y = Mul(normalised, gain)
        }""")
    onnx.save(model, tmp_path / "group_norm.onnx")
    report = ot.gradcheck(ot.load(tmp_path / "group_norm.onnx"))
    assert report.ok and [weight.name for weight in report.weights] == ["gain"]


def test_a_norm_of_zero_has_a_finite_gradient(tmp_path):
    model = ot.load(Form("ReduceL2", (1, 3), opset=13, axes=[1]).save(tmp_path, normal(3, 3)))
    report = ot.gradcheck(model, [np.zeros((1, 3), np.float32)], [np.ones((1, 1), np.float32)])
    assert [weight.norm for weight in report.weights] == [0]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Form("Conv", IMAGE, normal(4, 4, 3, 3), strides=[0, 1]), "must be positive"),
        (Form("Conv", IMAGE, normal(4, 4, 3, 3), pads=[1, 1, 1]), "spatial axes"),
        (Form("Einsum", SEQUENCE, equation="ij->i"), "does not fit"),
        (Form("Slice", SEQUENCE, ints(0), ints(1), ints(0), ints(0)), "other than 0"),
        (Form("Unsqueeze", SEQUENCE, ints(1, 1)), "not distinct"),
        (Form("Pad", SEQUENCE, ints(0, -3, 0, 0, -3, 0)), "remove more"),
        (resize(floats(1, 1, np.nan, 2)), "cannot resize"),
        (resize(floats(1, 1, 2, 2), mode="area"), "'area'"),
    ],
    ids=str,
)
def test_a_bad_node_is_refused_with_its_cause(form, cause, tmp_path):
    with pytest.raises(ot.Error, match=cause):
        ot.Session(ot.load(form.save(tmp_path)))


@pytest.mark.parametrize(
    ("form", "salt"),
    [
        (Form("LSTM", (5, 2, 3), normal(1, 16, 3), normal(1, 16, 4), hidden_size=4), 109),
        (Form("GRU", (5, 2, 3), normal(1, 12, 3), normal(1, 12, 4), hidden_size=4), 120),
        (Form("RNN", (5, 2, 3), normal(1, 4, 3), normal(1, 4, 4), hidden_size=4), 48),
        (Form("RotaryEmbedding", (2, 3, 5, 4), normal(2, 5, 2), normal(2, 5, 2), opset=23), 18),
        (Form("Attention", (2, 3, 8), normal(2, 5, 4), normal(2, 5, 6), opset=23, q_num_heads=4, kv_num_heads=2,
              is_causal=1), 46),
    ],
    ids=str,
)  # fmt: skip
def test_dropout_behind_a_composite_keeps_the_masks_of_stored_checkpoints(form, salt, tmp_path):
    """The salts are those of release 0.1.0."""
    model = onnx.load(path := form.save(tmp_path))
    model.graph.initializer.append(numpy_helper.from_array(np.array(0.5, np.float32), "rate"))
    model.graph.node.append(helper.make_node("Dropout", ["y0", "rate"], ["dropped"]))
    model.graph.output[0].name = "dropped"
    onnx.save(model, path)
    operations = with_dropout(ot.load(path).graph, 1).operations
    assert [each.op.salt for each in operations if isinstance(each.op, DropoutMask)] == [salt]
