"""Tiny SSD detectors, and images of coloured squares with their boxes."""

import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from PIL import Image

from tests.formats.test_quantized_tflite import Quantizer
from tests.formats.tflite_files import filled, ints, normal, options

SIDE, SCALES = 32, {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
ANCHORS = np.array(
    [
        [(y + 0.5) / cells, (x + 0.5) / cells, size * tall, size / tall]
        for cells, size in ((8, 0.25), (4, 0.45))
        for y in range(cells)
        for x in range(cells)
        for tall in (0.9, 1.2)
    ],
    "float32",
)
COLOURS = {"blue": (30, 30, 240), "red": (240, 30, 30)}


def _branches(s, width, activation):
    """Returns the offsets and the scores, as floats or as uint8."""

    def conv(x, name, units, size, stride, low, high):
        _, cells, _, channels = s.graph.tensors[x].shape
        kernel = normal(units, size, size, channels, seed=len(s.graph.tensors)) / (size * channels**0.5)
        how = options("Conv2D", strideW=stride, strideH=stride, fusedActivationFunction=3 * (low == 0))
        shape = (1, cells // stride, cells // stride, units)
        return s.operator(
            "CONV_2D", [x, *s.weights(name, x, kernel, 0)], how, shape=shape, **s.range(low, high)
        )

    def joined(name, size, kernel):
        parts = []
        for at, x in enumerate(maps):
            shape = (1, 2 * s.graph.tensors[x].shape[1] ** 2, size)
            y = conv(x, f"{name}{at}", 2 * size, kernel, 1, -7, 7.1)
            parts.append(s.operator("RESHAPE", [y, ints(1, -1, size)], shape=shape, **s.range(-7, 7.1)))
        how = options("Concatenation", axis=1)
        return s.operator("CONCATENATION", parts, how, shape=(1, len(ANCHORS), size), **s.range(-7, 7.1))

    x = conv(s.input(1, SIDE, SIDE, 3, **s.range(-1, 127 / 128)), "stem", 8, 3, 2, 0, 6)
    maps = [conv(x, "fine", 16, 5, 2, 0, 6)]
    maps.append(conv(maps[0], "coarse", 16, 3, 2, 0, 6))
    offsets, scores = joined("boxes", 4, 3), joined("classes", width, 3)
    if activation:
        how = options("Softmax", beta=1.0) if activation == "SOFTMAX" else None
        scores = s.operator(activation, [scores], how, shape=(1, len(ANCHORS), width), **s.range(0, 1))
    if s.scheme == "int8":
        return [s.operator("DEQUANTIZE", [y], shape=s.graph.tensors[y].shape) for y in (offsets, scores)]
    return offsets, scores


def _sketch(scheme):
    s = Quantizer(scheme)
    if scheme == "float":
        s.weights = lambda name, x, w, axis: [s.constant(w, name=name), s.constant(0 * w[:, 0, 0, 0])]
    return s


def ssd(path, scheme="float", activation="LOGISTIC", background=1, order=(0, 1, 2, 3), **settings):
    """A detector of three classes that ends in its post-processing."""
    s = _sketch(scheme)
    inputs = [*_branches(s, 3 + background, activation), ANCHORS]
    if scheme == "uint8":
        inputs[2] = s.constant(
            np.rint(ANCHORS * 255).astype("uint8"), quantization=s.range(0, 1.0001)["quantization"]
        )
    results = s.several("CUSTOM", inputs, dtypes=["float32"] * 4)
    s.model.operatorCodes[-1].customCode = "TFLite_Detection_PostProcess"
    usual = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 3, **SCALES}
    usual |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.4}
    s.graph.operators[-1].customOptions = list(flexbuffers.Dumps(usual | settings))
    return s.giving(*(results[at] for at in order)).save(path)


def _packed(builder, value):
    """A table is a dict from its slots in MediaPipe's schemas."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_packed(builder, each) for each in value]
        builder.StartVector(4, len(items), 4)
        for each in reversed(items):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()
    children = {slot: _packed(builder, x) for slot, x in value.items() if not isinstance(x, int | float)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, x in value.items():
        kind = {int: "Int32", float: "Float32"}.get(type(x), "UOffsetTRelative")
        getattr(builder, f"Prepend{kind}Slot")(slot, children.get(slot, x), 0)
    return builder.EndObject()


def _finished(root, identifier):
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, root), identifier)
    return np.frombuffer(bytes(builder.Output()), "uint8")


def mediapipe_ssd(path):
    """A detector that gives logits and then offsets, and leaves their decoding to MediaPipe."""
    s = _sketch("float")
    s.giving(*_branches(s, 3, None)[::-1])
    anchors = [dict(enumerate(row)) for row in ANCHORS[:, [1, 0, 3, 2]].tolist()]
    scales = dict(enumerate((SCALES[f"{side}_scale"] for side in "xywh"), 6))
    decoding = _finished(
        {1: {0: {0: anchors}}, 2: {0: 3, 1: len(anchors), 2: 4, 5: 2, **scales, 10: 1, 11: 1}}, b"V001"
    )
    half = np.array([127.5], "float32")
    image = {0: "image", 3: {0: 2, 1: {0: 1}}, 4: [{0: 1, 1: {0: half, 1: half}}]}
    scores = {0: "score", 3: {0: 1, 1: {}}, 6: [{0: "labels.txt", 2: 2}]}
    location = {0: "location", 3: {0: 3, 1: {0: np.array([1, 0, 3, 2], "uint32"), 1: 1}}}
    root = {
        0: "Detector",
        3: [{2: [image], 3: [scores, location], 9: [{0: "DETECTOR_METADATA", 1: decoding}]}],
    }
    content = s.buffer(_finished(root, b"M001").tobytes())
    s.model.metadata = [filled(schema.MetadataT(), name="TFLITE_METADATA", buffer=content)]
    with zipfile.ZipFile(s.save(path), "a") as archive:
        archive.writestr("labels.txt", "background\ncat\ndog\n")
    return path


def squares(folder, images, seed=0, most=2):
    """Writes images of twice the model's width with Pascal VOC files. Returns each one's names and boxes."""
    random, truth = np.random.default_rng(seed), {}
    folder.mkdir()
    for number in range(images):
        pixels, objects = random.integers(100, 156, (SIDE, 2 * SIDE, 3), "uint8"), []
        for half in random.permutation(2)[:most]:
            name, size = list(COLOURS)[random.integers(2)], random.integers(8, 13)
            top, left = random.integers(SIDE - size), half * SIDE + random.integers(SIDE - 2 * size)
            pixels[top : top + size, left : left + 2 * size] = COLOURS[name]
            objects.append((name, left, top, left + 2 * size, top + size))
        Image.fromarray(pixels).save(path := folder / f"{number}.png")
        sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        entry = "<object><name>{}</name><bndbox>" + sides + "</bndbox></object>"
        entries = "".join(entry.format(*each) for each in objects)
        path.with_suffix(".xml").write_text(
            f"<annotation><filename>{path.name}</filename>{entries}</annotation>"
        )
        truth[path] = objects
    return truth
