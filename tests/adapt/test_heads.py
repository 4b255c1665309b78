"""Changing the head of .tflite, .circle and built models, held against LiteRT."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from tests.formats.test_quantized_tflite import SCHEMES, Quantizer, parameters
from tests.formats.test_signatures import two_signatures
from tests.formats.tflite_files import Sketch, ints, normal, options, parse, run_litert, small_network

X = np.clip(normal(6, 4), -2, 2)


def tuned(model, x, y):
    """A trainer that has taught the new weights something."""
    loss, optimizer = "sparse_categorical_crossentropy", ot.optimizers.Adam(0.05)
    trainer = ot.Trainer(
        model, loss=loss, optimizer=optimizer, batch_size=len(y), trainable=model.added, threads=1
    )
    losses = [trainer.step(x, np.array(y)) for _ in range(4)]
    assert losses[-1] < losses[0]
    return trainer


def run(model, *inputs):
    return ot.Session(model).run(list(inputs))[0]


def stored(model, name):
    return next(x for x in model.graph.operands if x.name == name and x.data is not None)


def built(units=3, **layer):
    net = ot.Builder()
    return net.finish(net.dense(net.dense(net.input([1, 4]), 5, name="body"), units, name="old", **layer))


def quantized(path, scheme, units=3, activation="SOFTMAX"):
    """Takes and gives floats."""
    s = Quantizer(scheme)
    x = s.input(1, 4)
    x = s.operator("QUANTIZE", [x], shape=(1, 4), **s.range(-2, 2.1)) if s.is_integer else x
    weights = s.weights("old", x, normal(units, 4) / 2, axis=0 if scheme != "old dynamic" else None)
    x = s.operator(
        "FULLY_CONNECTED", [x, *weights], options("FullyConnected"), shape=(1, units), **s.range(-5, 6)
    )
    chosen = options("Softmax", beta=1.0) if activation == "SOFTMAX" else None
    x = s.operator(activation, [x], chosen, shape=(1, units), **s.range(0, 1))
    if s.is_integer:
        s.operator("DEQUANTIZE", [x], shape=(1, units))
    return s.save(path)


def assert_litert_agrees(trainer, path, x, tolerance=1e-5):
    trainer.export(path, overwrite_source=True)
    (theirs,) = run_litert(path, [x[:1]])
    np.testing.assert_allclose(theirs, trainer.predict(x)[:1], atol=tolerance, strict=True)
    graph = parse(path).subgraphs[0]
    assert tuple(graph.tensors[graph.outputs[0]].shape) == theirs.shape


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fresh_head_has_the_scheme_of_the_old_one(scheme, tmp_path):
    old = ot.load(quantized(tmp_path / "old.tflite", scheme))
    new = ot.replace_head(old, list("abcde"))
    assert [stored(new, x).data.dtype for x in new.added] == [
        stored(old, x).data.dtype for x in ("old", "old/bias")
    ]
    assert_litert_agrees(tuned(new, X, [0, 1, 2, 3, 4, 4]), tmp_path / "new.tflite", X, 0.02)
    assert ot.load(tmp_path / "new.tflite").classes == tuple("abcde")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_added_classes_leave_the_old_ones_alone(scheme, tmp_path):
    old = ot.load(quantized(tmp_path / "old.tflite", scheme))
    new = ot.add_classes(old, ["x", "y"])
    assert new.classes == ("0", "1", "2", "x", "y")
    for before, after in zip(("old", "old/bias"), new.added, strict=True):
        np.testing.assert_array_equal(stored(new, after).data[:3], stored(old, before).data, strict=True)
        np.testing.assert_allclose(stored(new, after).real[:3], stored(old, before).real, rtol=1e-6)
    np.testing.assert_array_equal(run(new, X).argmax(1), run(old, X).argmax(1))
    assert_litert_agrees(tuned(new, X, [3, 4] * 3), tmp_path / "new.tflite", X, 0.02)


@pytest.mark.parametrize("scheme", ["float16", "int8"])
def test_one_sigmoid_becomes_a_softmax(scheme, tmp_path):
    old = ot.load(quantized(tmp_path / "old.tflite", scheme, 1, "LOGISTIC"))
    assert_litert_agrees(tuned(ot.replace_head(old, 3), X, [0, 1, 2] * 2), tmp_path / "new.tflite", X, 0.02)
    np.testing.assert_allclose(run(ot.replace_head(old, 2), X).sum(1), 1, atol=0.01)
    assert ot.replace_head(old, 1).layers == old.layers
    wider = ot.add_classes(old.with_classes(["cat"]), ["dog"])
    assert wider.classes == ("not cat", "cat", "dog")
    scores = run(wider, X)
    np.testing.assert_allclose(scores[:, 1] / scores[:, :2].sum(1), run(old, X)[:, 0], atol=0.01)


@pytest.mark.parametrize("is_packed", [False, True])
def test_shapes_follow_a_convolution_through_pooling_and_reshapes(is_packed, tmp_path):
    s, conv = Sketch(), options("Conv2D", strideW=1, strideH=1)
    zeros, x = s.constant(np.zeros(3, "float32"), name="zeros"), s.open_input(-1, 2, 2, 3)
    for seed in (0, 1):
        x = s.operator("CONV_2D", [x, normal(3, 1, 1, 3, seed=seed), zeros], conv, shape=(1, 2, 2, 3))
    x = s.operator("MEAN", [x, ints(1, 2)], options("Reducer", keepDims=True), shape=(1, 1, 1, 3))
    sizes = ints(-1, 3)
    if is_packed:
        shape = s.operator("SHAPE", [x], options("Shape", outType=2), dtype="int32", shape=[4])
        first = options("StridedSlice", shrinkAxisMask=1)
        batch = s.operator("STRIDED_SLICE", [shape, ints(0), ints(1), ints(1)], first, dtype="int32")
        pack = options("Pack", valuesCount=2)
        sizes = s.operator("PACK", [batch, np.array(3, "int32")], pack, dtype="int32", shape=[2])
    s.operator(
        "RESHAPE", [x, sizes], options("Reshape", newShape=[-1, 3]), shape=(1, 3), shapeSignature=[-1, 3]
    )
    new = ot.replace_head(ot.load(s.save(tmp_path / "old.tflite"), shapes=[[3, 2, 2, 3]]), 5)
    assert new.graph.types(new.graph.outputs)[0].shape == (3, 5)
    assert_litert_agrees(tuned(new, x := normal(3, 2, 2, 3), [0, 3, 4]), path := tmp_path / "new.tflite", x)
    graph = parse(path).subgraphs[0]
    assert list(graph.tensors[graph.outputs[0]].shapeSignature) == [-1, 5]
    assert list(graph.operators[-1].builtinOptions.newShape) == [-1, 5]
    assert not stored(ot.load(path), "zeros").data.any()


@pytest.mark.parametrize("scheme", ["float32", "int8"])
def test_a_product_with_a_separate_bias_that_is_the_output(scheme, tmp_path):
    s = Quantizer(scheme)
    kernel, bias = normal(4, 3) / 2, normal(3) / 2
    weights = [
        s.constant(np.rint(x * 50).astype("int8"), quantization=parameters(1 / 50)) if s.is_integer else x
        for x in (kernel, bias)
    ]
    x = s.input(1, 4)
    x = s.operator("QUANTIZE", [x], shape=(1, 4), **s.range(-2, 2.1)) if s.is_integer else x
    x = s.operator("BATCH_MATMUL", [x, weights[0]], options("BatchMatMul"), shape=(1, 3), **s.range(-5, 6))
    x = s.operator("ADD", [x, weights[1]], options("Add"), shape=(1, 3), **s.range(-6, 7))
    if s.is_integer:
        s.operator("DEQUANTIZE", [x], shape=(1, 3))
    old = ot.load(s.save(tmp_path / "old.tflite"))
    np.testing.assert_allclose(run(ot.add_classes(old, 1), X)[:, :3], run(old, X), atol=1e-5)
    new = ot.replace_head(old, 2)
    assert len(new.added) == 2
    assert_litert_agrees(tuned(new, X, [0, 1] * 3), tmp_path / "new.tflite", X, 0.2 if s.is_integer else 1e-5)


def test_an_absent_bias_is_added_and_old_labels_go(tmp_path):
    model = ot.load(small_network().save(path := tmp_path / "old.tflite")).with_classes(["a", "b", "c"])
    model.with_preprocessing({"scale": 2}).write(
        path, metadata={"TFLITE_METADATA": b"stale", "other": b"kept"}
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "a\nb\nc\n")
    with pytest.warns(UserWarning, match="cannot be read"):
        new = ot.replace_head(ot.load(path), 2)
    assert (new.classes, new.preprocessing, new.added) == ((), {"scale": 2}, ("head/kernel", "head/bias"))
    with pytest.warns(UserWarning, match="no longer true"):
        assert_litert_agrees(tuned(new, x := normal(2, 4, 4, 1), [0, 1]), path, x)
    assert not zipfile.is_zipfile(path)
    assert [entry.name for entry in parse(path).metadata] == [b"other", b"onert_train.notes"]


def test_only_the_chosen_signature_changes(tmp_path):
    path, x = two_signatures(tmp_path / "old.tflite"), normal(1, 3)
    old = ot.load(path, signature="long")
    for new in (ot.replace_head(old, 4), ot.add_head(old, 4)):
        trainer = tuned(new, x, [3])
        trainer.export(tmp_path / "new.tflite")
        runner = Interpreter(str(tmp_path / "new.tflite")).get_signature_runner
        (long,), (short,) = (runner(name)(x=x).values() for name in (new.file.signature, "short"))
        np.testing.assert_allclose(long, trainer.predict(x), atol=1e-5)
        np.testing.assert_allclose(short, run(ot.load(path), x), atol=1e-5)


def test_a_built_model_changes_again_and_again(tmp_path):
    old = built(activation="softmax")
    new = ot.add_classes(ot.add_classes(ot.replace_head(old, ["a", "3"]), ["c"]), 1)
    assert (new.classes, new.added) == (("a", "3", "c", "4"), ("head/kernel", "head/bias"))
    np.testing.assert_array_equal(stored(new, "body/kernel").data, stored(old, "body/kernel").data)
    first, same, other = (run(ot.replace_head(old, 2, seed=seed), X) for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).any()
    logits = ot.replace_head(old.with_outputs(["op:1"]), 2, seed=1)
    np.testing.assert_allclose(
        np.exp(z := run(logits, X)) / np.exp(z).sum(1, keepdims=True), first, atol=1e-6
    )
    tuned(new, X, [3] * 6).export(tmp_path / "new.circle")
    assert ot.load(tmp_path / "new.circle").classes == new.classes


@pytest.mark.parametrize("pooling", [{}, {"pool": "first"}, {"mask": "mask"}])
def test_a_head_is_added_to_a_sequence(pooling, tmp_path):
    net = ot.Builder()
    x, _ = net.input([1, 3, 4]), net.input([1, 3], "int32", "mask")
    old = net.finish(net.dense(x, 5, activation="relu"))
    inputs = [normal(2, 3, 4), np.array([[1, 1, 0], [0, 0, 0]], "int32")]
    new, features = ot.add_head(old, ["a", "b"], **pooling), run(old, *inputs)
    weights = (
        [[[1, 0, 0]] * 2, [[0.5, 0.5, 0], [0, 0, 0]]]["mask" in pooling] if pooling else np.ones((2, 3)) / 3
    )
    expected = np.einsum("bl,blc,kc->bk", weights, features, stored(new, new.added[0]).data)
    np.testing.assert_allclose(run(new, *inputs), expected, atol=1e-5)
    trainer = tuned(new, inputs, [0, 1])
    trainer.export(tmp_path / "new.tflite")
    (theirs,) = run_litert(tmp_path / "new.tflite", [x[:1] for x in inputs])
    np.testing.assert_allclose(theirs, trainer.predict(inputs)[:1], atol=1e-5)


def test_a_head_is_added_to_a_feature_map_inside_a_model(tmp_path):
    new = ot.add_head(ot.load(small_network().save(tmp_path / "old.tflite")), 4, output="conv")
    assert [layer.kind for layer in new.layers] == ["CONV_2D", "MEAN", "FULLY_CONNECTED"]
    assert_litert_agrees(tuned(new, x := normal(2, 4, 4, 1), [0, 3]), tmp_path / "new.tflite", x)


def test_a_head_on_integers_is_float(tmp_path):
    new = ot.add_head(ot.load(quantized(tmp_path / "old.tflite", "int8")), 2, output="op:1")
    assert_litert_agrees(tuned(new, X, [0, 1] * 3), tmp_path / "new.tflite", X, 0.05)


def ending_in(tail):
    net = ot.Builder()
    x = net.input([1, 4])
    return net.finish(tail(net, x, net.dense(x, 4)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: ot.replace_head(built(activation="relu"), 2), "activation function.*ot.add_head"),
        (lambda: ot.replace_head(ending_in(lambda net, x, y: x + y), 2), "mixes"),
        (lambda: ot.replace_head(ending_in(lambda net, x, y: net.relu(x)), 2), "no dense layer"),
        (
            lambda: ot.replace_head(ending_in(lambda net, x, y: y * net.weight(normal(4))), 2),
            "for each class",
        ),
        (
            lambda: ot.replace_head(ending_in(lambda net, x, y: y.reshape((1, 2, 2))), 2),
            "no axis of their own",
        ),
        (
            lambda: ot.replace_head(ending_in(lambda net, x, y: net.concat([y, y])), 2),
            "behind its last layer",
        ),
        (lambda: ot.replace_head(ending_in(lambda net, x, y: [y, net.relu(x)]), 2), "`output`"),
        (lambda: ot.replace_head(built(activation="softmax"), 1), "at least two"),
        (lambda: ot.replace_head(built(), 0), "at least 1"),
        (lambda: ot.replace_head(built(), 2.0), "at least 1"),
        (lambda: ot.replace_head(built(), 2**40), "elements"),
        (lambda: ot.replace_head(built(), "cat"), "list of strings"),
        (lambda: ot.replace_head(built(), 2, seed=None), "seed"),
        (lambda: ot.replace_head("model.tflite", 2), "ot.load"),
        (lambda: ot.add_classes(built(), ["1"]), "already"),
        (lambda: ot.add_classes(built(1), 1), "no classes to keep"),
        (lambda: ot.add_head(built(), 2, pool="max"), "'mean' or 'first'"),
        (lambda: ot.add_head(built(), 2, pool="first"), "needs a sequence"),
        (lambda: ot.add_head(built(), 2, mask="mask"), "no input 'mask'"),
        (lambda: ot.add_head(built(), 2, mask="input"), "does not mark"),
    ],
)
def test_refusals_name_their_cause(change, cause):
    with pytest.raises(ot.Error, match=cause):
        change()
