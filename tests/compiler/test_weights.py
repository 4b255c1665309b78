"""Each model marks its constants as it makes them, and the verdicts must agree. Names say nothing."""

import numpy as np
import pytest
from scipy import fft, linalg, signal

from onert_train.compiler.training.weights import find_weights
from onert_train.ir import FLOAT32, INT32, Storage, TensorType
from onert_train.ir.quantization import Quantization
from onert_train.ops.comparison import Less, Select
from onert_train.ops.convolution import Conv2D
from onert_train.ops.elementwise import BiasAdd, Exp
from onert_train.ops.indexing import ArgMax, Gather
from onert_train.ops.maths import Floor, Round, Sin
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat
from onert_train.ops.quantization import dequantize
from onert_train.ops.value import Tracer
from onert_train.ops.window import Window


class Net:
    def __init__(self, storage="float32", seed=0):
        self.tracer, self.storage, self.random, self.learned = (
            Tracer(),
            storage,
            np.random.default_rng(seed),
            set(),
        )

    def input(self, *shape, dtype=FLOAT32):
        return self.tracer.declare(Storage.INPUT, TensorType(dtype, shape))

    def fixed(self, values, is_learned=False):
        values, name = np.array(values, np.float32), f"c{len(self.tracer.operands)}"
        self.learned.update([name] if is_learned else [])
        if self.storage == "float32" or values.size < 32:
            return self.tracer.constant(values, name)
        if self.storage == "float16":
            return dequantize(self.tracer.constant(values.astype(np.float16), name))
        scale = np.array(max(abs(values).max(), 1e-9) / 127, FLOAT32)
        own = Quantization(np.dtype(np.int8), scale, np.zeros((), FLOAT32))
        return dequantize(self.tracer.constant(own.stored(values), name), own)

    def given(self, values):
        return self.fixed(values, is_learned=True)

    def weight(self, *shape):
        return self.given(self.random.normal(0, 0.3, shape))

    def dense(self, x, units):
        return times(x, self.weight(x.shape[-1], units)).apply(BiasAdd(), self.weight(units))

    def hidden(self, *shape):
        return self.dense(self.input(*shape[:-1], 5), shape[-1]).tanh()

    def attention(self, x, on_scores=lambda scores: scores):
        scores = self.dense(x, 4).apply(MatMul(False, True), self.dense(x, 4)) * 0.5
        return self.dense(times(on_scores(scores).softmax(), x), 3)

    def weights(self, output):
        return find_weights(self.tracer.finish([output.index]))

    def assert_judged(self, output):
        assert {x.name for x in self.weights(output) if not x.frozen_because} == self.learned


def times(x, kernel):
    return x.apply(MatMul(), kernel)


def rms(x):
    return x / ((x * x).mean(-1, keepdims=True) + 1e-6).sqrt()


def waves(length, width):
    angles = np.arange(length)[:, None] * 1e-4 ** np.linspace(0, 1, width // 2, endpoint=False)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width)


def triangles(bins, bands):
    edges = np.geomspace(1, bins, bands + 2)
    return np.stack(
        [np.interp(np.arange(bins), edges[n : n + 3], [0, 1 / (n + 1), 0]) for n in range(bands)], 1
    )


def fourier(size, window):
    basis = fft.rfft(np.diag(signal.get_window(window, size)))
    return np.concatenate([basis.real, basis.imag], 1)


RANDOM = np.random.default_rng(1)
STORAGES = pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
DISTANCES = abs(np.arange(12)[:, None] - np.arange(12))
CELLS = np.indices((6, 6)).reshape(2, 36).T

FIXED_KERNELS = {
    "hann": fourier(400, "hann"),
    "blackman": fourier(64, "blackman"),
    "kaiser": fourier(128, ("kaiser", 8)),
    "cosines": fft.dct(np.eye(40), norm="ortho")[:, :13],
    "low pass": signal.firwin(63, 0.4)[:, None],
    "triangles": triangles(257, 40),
    "permutation": np.eye(16)[RANDOM.permutation(16)],
    "neighbours": (DISTANCES <= 1) / (DISTANCES <= 1).sum(0),
    "hadamard": linalg.hadamard(16) / 4,
    "running sum": np.tri(8),
    "blur": [[1 / 3], [0.5], [1 / 6]],
    "deviations": np.diag(1 / np.array([0.229, 0.224, 0.225])),
    "average": np.full((9, 1), 1 / 9),
    "grey": [[0.299], [0.587], [0.114]],
}
LEARNED_KERNELS = {
    "identity": np.eye(8),
    "ones": np.ones((8, 4)),
    "binary": RANDOM.choice([-1, 1], (32, 16)),
    "ternary": RANDOM.choice([-1, 0, 0, 1], (32, 16)),
    "pruned": RANDOM.normal(size=(64, 32)) * (RANDOM.random((64, 32)) < 0.05),
    "not negative": np.maximum(RANDOM.normal(-0.3, 1, (32, 16)), 0),
    "low rank": RANDOM.normal(size=(32, 1)) * RANDOM.normal(size=16),
    "smooth": RANDOM.normal(size=(200, 8)).cumsum(0),
    "tuned filters": fourier(64, "hann") + RANDOM.normal(0, 0.03, (64, 66)),
    "dead units": RANDOM.normal(size=(32, 16)) * 10.0 ** RANDOM.integers(-30, 1, 16),
}


@STORAGES
@pytest.mark.parametrize("name", [*FIXED_KERNELS, *LEARNED_KERNELS])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_kernels(name, storage, is_transposed):
    net, values = Net(storage), np.array((FIXED_KERNELS | LEARNED_KERNELS)[name])
    kernel = net.fixed(values.T if is_transposed else values, is_learned=name in LEARNED_KERNELS)
    net.assert_judged(
        net.dense(abs(net.input(1, len(values)).apply(MatMul(False, is_transposed), kernel)), 2)
    )


@pytest.mark.parametrize(
    "taps",
    [np.outer([1, 2, 1], [1, 2, 1]), np.outer([1, 2, 1], [1, 0, -1]), np.outer([1, 3, 3, 1], [1, 3, 3, 1])],
)
def test_a_blur_or_an_edge_detector_between_layers_stays(taps):
    net, kernel = Net(), np.einsum("oi,hw->ohwi", np.eye(2), taps / 16)
    net.assert_judged(
        net.dense(net.hidden(1, 6, 6, 2).apply(Conv2D(Window(taps.shape)), net.fixed(kernel)), 2)
    )


FIXED_TABLES = {
    "waves": waves(50, 32),
    "short waves": waves(3, 6).round(2),
    "slopes": 0.3 ** np.arange(1, 5)[None],
    "scaled waves": 0.1 * waves(36, 8),
    "waves of a grid": np.concatenate([waves(6, 8)[axis] for axis in CELLS.T], 1),
    "cosines of a grid": np.concatenate([waves(6, 8)[axis, 1::2] for axis in CELLS.T], 1),
    "coordinates": CELLS / 5 - 0.3,
    "distances": -0.37 * DISTANCES,
    "decay": 0.9**DISTANCES,
    "window mask": np.where(DISTANCES < 3, 0, -100),
}
LEARNED_TABLES = {
    "zeros": np.zeros((12, 8)),
    "smooth": RANDOM.normal(size=(64, 8)).cumsum(0),
    "tuned waves": waves(50, 32) + RANDOM.normal(0, 0.03, (50, 32)),
    "buckets": RANDOM.normal(size=8)[np.minimum(DISTANCES, 7)],
    "unit rows": (rows := RANDOM.normal(size=(20, 16))) / np.linalg.norm(rows, axis=1, keepdims=True),
}


@STORAGES
@pytest.mark.parametrize("name", [*FIXED_TABLES, *LEARNED_TABLES])
def test_tables_between_layers(name, storage):
    net, values = Net(storage), (FIXED_TABLES | LEARNED_TABLES)[name]
    x = net.dense(net.input(1, len(values), 5), values.shape[1])
    net.assert_judged(net.dense(x + net.fixed(values, is_learned=name in LEARNED_TABLES), 2))


def priors(net):
    boxes = net.dense(net.hidden(1, 10, 8), 4) * net.fixed([0.1, 0.1, 0.2, 0.2])
    return boxes.apply(Exp()) * net.fixed(net.random.random((10, 4))) + net.fixed(net.random.random((10, 4)))


def units_of_the_targets(net):
    return net.dense(net.hidden(1, 8), 3) * net.fixed([2.31, 17.2, 0.413]) + net.fixed([9.17, -3.3, 0.77])


def expectation(net):
    return times(net.dense(net.hidden(1, 8), 36).softmax(), net.fixed(CELLS))


def prices_of_classes(net):
    scores = net.dense(net.hidden(1, 8), 6)
    prices = net.fixed(net.random.random((6, 6))).apply(Gather(0), scores.apply(ArgMax(1)))
    return scores + prices


def standardised_logarithms(net):
    return net.dense(
        net.input(1, 6).log() * net.fixed(net.random.random(6)) + net.fixed(net.random.random(6)), 2
    )


def norm_of_the_input(net):
    return net.dense(rms(net.input(1, 6)) * net.weight(6) + net.weight(6), 2)


def last_norm(net):
    return rms(net.hidden(1, 3, 8)) * (net.given(np.zeros(8)) + net.fixed(1)) + net.weight(8)


def last_layer_scale(net):
    x = net.hidden(1, 3, 8)
    return x + net.dense(x, 8) * net.given(np.full(8, 1e-5))


def spelled_batch_norm(net):
    factor = net.weight(8) / (net.fixed(net.random.random(8)) + net.fixed(1e-3)).sqrt()
    return net.hidden(1, 8) * factor + (net.weight(8) - net.fixed(net.random.random(8)) * factor)


def weight_norm(net):
    v = net.weight(8, 4)
    return times(net.hidden(1, 8), net.weight(4) * v / (v * v).sum(0).sqrt())


def one_output(net):
    return (times(net.hidden(1, 8), net.weight(8, 1)) + net.given([0])) * net.fixed([3]) + net.fixed([0.5])


def new_class_token(net):
    return net.attention(net.given(np.zeros((1, 1, 8))).apply(Concat(1), net.hidden(1, 4, 8)))


def padding(net):
    return net.dense(net.fixed(np.zeros((1, 1, 8))).apply(Concat(1), net.hidden(1, 4, 8)), 2)


def mask_token(net):
    x = net.hidden(1, 4, 8)
    return net.attention(x.apply(Less(), 0).apply(Select(), net.weight(8), x))


def mask_of_nothing(net):
    return net.attention(net.hidden(1, 4, 8), lambda scores: scores + net.fixed(np.zeros((4, 4))))


def new_relative_positions(net):
    table = net.given(np.zeros(12)).apply(Gather(0), net.tracer.constant(DISTANCES.astype(INT32)))
    return net.attention(net.hidden(1, 12, 8), lambda scores: scores + table)


def positions_on_the_input(net):
    return net.attention(net.input(1, 12, 8) + net.weight(12, 8))


def rotary_frequencies(net):
    angles = net.fixed(np.arange(4)[:, None]) * net.fixed(net.random.random(8))
    return net.dense(net.hidden(1, 4, 8) * angles.apply(Sin()), 2)


def looked_up_waves(net):
    tokens, places = net.input(1, 4, dtype=INT32), net.input(1, 4, dtype=INT32)
    return net.dense(
        net.weight(9, 8).apply(Gather(0), tokens) + net.fixed(waves(20, 8)).apply(Gather(0), places), 2
    )


def initial_state(net):
    state, cell = net.fixed(np.zeros((1, 8))), net.fixed(np.zeros((1, 8)))
    gate = (net.dense(net.input(1, 5), 8) + times(state, net.weight(8, 8))).sigmoid()
    return net.dense(gate * cell + gate, 2)


@pytest.mark.parametrize(
    "build",
    [
        priors,
        units_of_the_targets,
        expectation,
        prices_of_classes,
        standardised_logarithms,
        norm_of_the_input,
        last_norm,
        last_layer_scale,
        spelled_batch_norm,
        weight_norm,
        one_output,
        new_class_token,
        padding,
        mask_token,
        mask_of_nothing,
        new_relative_positions,
        positions_on_the_input,
        rotary_frequencies,
        looked_up_waves,
        initial_state,
    ],
)
@STORAGES
def test_places(build, storage):
    net = Net(storage)
    net.assert_judged(build(net))


@STORAGES
def test_noise_is_never_taken_for_a_formula(storage):
    net = Net(storage)
    x = net.hidden(1, 4)
    for units in net.random.integers(1, 12, 100).tolist():
        x = net.dense(x, units).tanh()
        x = x * net.weight(units) if units > 1 else x
    net.assert_judged(net.dense(x, 2))


@pytest.mark.parametrize(
    ("between", "is_reached"),
    [
        (lambda x: x.apply(Round()), False),
        (lambda x: x.apply(Floor()) * 0.5, False),
        (lambda x: x.sign(), False),
        (lambda x: x.apply(Less(), 0).astype(FLOAT32), False),
        (lambda x: x.astype(INT32).astype(FLOAT32), False),
        (lambda x: x + (x.apply(Round()) - x), False),
        (lambda x: x - (x - (x * 4).apply(Round()) / 4), False),
        (lambda x: (x.sign() + x * -1) + x, False),
        (lambda x: x.sign() - (y := x.tanh()) + y, False),
        (lambda x: x - x.apply(Round()), True),
        (lambda x: x + (x.apply(Round()) + x), True),
        (lambda x: x + (x.clip(-1, 1) - x), True),
        (lambda x: x * x.sign(), True),
        (lambda x: x - x.mean(-1, keepdims=True), True),
    ],
)
def test_layers_that_no_gradient_reaches(between, is_reached):
    net = Net()
    roles = [x.role for x in net.weights(net.dense(between(net.dense(net.input(1, 5), 6)), 2))]
    assert roles == ["learned" if is_reached else "unreached"] * 2 + ["learned"] * 2
