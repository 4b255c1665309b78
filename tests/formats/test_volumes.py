"""Models in three dimensions: TensorFlow's pools in a .tflite file, and a new head, against the stock runtimes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from flatbuffers import flexbuffers
from onnx import numpy_helper

import onert_train as ot
from onert_train.formats.wire.protobuf import bytes_field, text_fields
from tests.formats.onnx.test_node_forms import Form
from tests.formats.tflite_files import Sketch, ints, normal, options, run_litert

VOLUME, WINDOW = (2, 5, 4, 7, 3), {"ksize": [1, 3, 2, 3, 1], "strides": [1, 2, 2, 1, 1]}


def pool_options(code, padding):
    builder = flexbuffers.Builder()
    if code.startswith("Flex"):
        values = {name: bytes_field(1, bytes_field(3, [bytes(x)])) for name, x in WINDOW.items()}
        entries = [text_fields(1, name) + bytes_field(2, x) for name, x in values.items()]
        entries.append(text_fields(1, "padding") + bytes_field(2, text_fields(2, padding)))
        with builder.Vector():
            builder.String(code[4:])
            builder.String(b"".join(x for entry in entries for x in bytes_field(5, entry)).decode())
    else:
        with builder.Map():
            builder.String("padding", padding)
            for name, numbers in WINDOW.items():
                builder.TypedVectorFromElements(name, numbers)
    return bytes(builder.Finish())


def save_pool(path, code, content):
    s = Sketch()
    s.operator("CUSTOM", [s.input(*VOLUME)])
    s.model.operatorCodes[0].customCode, s.graph.operators[0].customOptions = code, list(content)
    return s.save(path / "pool.tflite")


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("code", ["MaxPool3D", "AvgPool3D", "FlexMaxPool3D", "FlexAvgPool3D"])
def test_tensorflow_pools_match_onnx_runtime(code, padding, tmp_path):
    x = normal(*VOLUME)
    first = np.ascontiguousarray(np.moveaxis(x, 4, 1))
    window = {"kernel_shape": WINDOW["ksize"][1:4], "strides": WINDOW["strides"][1:4]}
    mode = padding.replace("SAME", "SAME_UPPER")
    form = Form("MaxPool" if "Max" in code else "AveragePool", first.shape, auto_pad=mode, **window)
    (expected,) = onnxruntime.InferenceSession(form.save(tmp_path)).run(None, {"x": first})
    (ours,) = ot.Session(ot.load(save_pool(tmp_path, code, pool_options(code, padding)))).run([x])
    np.testing.assert_allclose(ours, np.moveaxis(expected, 1, 4), atol=1e-6, strict=True)


@pytest.mark.parametrize("code", ["MaxPool3D", "FlexMaxPool3D"])
def test_damaged_pool_options_give_an_error_or_another_pool(code, tmp_path):
    whole, refused = pool_options(code, "SAME"), 0
    for at in range(0, len(whole), 2):
        try:
            ot.load(save_pool(tmp_path, code, whole[:at] + b"\xc8" + whole[at + 1 :]))
        except ot.Error:
            refused += 1
    assert refused > len(whole) // 8


def tflite_clips(path):
    s, window = Sketch(), options("Conv3D", strideD=1, strideH=1, strideW=1)
    y = s.operator("CONV_3D", [s.input(1, 4, 5, 5, 2), normal(3, 3, 3, 2, 8) / 7, normal(8) / 7], window)
    y = s.operator("CONV_3D", [s.operator("RELU", [y]), normal(1, 1, 1, 8, 5), normal(5)], window)
    s.operator(
        "SOFTMAX", [s.operator("MEAN", [y, ints(1, 2, 3)], options("Reducer"))], options("Softmax", beta=1)
    )
    return s.save(path / "clips.tflite")


def onnx_clips(path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        clips (float[1, 2, 4, 5, 5] x) => (float[1, 5] y) {
            a = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, w, b)
            r = Relu(a)
            p = MaxPool<kernel_shape = [2, 2, 2]>(r)
            c = Conv(p, head)
            m = GlobalAveragePool(c)
            y = Flatten(m)
        }""")
    weights = {"w": normal(8, 2, 3, 3, 3) / 7, "b": normal(8) / 7, "head": normal(5, 8, 1, 1, 1)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path / "clips.onnx")
    return path / "clips.onnx"


@pytest.mark.parametrize("make", [tflite_clips, onnx_clips])
def test_a_clip_model_learns_new_classes(make, tmp_path):
    path, labels = make(tmp_path), np.arange(90) % 3
    tuned, clips = path.with_stem("tuned"), normal(90, 4, 5, 5, 2)
    clips[..., 0] += (labels - 1)[:, None, None, None]
    clips = np.ascontiguousarray(np.moveaxis(clips, 4, 1)) if make is onnx_clips else clips
    ot.finetune(path, (clips[:60], labels[:60]), new_head=True, epochs=1, export=tuned, progress=False)
    if make is onnx_clips:
        session = onnxruntime.InferenceSession(tuned)
        scores = [session.run(None, {"x": x[None]})[0] for x in clips[60:]]
    else:
        scores = [run_litert(tuned, [x[None]])[0] for x in clips[60:]]
    assert np.concatenate(scores).shape == (30, 3)
    assert (np.concatenate(scores).argmax(1) == labels[60:]).mean() > 0.9
