"""YOLOv8-style detectors, as exporters arrange them, judged by ONNX Runtime, LiteRT and JAX."""

import zipfile
from ast import literal_eval

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper
from PIL import Image

import onert_train as ot
from onert_train.metrics.detection import AveragePrecision
from onert_train.tasks.detect.yolo import TaskAligned, Yolo
from tests.formats.tflite_files import Sketch, ints, normal, options

HEIGHT, WIDTH, BINS, STRIDES = 32, 48, 4, (8, 16)
CELLS = np.array(
    [(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(HEIGHT // s) for x in range(WIDTH // s)],
    np.float32,
).T
X = np.random.default_rng(0).random((1, 3, HEIGHT, WIDTH), np.float32)


def write_onnx(path, classes=2, opset=17, cut="Split", is_transposed=False, is_normalised=False, shift=0):
    random, nodes, constants = np.random.default_rng(0), [], []

    def node(kind, *inputs, results=1, **attributes):
        names = [x if isinstance(x, str) else f"c{len(nodes)}_{at}" for at, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                x = np.asarray(x)
                constants.append(numpy_helper.from_array(x.astype("f") if x.dtype.kind == "f" else x, name))
        outputs = [f"y{len(nodes)}_{at}" for at in range(results)]
        nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs if results > 1 else outputs[0]

    def conv(x, inputs, units, size=1, stride=1, bias=0):
        kernel = random.normal(0, (inputs * size**2) ** -0.5, (units, inputs, size, size))
        pads = [(size - stride) // 2] * 4
        return node("Conv", x, kernel, random.normal(bias, 0.1, units), strides=[stride] * 2, pads=pads)

    def split(x, first, second):
        if cut == "Slice":
            return node("Slice", x, [0], [-second], [1]), node("Slice", x, [first], [2**62], [1])
        sizes = [first, second]
        return node(
            "Split", x, *[sizes] * (opset > 12), results=2, axis=1, split=None if opset > 12 else sizes
        )

    fine = node("Relu", conv(node("Relu", conv("x", 3, 16, 8, 8)), 16, 16, 3))
    maps = [fine, node("Relu", conv(fine, 16, 16, 2, 2))]
    joined = [node("Concat", conv(y, 16, 4 * BINS), conv(y, 16, classes, bias=-2), axis=1) for y in maps]
    flat = node("Concat", *(node("Reshape", y, [1, 4 * BINS + classes, -1]) for y in joined), axis=2)
    sides, scores = split(flat, 4 * BINS, classes)
    shares = node(
        "Softmax", node("Transpose", node("Reshape", sides, [1, 4, BINS, -1]), perm=[0, 3, 1, 2]), axis=3
    )
    means = node(
        "Conv", node("Transpose", shares, perm=[0, 3, 2, 1]), np.arange(1.0 * BINS).reshape(1, -1, 1, 1)
    )
    before, after = split(node("Reshape", means, [1, 4, -1]), 2, 2)
    low, high = node("Sub", CELLS[:2] + shift, before), node("Add", CELLS[:2] + shift, after)
    boxes = node("Concat", node("Div", node("Add", low, high), 2.0), node("Sub", high, low), axis=1)
    unit = np.array([[WIDTH], [HEIGHT]] * 2) if is_normalised else 1
    y = node("Concat", node("Mul", boxes, CELLS[2:] / unit), node("Sigmoid", scores), axis=1)
    y = node("Transpose", y, perm=[0, 2, 1]) if is_transposed else y
    ends = [[helper.make_tensor_value_info(name, 1, shape)] for name, shape in (("x", X.shape), (y, None))]
    graph, opsets = helper.make_graph(nodes, "yolo", *ends, constants), [helper.make_opsetid("", opset)]
    file = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=8))
    helper.set_model_props(file, {"names": repr({at: f"old{at}" for at in range(classes)})})
    onnx.save(file, path)
    return path


def run_onnx(path, x=X):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0][0]


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"opset": 12, "classes": 4 * BINS},
        {"cut": "Slice", "classes": 1},
        {"is_transposed": True, "is_normalised": True},
    ],
)
def test_an_onnx_head_is_decoded_as_its_file_does_and_takes_other_classes(tmp_path, form):
    model = ot.load(path := write_onnx(tmp_path / "a.onnx", **form))
    detector = Yolo.of(model)
    assert len(model.classes) == detector.classes == form.get("classes", 2)
    found = detector.detect([y[0] for y in ot.Session(model.with_outputs(detector.outputs)).run([X])])
    assert len(found) > 3
    np.testing.assert_allclose(found, detector.listed([run_onnx(path)]), atol=1e-5)

    ot.replace_head(model, ["new", "newer", "old0"]).write(changed := tmp_path / "b.onnx")
    onnx.checker.check_model(changed, full_check=True)
    assert [(x.key, x.value) for x in onnx.load(changed).metadata_props] == [
        ("names", "{0: 'new', 1: 'newer', 2: 'old0'}")
    ]
    old, new = (run_onnx(each).T if "is_transposed" in form else run_onnx(each) for each in (path, changed))
    np.testing.assert_allclose(new[[0, 1, 2, 3, 6]], old[:5], atol=1e-5)
    assert new[4:6].max() < 0.02


def test_a_head_that_decodes_otherwise_is_not_taken_for_one(tmp_path):
    assert Yolo.of(ot.load(write_onnx(tmp_path / "a.onnx", shift=-0.5))) is None


def write_tflite(path, cut):
    """Has its channels last throughout, and gives corners in pixels."""
    s, width, count = Sketch(), 4 * BINS + 2, CELLS.shape[1]
    x, flat = s.input(1, HEIGHT, WIDTH, 3), []

    def join(axis, *parts):
        return s.operator("CONCATENATION", parts, options("Concatenation", axis=axis))

    for stride in STRIDES:
        conv = options("Conv2D", strideW=stride, strideH=stride)
        layers = (
            s.operator("CONV_2D", [x, normal(n, stride, stride, 3) / 20, normal(n)], conv)
            for n in (4 * BINS, 2)
        )
        flat.append(s.operator("RESHAPE", [join(3, *layers), ints(1, -1, width)]))
    y, ranges = join(1, *flat), [(0, width - 2), (width - 2, width)]
    if cut == "SPLIT_V":
        inputs = [y, ints(width - 2, 2), np.array(2, np.int32)]
        sides, scores = s.several(cut, inputs, options("SplitV", numSplits=2), ["float32"] * 2)
    elif cut == "SLICE":
        sides, scores = (s.operator(cut, [y, ints(0, 0, a), ints(1, count, b - a)]) for a, b in ranges)
    else:
        sides, scores = (
            s.operator(cut, [y, ints(0, 0, a), ints(1, count, b), ints(1, 1, 1)]) for a, b in ranges
        )
    sides = s.operator("RESHAPE", [sides, ints(1, -1, 4, BINS)])
    shares = s.operator("SOFTMAX", [sides], options("Softmax", beta=1.0))
    means = s.operator(
        "SUM", [s.operator("MUL", [shares, np.arange(BINS, dtype="f")]), ints(3)], options("Reducer")
    )
    reach = s.operator("MUL", [means, CELLS[2:].T * np.array([-1, -1, 1, 1], "f")])
    join(2, s.operator("ADD", [reach, (CELLS[[0, 1, 0, 1]] * CELLS[2]).T]), s.operator("LOGISTIC", [scores]))
    return s.save(path)


@pytest.mark.parametrize("cut", ["STRIDED_SLICE", "SLICE", "SPLIT_V"])
def test_a_tflite_head_takes_other_classes_and_names_them_for_ultralytics(tmp_path, cut):
    def run(path):
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X.transpose(0, 2, 3, 1))
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0]

    path = write_tflite(tmp_path / "a.tflite", cut)
    fields = {"author": "Ultralytics", "task": "detect", "stride": 16, "names": {0: "cat", 1: "dog"}}
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("temp_meta.txt", repr(fields))
    model = ot.load(path)
    assert model.classes == ("cat", "dog")
    ot.replace_head(model, ["dog", "fox", "cat"]).write(changed := tmp_path / "b.tflite")
    np.testing.assert_allclose(run(changed)[:, [0, 1, 2, 3, 6, 4]], run(path), atol=1e-5)
    with zipfile.ZipFile(changed) as archive:
        assert literal_eval(archive.read("temp_meta.txt").decode()) == fields | {
            "names": {0: "dog", 1: "fox", 2: "cat"}
        }


def plain_loss(maps, boxes, class_weights):
    """The published loss, a box and a cell at a time in NumPy, as a function of one image's logits for JAX."""

    def parts(maps):
        sides, logits = (jnp.vstack([y.reshape(-1, y.shape[-1]) for y in maps[at::2]]) for at in (0, 1))
        log_shares = jax.nn.log_softmax(sides.reshape(-1, 4, BINS))
        reach = jnp.exp(log_shares) @ jnp.arange(BINS) * jnp.array([-1, -1, 1, 1])
        return log_shares, (CELLS[[0, 1, 0, 1]].T + reach) * CELLS[2:].T, logits

    def iou(a, b, np=np):
        shared = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(
            -1
        )
        return shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared)

    _, found, logits = map(np.asarray, parts(maps))
    kinds, wanted = boxes[:, 0].astype(int), boxes[:, [2, 1, 4, 3]] * [WIDTH, HEIGHT, WIDTH, HEIGHT]
    points, overlaps, owners = (CELLS[:2] * CELLS[2]).T, iou(wanted[:, None], found), {}
    alignment = (1 + np.exp(-logits.T[kinds])) ** -0.5 * overlaps**6
    for box in range(len(boxes)):
        inside = np.flatnonzero(((points > wanted[box, :2]) & (points < wanted[box, 2:])).all(1))
        for cell in inside[np.argsort(-alignment[box, inside])[:10]]:
            owners[cell] = max(box, owners.get(cell, box), key=lambda each, cell=cell: overlaps[each, cell])
    cells, own = np.array(list(owners.items())).T
    labels, emphasis, weights = np.zeros_like(logits), np.ones_like(logits), np.zeros(len(cells))
    for box, kind in enumerate(kinds):
        mine = cells[own == box]
        labels[mine, kind] = alignment[box, mine] / alignment[box, mine].max() * overlaps[box, mine].max()
        emphasis[mine, kind] = class_weights[kind]
        weights[own == box] = 5 * class_weights[kind] * labels[mine, kind] / labels[mine, kind].sum()
    b = wanted[own]
    distances = (abs(b - np.tile(points[cells], 2)) / CELLS[2:].T[cells]).clip(0, BINS - 1.0001)[..., None]
    below = distances.astype(int)

    def loss(maps):
        log_shares, found, logits = parts(maps)
        a = found[cells]
        span = jnp.maximum(a[:, 2:], b[:, 2:]) - jnp.minimum(a[:, :2], b[:, :2])
        apart = (((a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]) / 2) ** 2).sum(1) / (span**2).sum(1)
        v = (
            4
            / np.pi**2
            * jnp.subtract(*(jnp.arctan((x[:, 2] - x[:, 0]) / (x[:, 3] - x[:, 1])) for x in (a, b))) ** 2
        )
        ciou = 1 - iou(a, b, jnp) + apart + v * jax.lax.stop_gradient(v / (1 - iou(a, b, jnp) + v))
        low, high = (jnp.take_along_axis(log_shares[cells], below + at, 2) for at in (0, 1))
        dfl = -((below + 1 - distances) * low + (distances - below) * high).mean((1, 2))
        bce = -labels * jax.nn.log_sigmoid(logits) - (1 - labels) * jax.nn.log_sigmoid(-logits)
        return (weights @ (7.5 * ciou + 1.5 * dfl) + 0.5 * (bce * emphasis).sum()) / (5 * len(boxes))

    return loss


def test_the_loss_and_its_gradient_agree_with_a_plain_version():
    random, b = np.random.default_rng(0), ot.Builder()
    shapes = [(1, HEIGHT // s, WIDTH // s, units) for s in STRIDES for units in (4 * BINS, 2)]
    maps, x = [random.standard_normal(shape, np.float32) for shape in shapes], b.input([1, 1, 1, 1])
    model = b.finish([x + b.weight(y, f"map{at}") for at, y in enumerate(maps)])
    boxes = np.array([[0, 0.05, 0.02, 0.95, 0.7], [1, 0.3, 0.4, 0.9, 0.98], [-1, 0, 0, 0, 0]], np.float32)
    weights, names = np.array([0.5, 2]), [f"map{at}" for at in range(4)]
    trainer = ot.Trainer(
        model,
        loss=TaskAligned(weights, 3, False),
        optimizer=ot.optimizers.SGD(1.0),
        batch_size=1,
        trainable=names,
    )
    data = np.zeros((1, 1, 1, 1), np.float32), boxes[None]
    loss, gradients = jax.jit(jax.value_and_grad(plain_loss(maps, boxes[:2], weights)))(maps)
    assert trainer.evaluate(*data)["loss"] == pytest.approx(float(loss), rel=1e-4)
    trainer.fit(*data, progress=False)
    for name, before, gradient in zip(names, maps, gradients, strict=True):
        np.testing.assert_allclose(before - trainer.weights[name], gradient, atol=1e-4)


def test_finetune_teaches_new_classes_that_onnx_runtime_then_finds(tmp_path):
    random, samples = np.random.default_rng(0), []
    (data := tmp_path / "data").mkdir()
    (data / "classes.txt").write_text("red\ngreen\nblue")
    for at in range(80):
        pixels, kind, size = np.zeros((HEIGHT, WIDTH, 3), np.uint8), at % 3, random.integers(12, 20, 2)
        top, left = low = random.integers(0, (HEIGHT, WIDTH) - size)
        pixels[top : top + size[0], left : left + size[1], kind] = 255
        samples.append((pixels, [kind, *np.hstack([low, low + size]) / (HEIGHT, WIDTH, HEIGHT, WIDTH)]))
        if at < 60:
            Image.fromarray(pixels).save(data / f"{at}.png")
            y, x, height, width = np.hstack([low + size / 2, size]) / (HEIGHT, WIDTH, HEIGHT, WIDTH)
            (data / f"{at}.txt").write_text(f"{kind} {x} {y} {width} {height}" * (at > 2))
    path, tuned = write_onnx(tmp_path / "a.onnx"), tmp_path / "tuned.onnx"
    ot.finetune(path, data, new_head=True, export=tuned, learning_rate=0.01, epochs=8, progress=False)

    model = ot.load(tuned)
    assert model.classes == ("red", "green", "blue")
    detector, score = Yolo.of(model), AveragePrecision()
    for pixels, box in samples[60:]:
        y = run_onnx(tuned, pixels.transpose(2, 0, 1)[None] / np.float32(255))
        score.add([detector.listed([y])], np.array([[box]]))
    assert score.result()["AP50"] > 0.7
    _, row, *_ = ot.predict(tuned, data / "4.png", top=1, progress=False).rows()
    assert row[1] == "green"
    np.testing.assert_allclose(
        row[3:], (np.array(samples[4][1][1:]) * (HEIGHT, WIDTH, HEIGHT, WIDTH))[[1, 0, 3, 2]], atol=5
    )
