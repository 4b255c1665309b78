"""Attention in plain operators runs as one kernel, and unread rows are skipped. Both train as the file says."""

from functools import partial

import numpy as np
import pytest

import onert_train as ot
from onert_train.compiler.passes.rebatch import is_rebatched, rebatch
from onert_train.ops.comparison import Not
from onert_train.ops.composites.activations import select
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.matmul import MatMul
from onert_train.ops.normalization import Dropout, Normalize
from tests.support import assert_close

TOKENS, HEADS, SIZE = 5, 2, 4
WIDTH, LOWEST = HEADS * SIZE, np.finfo(np.float32).min
SWAP, TURN = (0, 2, 1, 3), (0, 1, 3, 2)


class Kernels(ot.observers.Observer):
    def on_compile(self, stage, graph):
        self.names = [each.op.name for each in graph.operations]
        self.work = sum(graph.work(each) for each in graph.operations if each.op.name == "MatMul")


class Literal(Kernels):
    needs_values = True


def bert(q, k, v, keep):
    return ((q @ k.transpose(TURN)) / 2 + (1 - keep) * LOWEST).softmax() @ v


def scaled_dot_product(q, k, v, keep, sees_itself=True):
    bias = select(keep * np.tri(TOKENS) + sees_itself * np.eye(TOKENS) > 0, keep.lift(0), -np.inf)
    weights = (bias + (q * 0.7) @ (0.7 * k.transpose(TURN))).softmax()
    return select(weights.equal(weights).apply(Not()), weights.lift(0), weights) @ v


def filled(q, k, v, keep):
    scores = (q / 2) @ k.transpose(TURN)
    return select(keep.equal(0), scores.lift(-3), scores).softmax() @ v


def scaled_last(q, k, v, keep):
    return (select(keep * np.tri(TOKENS) > 0, q @ k.transpose(TURN), -1e9) * 0.5).softmax() @ v


def merged_heads(q, k, v, keep):
    q, k, v = (x.reshape((-1, TOKENS, SIZE)) for x in (q * -0.5, k, v))
    scores = (q @ k.transpose((0, 2, 1))).reshape((-1, HEADS, TOKENS, TOKENS)) + (keep - 1) * 1e4 / 2500
    return (scores.reshape((-1, TOKENS, TOKENS)).softmax() @ v).reshape((-1, HEADS, TOKENS, SIZE))


def keys_first(q, k, v, keep):
    return k.apply(MatMul(transpose_b=True), q).transpose(TURN).softmax() @ v


def unguarded(q, k, v, keep):
    return (q @ k.transpose(TURN) + select(keep > 0, keep.lift(0), -np.inf)).softmax() @ v


def dropped(q, k, v, keep):
    return (q @ k.transpose(TURN)).softmax().apply(Dropout(0.3)) @ v


def over_queries(q, k, v, keep):
    return (q @ k.transpose(TURN)).softmax(2) @ v


def biased_by_a_weight(q, k, v, keep):
    return (q @ k.transpose(TURN) + q.sum(3, keepdims=True) * keep).softmax() @ v


def encoder(attend, read=lambda x: x.mean(1), batch=1, joins_projections=True):
    b = ot.Builder(0)
    x, keep = b.input([batch, TOKENS - 1, WIDTH]), b.input([batch, TOKENS]).reshape((batch, 1, 1, TOKENS))
    token = b.weight(np.linspace(-1, 1, WIDTH, dtype=np.float32).reshape(1, 1, -1), "token")
    x = b.concat([token.broadcast_to((batch, 1, WIDTH)), x], 1)
    if joins_projections:
        joined = b.dense(x, 3 * WIDTH).reshape((batch, TOKENS, 3, HEADS, SIZE)).transpose((2, 0, 3, 1, 4))
        q, k, v = (joined[at] for at in range(3))
    else:
        q, k, v = (b.dense(x, WIDTH).reshape((batch, TOKENS, HEADS, SIZE)).transpose(SWAP) for _ in "qkv")
    x = (x + attend(q, k, v, keep).transpose(SWAP).reshape(x.shape)).apply(Normalize(1e-5))
    x = x + b.dense(b.dense(x, 16).tanh().apply(Dropout(0.2)), WIDTH)
    return b.finish(b.dense(b.flatten(read(x)), 2))


def samples():
    """The last sample is all padding."""
    random = np.random.default_rng(0)
    keep = np.float32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0], [1, 0, 1, 1, 0], [0, 0, 0, 0, 0]])
    return [random.standard_normal((4, TOKENS - 1, WIDTH), np.float32), keep], random.random(
        (4, 2), np.float32
    )


def compared(model, **options):
    """Checks the gradients against those of each operator by itself. Returns the kernels of both."""
    fast, literal = Kernels(), Literal()
    options |= {"loss": "mse", "optimizer": ot.optimizers.SGD(0.1), "batch_size": 4, "trainable": "all"}
    got = ot.Trainer(model, **options, observers=[fast]).gradients(*samples())
    assert_close(
        got, ot.Trainer(model, **options, backends=["reference"], observers=[literal]).gradients(*samples())
    )
    return fast, literal


@pytest.mark.parametrize("attend", [bert, scaled_dot_product, filled, scaled_last, merged_heads, keys_first])
@pytest.mark.parametrize(
    ("batch", "joins_projections"), [(1, True), pytest.param(4, False, marks=pytest.mark.thorough)]
)
def test_spelled_out_attention_is_one_kernel_each_way(attend, batch, joins_projections):
    fast, _ = compared(encoder(attend, batch=batch, joins_projections=joins_projections))
    assert fast.names.count("Attention") == fast.names.count("AttentionGradient") == 1
    assert "Transpose" not in fast.names and fast.names.count("Concat") == 1


@pytest.mark.parametrize("attend", [dropped, over_queries, biased_by_a_weight])
def test_what_only_resembles_attention_keeps_its_meaning(attend):
    assert "Attention" not in compared(encoder(attend), dropout=True)[0].names


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_query_that_sees_nothing_gives_what_the_file_does(is_guarded):
    model = encoder(partial(scaled_dot_product, sees_itself=False) if is_guarded else unguarded)
    kernels = Kernels()
    (got,) = ot.Session(model, observers=[kernels]).run(samples()[0])
    (wanted,) = ot.Session(model, backends=["reference"]).run(samples()[0])
    assert "Attention" in kernels.names and np.isnan(wanted[3]).all() != is_guarded
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_query_that_sees_nothing_passes_no_gradient_whether_fused_or_not():
    model = encoder(partial(scaled_dot_product, sees_itself=False))
    assert "Attention" in compared(model)[0].names
    assert "Attention" not in compared(model, placement={"SOFTMAX": "native"})[0].names


@pytest.mark.parametrize(
    ("attend", "read"),
    [
        (scaled_dot_product, lambda x: x[:, 0]),
        (bert, lambda x: x[:, np.array(-1)]),
        (dropped, lambda x: x[:, 3::-2]),
    ],
)
def test_rows_that_nothing_reads_are_not_computed(attend, read):
    fast, literal = compared(encoder(attend, read), dropout=True)
    assert fast.work < 0.7 * literal.work


def test_rows_that_another_layer_reads_are_computed():
    fast, literal = compared(encoder(dropped, lambda x: x[:, 0] + x.mean(1)), dropout=True)
    assert fast.work == literal.work


def test_arithmetic_on_the_batch_size_does_not_hide_that_samples_stay_apart():
    def traced(batch, order=slice(None), scale=1):
        b = ot.Builder(0)
        x, table = b.input([batch, 3]), b.weight(np.eye(3, dtype=np.float32), "table")
        places = b.constant(np.arange(batch)[order, None]) * 3 + b.constant(np.arange(3))
        kinds = table[b.constant(np.int64([1])).broadcast_to((batch,))]
        return b.finish((x.reshape(-1)[places] + kinds) * (x.lift(2) * scale)).graph

    assert is_rebatched(encoder(bert, batch=4).graph, encoder(bert).graph, 4)
    assert is_rebatched(traced(4), traced(1), 4)
    assert not is_rebatched(traced(4, order=slice(None, None, -1)), traced(1), 4)
    assert not is_rebatched(traced(4, scale=4), traced(1), 4)


def test_a_bias_keeps_the_broadcast_that_gives_it_its_channels():
    b = ot.Builder(0)
    x, table = b.input([1, 4]), b.constant(np.eye(4, dtype=np.float32))
    y = x[:, :1].broadcast_to((1, 4)).apply(BiasAdd(), b.weight(np.ones(4, np.float32), "bias"))
    assert rebatch(b.finish((y * table).sum(0, keepdims=True)).graph, 2) is None


def test_attention_with_time_before_the_batch_runs_in_micro_batches():
    def traced(batch):
        b = ot.Builder(0)
        x, _ = b.input([batch, TOKENS - 1, WIDTH]), b.input([batch, TOKENS])
        joined = (
            b.dense(x.transpose((1, 0, 2)), 3 * WIDTH).reshape((-1, batch, 3, WIDTH)).transpose((2, 0, 1, 3))
        )
        q, k, v = (joined[at].reshape((-1, batch * HEADS, SIZE)).transpose((1, 0, 2)) for at in range(3))
        rows = ((q @ k.transpose((0, 2, 1))).softmax() @ v).transpose((1, 0, 2)).reshape((-1, WIDTH))
        return b.finish(b.dense(rows, 2).reshape((-1, batch, 2)).transpose((1, 0, 2)).mean(1))

    assert is_rebatched(traced(4).graph, traced(1).graph, 4)
    assert "Attention" in compared(traced(1))[0].names
    (got,), (wanted,) = (ot.Session(traced(batch)).run(samples()[0]) for batch in (1, 4))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"memory_budget": "1MB"}, {"executor": "dataflow"}, {"planner": "squeeze"}]
)
def test_other_ways_to_run_agree(options):
    compared(encoder(bert, lambda x: x[:, 0]), **options)
