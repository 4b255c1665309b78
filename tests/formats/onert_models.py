"""Models that onert can train, shaped to stress the order of its checkpoints."""

import numpy as np

from tests.formats.tflite_files import Sketch, ints, normal, options

WIDTH = 4


def tangle(layers, seed=0, shares=True, inputs=1):
    """Dense layers with unused tensors between them and, with `shares`, reshapes that share three constants."""
    s, random = Sketch(), np.random.default_rng(seed)
    shapes = [s.constant(ints(*shape), name=f"shape{shape}") for shape in ((1, 2, 2), (1, 4, 1), (1, 1, 4))]
    x = s.input(1, WIDTH)
    for _ in range(1, inputs):
        x = s.operator("ADD", [x, s.input(1, WIDTH)], options("Add"), shape=(1, WIDTH))
    flat = s.constant(ints(1, WIDTH), name="flat")
    for layer in range(layers):
        if shares and random.random() < 0.5:
            shape = int(random.choice(shapes))
            wanted = s.model.buffers[s.graph.tensors[shape].buffer].data.view(np.int32).tolist()
            x = s.operator("RESHAPE", [x, shape], shape=wanted)
            x = s.operator("RESHAPE", [x, flat], shape=(1, WIDTH))
        if random.random() < 0.2:
            s.tensor((1,))
        kernel = np.eye(WIDTH, dtype=np.float32) + normal(WIDTH, WIDTH, seed=layer) / 20
        weights = [s.constant(kernel, name=f"kernel{layer}"), -1]
        if random.random() < 0.8:
            weights[1] = s.constant(normal(WIDTH, seed=layer) / 20, name=f"bias{layer}")
        x = s.operator("FULLY_CONNECTED", [x, *weights], options("FullyConnected"), shape=(1, WIDTH))
    s.operator("SOFTMAX", [x], options("Softmax", beta=1.0), shape=(1, WIDTH))
    return s


def batch(inputs=1):
    """The inputs, and last the one-hot labels."""
    return [*(normal(2, WIDTH, seed=at) for at in range(inputs)), np.eye(WIDTH, dtype=np.float32)[[0, 2]]]
