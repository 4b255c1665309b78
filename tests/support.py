"""Helpers that several test modules share."""

import numpy as np

import onert_train as ot
from onert_train.backends.memory import Variables
from onert_train.compiler.target import Target
from onert_train.runtime.executor_factory import ExecutorFactory


def run_graph(graph, arrays, backends=("native",), threads=1, variables=None):
    """Compiles any graph, runs it once and returns its outputs. `variables` are updated in place."""
    store = Variables(variables or {})
    executor = ExecutorFactory(Target.parse(backends, threads=threads), store).inference(graph)
    outputs = executor.run([np.asarray(array, order="C") for array in arrays], 1)
    store.update_host(store.host)
    return [out.reshape(type.shape) for out, type in zip(outputs, graph.types(graph.outputs), strict=True)]


def small_classifier(seed=0, activation="softmax", batch=1):
    b = ot.Builder(seed)
    x = b.conv2d(b.input([batch, 6, 6, 2], name="image"), 4, 3, activation="relu", name="conv")
    x = b.dense(b.flatten(b.max_pool(x)), 8, activation="relu", name="hidden")
    return b.finish(b.dense(x, 3, activation=activation, name="head"))


def classifier_data(samples, seed=0):
    """Images whose class is the brightest of three bands."""
    random = np.random.default_rng(seed)
    x, y = random.random((samples, 6, 6, 2), np.float32), random.integers(0, 3, samples)
    for image, label in zip(x, y, strict=True):
        image[2 * label : 2 * label + 2] += 0.5
    return x, y


def classifier_trainer(model=None, **options):
    defaults = {
        "loss": "sparse_categorical_crossentropy",
        "optimizer": ot.optimizers.Adam(0.01),
        "batch_size": 8,
    }
    return ot.Trainer(model or small_classifier(), **defaults | options)


def assert_close(got, wanted, tolerance=1e-4):
    """Compares dictionaries of arrays, relative to the largest element of any."""
    assert got.keys() == wanted.keys()
    scale = max(np.abs(array).max() for array in wanted.values())
    for name in wanted:
        np.testing.assert_allclose(
            got[name], wanted[name], rtol=tolerance, atol=tolerance * scale, err_msg=name
        )


def assert_identical(got, wanted):
    assert {name: a.tobytes() for name, a in got.items()} == {name: a.tobytes() for name, a in wanted.items()}
