"""If, Loop, Scan and functions, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onert_train as ot
from tests.formats.onnx.files import assert_runs_like_stock, assert_trains, graph, node, normal, save, trainer

X = normal(1, 4)
LOOP_INPUTS = {"i": np.array(0), "on": np.array(True), "v": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def branching():
    """Each branch reads outer values, and has a weight of its own under the same name."""
    then, otherwise = (
        graph([node("MatMul", "h w", "m"), node(kind, "m", "out")], {}, "out", w=normal(4, 2))
        for kind in ("Tanh", "Sigmoid")
    )
    nodes = [
        node("MatMul", "x k", "h"),
        node("ReduceSum", "x", "total", keepdims=0),
        node("Less", "total zero", "negative"),
        node("If", "negative", "y", then_branch=then, else_branch=otherwise),
    ]
    return graph(nodes, {"x": X}, "y", k=normal(4, 4) / 2, zero=np.float32(0))


def test_if(path):
    save(path, branching())
    for x in (X, -X):
        assert_runs_like_stock(path, x)


def test_weights_of_one_name_in_two_branches_are_two_weights(path):
    training = trainer(save(path, branching()))
    before = {name: weight.copy() for name, weight in training.weights.items()}
    training.step(np.concatenate([X, -X]), normal(2, 2))
    assert {name for name in before if (training.weights[name] != before[name]).any()} == {"k", "w", "w_1"}
    training.export(path, overwrite_source=True)
    np.testing.assert_allclose(ot.Session(ot.load(path)).run([X])[0], training.predict(X), rtol=1e-5)
    assert_runs_like_stock(path, -X)


def recurrence(*conditions):
    nodes = [node("MatMul", "v w", "m"), node("Add", "m x", "s"), node("Tanh", "s", "next"), *conditions]
    return graph(
        [*nodes, node("Neg", "next", "row")], LOOP_INPUTS, {"still": bool, "next": None, "row": None}
    )


@pytest.mark.parametrize("output", ["last", "rows"])
def test_a_counted_loop_trains_but_not_its_initial_state(path, output):
    loop = node("Loop", "trips - start", "last rows", body=recurrence(node("Identity", "on", "still")))
    nodes = [loop, node("Flatten", output, "y", axis=0)]
    save(path, graph(nodes, {"x": X}, "y", trips=3, start=normal(1, 4), w=normal(4, 4) / 2))
    assert_runs_like_stock(path, X)
    assert_trains(path, X, normal(1, 4 if output == "last" else 12), "w")


@pytest.mark.parametrize("limit", ["n", "-"])
def test_a_loop_that_the_inputs_end(path, limit):
    loop = node("Loop", f"{limit} yes x", "last rows", body=recurrence(node("Less", "i stop", "still")))
    inputs = {"x": X, "n": np.array(0), "stop": np.array(0)}
    save(path, graph([loop, node("Relu", "rows", "y")], inputs, "last y", yes=True, w=normal(4, 4)))
    for n, stop in ((1, 5), (9, 2)):
        assert_runs_like_stock(path, X, np.array(n), np.array(stop))


def scanning(**attributes):
    nodes = [node("MatMul", "v w", "m"), node("Add", "m step", "next"), node("Tanh", "next", "row")]
    body = graph(nodes, {"v": None, "step": None}, "next row")
    return node("Scan", "start x", "last y", body=body, num_scan_inputs=1, **attributes)


@pytest.mark.parametrize("backwards", [0, 1])
def test_scan(path, backwards):
    scan = scanning(scan_input_axes=[-2], scan_input_directions=[backwards], scan_output_axes=[1])
    x = normal(1, 3, 4)
    save(path, graph([scan], {"x": x}, "y", start=normal(1, 4), w=normal(4, 4) / 2))
    assert_runs_like_stock(path, x)
    assert_trains(path, x, normal(1, 3, 4), "w")


def function(name, nodes, inputs, **more):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), ["out"], nodes, opsets, **more)


def test_functions_are_inlined_with_their_attributes(path):
    leaky = node("LeakyRelu", "g", "out")
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=1))
    defaults = [helper.make_attribute("slope", 0.3)]
    layer = function("Layer", [node("Gemm", "a k c", "g"), leaky], "a k c", attribute_protos=defaults)
    nodes = [
        node("Layer", "x w b", "h", domain="local", slope=0.7),
        node("Layer", "h v", "y", domain="local"),
    ]
    main = graph(nodes, {"x": X}, "y", w=normal(4, 8), b=normal(8), v=normal(8, 8))
    assert_runs_like_stock(save(path, main, functions=[layer]), X)
    assert_trains(path, X, normal(1, 8), "wbv")


def test_a_function_that_calls_itself_is_an_obstacle(path):
    again = function("Again", [node("Again", "a", "out", domain="local")], "a")
    save(path, graph([node("Again", "x", "y", domain="local")], {"x": X}, "y"), functions=[again])
    with pytest.raises(ot.Error, match="calls itself"):
        ot.Session(ot.load(path)).run([X])
