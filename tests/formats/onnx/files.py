"""Writes small .onnx files with the onnx package, and runs them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onert_train as ot

_RNG = np.random.default_rng(0)


def reseed():
    _RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return _RNG.standard_normal(shape).astype(np.float32)


def node(kind, inputs, outputs, **attributes):
    """Names are separated by spaces, and "-" is an absent one."""
    inputs, outputs = ([name.strip("-") for name in side.split()] for side in (inputs, outputs))
    return helper.make_node(kind, inputs, outputs, **attributes)


def declared(name, like):
    """`like` is an array, the shape of a float tensor, or an element type."""
    if isinstance(like, type):
        like = np.dtype(like), None
    elif isinstance(like, np.ndarray):
        like = like.dtype, like.shape
    else:
        like = np.dtype(np.float32), like
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like[0]), like[1])


def graph(nodes, inputs, outputs, **constants):
    """`outputs` may be the names of float tensors."""
    outputs = dict.fromkeys(outputs.split()) if isinstance(outputs, str) else outputs
    sides = ([declared(*each) for each in side.items()] for side in (inputs, outputs))
    tensors = [
        each if isinstance(each, onnx.TensorProto) else numpy_helper.from_array(np.asarray(each), name)
        for name, each in constants.items()
    ]
    return helper.make_graph(nodes, "graph", *sides, tensors)


def save(path, main, opset=18, ir_version=9, functions=(), **storage):
    opsets = [
        helper.make_opsetid("", opset),
        *(helper.make_opsetid(x, 1) for x in ("local", "com.microsoft")),
    ]
    model = helper.make_model(main, opset_imports=opsets, ir_version=ir_version, functions=functions)
    onnx.save(model, path, **storage)
    return path


def stock(path, xs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or sums saturate without VNNI.
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), xs, strict=True)})


def assert_same(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5)


def assert_runs_like_stock(path, *xs):
    assert_same(ot.Session(ot.load(path)).run(list(xs)), stock(path, xs))


def trainer(path, batch_size=2, **arguments):
    optimizer = ot.optimizers.SGD(0.1)
    return ot.Trainer(ot.load(path), loss="mse", optimizer=optimizer, batch_size=batch_size, **arguments)


def assert_trains(path, x, y, weights):
    """These weights train, by gradients that give the slope of ONNX Runtime's loss, and the export has them."""
    training = trainer(path, len(x))
    gradients = training.gradients(x, y)
    assert set(gradients) == set(weights)
    source, moved = ot.load(path).source, path.with_name("moved.onnx")
    for name, gradient in gradients.items():
        step, losses = 1e-2 * gradient / np.linalg.norm(gradient), []
        for sign in (1, -1):
            source.export({name: training.weights[name] + sign * step}, moved)
            losses.append(np.mean(np.square(stock(moved, [x])[0] - y, dtype=np.float64)))
        np.testing.assert_allclose(
            (losses[0] - losses[1]) / 2, np.vdot(gradient, step), rtol=2e-2, err_msg=name
        )
    training.step(x, y)
    training.export(moved)
    assert_same([training.predict(x)], stock(moved, [x]))


def dense():
    nodes = [node("Gemm", "x w b", "h"), node("Tanh", "h", "t"), node("MatMul", "t v", "y")]
    return graph(
        nodes, {"x": ["batch", 4]}, {"y": ["batch", 2]}, w=normal(4, 300), b=normal(300), v=normal(300, 2)
    )
