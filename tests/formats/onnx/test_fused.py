"""ONNX Runtime's fused operators, and decoders with a cache, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import onert_train as ot
from onert_train.ir.errors import UnsupportedError
from tests.formats.onnx.files import (
    assert_runs_like_stock,
    assert_same,
    assert_trains,
    graph,
    node,
    normal,
    reseed,
    save,
    stock,
)


def fused(kind, inputs, outputs="y", **attributes):
    return node(kind, inputs, outputs, domain="com.microsoft", **attributes)


def i32(*values):
    return np.array(values, np.int32)


def case(kind, *inputs, outputs="y", **attributes):
    """An input is a float constant's shape, None, or an array. The first, and integers, are the model's inputs."""
    return pytest.param(kind, inputs, outputs, attributes, id=kind)


X, QKV, KV, TABLE = (2, 3, 8), ((8, 24), (24,)), (2, 3, 4), (9, 8)
PADDED, TOKENS = i32([1, 1, 0], [1, 1, 1]), i32([1, 4, 2], [0, 3, 3])
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2, "outputs": "y k v"}
WIDE = [(2, 3, 64), (2, 3, 32), (2, 3, 32)]
TOKEN, CACHE = [(2, 1, 64), (2, 1, 32), (2, 1, 32)], [(2, 2, 4, 16)] * 2
PROMPT = [*WIDE, None, None, i32(1, 2), np.array(3, np.int32)]
CASES = [
    case("Gelu", X),
    case("BiasGelu", X, (8,)),
    case("FastGelu", X, (8,)),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, (5, 8), transB=1, alpha=0.3),
    case("FusedMatMul", (4, 2, 3), (5, 2, 4), transA=1, transB=1, transBatchA=1, transBatchB=1),
    case("FusedGemm", (2, 8), (8, 3), (3,), activation="LeakyRelu", activation_alpha=0.3),
    case(
        "FusedGemm",
        (2, 8),
        (3, 8),
        (3,),
        activation="HardSigmoid",
        activation_alpha=0.3,
        activation_beta=0.4,
        transB=1,
    ),
    case("FusedConv", (2, 3, 4, 4), (2, 3, 3, 3), (2,), activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", (2, 3, 4, 4), (2, 3, 3, 3), (2,), (2, 2, 2, 2), activation="Relu"),
    case("SimplifiedLayerNormalization", X, (8,), epsilon=0.1),
    case("SkipLayerNormalization", X, (1, 3, 8), (8,), (8,), (8,), outputs="y - - sum"),
    case("SkipSimplifiedLayerNormalization", X, X, (8,), (8,), outputs="y - - sum", epsilon=0.1),
    case(
        "EmbedLayerNormalization", TOKENS, PADDED, TABLE, TABLE, TABLE, (8,), (8,), PADDED, outputs="y n sum"
    ),
    case(
        "EmbedLayerNormalization",
        TOKENS,
        None,
        TABLE,
        TABLE,
        None,
        (8,),
        (8,),
        None,
        TOKENS + 1,
        outputs="y n",
    ),
    case("Attention", X, *QKV, **HEADS),
    case("Attention", X, *QKV, i32(2, 3), scale=0.2, **HEADS),
    case("Attention", X, *QKV, i32(2, 3, 0, 1), **HEADS),
    case("Attention", X, *QKV, PADDED, None, (1, 2, 3, 3), mask_filter_value=-2.0, **HEADS),
    case("Attention", X, *QKV, np.tri(3, dtype=np.int32)[None].repeat(2, 0), **HEADS),
    case("Attention", X, (8, 20), (20,), qkv_hidden_sizes=[8, 8, 4], **HEADS),
    case(
        "Attention",
        X,
        *QKV,
        i32([0, 1, 1, 1, 1], [1] * 5),
        (2, 2, 2, 2, 4),
        outputs="y p",
        unidirectional=1,
        **HEADS,
    ),
    case("MultiHeadAttention", X, (2, 5, 8), (2, 5, 4), (20,), i32(4, 2), **HEADS),
    case("MultiHeadAttention", X, (2, 2, 5, 4), (2, 2, 5, 4), **HEADS),
    case(
        "MultiHeadAttention",
        X,
        X,
        X,
        (24,),
        None,
        (2, 1, 3, 5),
        (2, 2, 2, 4),
        (2, 2, 2, 4),
        outputs="y k v",
        unidirectional=1,
        **HEADS,
    ),
    case("RotaryEmbedding", X, TOKENS.astype(np.int64), (9, 2), (9, 2)),
    case("RotaryEmbedding", X, np.array([2]), (9, 1), (9, 1), rotary_embedding_dim=2, **HEADS),
    case("RotaryEmbedding", (2, 2, 3, 4), TOKENS.astype(np.int64), (9, 2), (9, 2), interleaved=1),
    case("GroupQueryAttention", *PROMPT, TABLE, TABLE, do_rotary=1, **GROUPS),
    case("GroupQueryAttention", *PROMPT, TABLE, TABLE, TOKENS.astype(np.int64), do_rotary=1, **GROUPS),
    case("GroupQueryAttention", *PROMPT, local_window_size=2, softcap=1.5, scale=0.4, **GROUPS),
    case("GroupQueryAttention", *PROMPT, None, None, None, (2, 1, 3, 3), causal=0, **GROUPS),
    case("GroupQueryAttention", (2, 3, 128), None, None, *PROMPT[3:], **GROUPS),
    case("GroupQueryAttention", *WIDE, *CACHE, *PROMPT[5:], **GROUPS),
    case(
        "GroupQueryAttention",
        *TOKEN,
        *CACHE,
        i32(4, 2),
        np.array(5, np.int32),
        TABLE,
        TABLE,
        do_rotary=1,
        rotary_interleaved=1,
        local_window_size=3,
        **GROUPS,
    ),
]


def single(path, kind, given, outputs, attributes):
    reseed()
    arrays = {f"in{at}": normal(*x) if isinstance(x, tuple) else x for at, x in enumerate(given)}
    names = " ".join("-" if x is None else name for name, x in arrays.items())
    inputs = {
        name: x
        for name, x in arrays.items()
        if name == "in0" or (x is not None and x.dtype.kind == "i" and x.shape[:1] == (2,))
    }
    constants = {name: x for name, x in arrays.items() if x is not None and name not in inputs}
    layer = (node if kind.startswith("Simplified") else fused)(kind, names, outputs, **attributes)
    results = {name: np.int32 if name == "n" else np.float32 for name in outputs.split() if name != "-"}
    return save(path, graph([layer], inputs, results, **constants)), list(inputs.values())


@pytest.mark.parametrize(("kind", "given", "outputs", "attributes"), CASES)
def test_operator_agrees(kind, given, outputs, attributes, tmp_path):
    path, inputs = single(tmp_path / "m.onnx", kind, given, outputs, attributes)
    assert_runs_like_stock(path, *inputs)


def test_an_unsupported_option_is_named(tmp_path):
    path, _ = single(
        tmp_path / "m.onnx",
        "GroupQueryAttention",
        PROMPT,
        "y",
        {"smooth_softmax": 1, "num_heads": 4, "kv_num_heads": 2},
    )
    with pytest.raises(UnsupportedError, match="smooth_softmax"):
        ot.Session(ot.load(path))


def test_an_encoder_block_trains_and_takes_a_head(tmp_path):
    reseed()
    nodes = [
        fused("Attention", "x qkv qkv_bias", "a", num_heads=2),
        fused("SkipLayerNormalization", "a x scale offset bias", "n"),
        fused("FusedMatMul", "n up", "u", alpha=0.5),
        fused("BiasGelu", "u up_bias", "g"),
        node("Flatten", "g", "f"),
        fused("FusedGemm", "f w b", "y", activation="Sigmoid"),
    ]
    shapes = {"qkv": (8, 24), "qkv_bias": (24,), "up": (8, 4), "up_bias": (4,), "w": (12, 2), "b": (2,)}
    weights = {
        name: normal(*shape) / 2
        for name, shape in (shapes | dict.fromkeys(["scale", "offset", "bias"], (8,))).items()
    }
    path = save(tmp_path / "m.onnx", graph(nodes, {"x": ["N", 3, 8]}, {"y": ["N", 2]}, **weights))
    assert_trains(path, x := normal(*X), normal(2, 2), weights)
    model = ot.replace_head(ot.load(path), 3)
    model.write(tmp_path / "new.onnx")
    (y,) = stock(tmp_path / "new.onnx", [x])
    assert_same(ot.Session(model).run([x]), [y])
    assert y.shape == (2, 3)


PAST = {f"past_key_values.0.{x}": ["N", 2, "past", 16] for x in ("key", "value")}
OUTPUTS = {"logits": ["N", "T", 9], "present.0.key": None, "present.0.value": None}


def decoder(path, is_merged):
    """As ONNX Runtime's model builder writes one, or with a branch for the first run, as Optimum does."""
    reseed()
    past = " ".join(PAST)
    inputs = {"input_ids": (np.int64, ["N", "T"]), "attention_mask": (np.int64, ["N", "total"])}
    constants = {"table": normal(9, 32), "one": np.array([1]), "index": np.array(1)}
    constants |= {
        name: normal(32, size) / 5 for name, size in [("wq", 32), ("wk", 32), ("wv", 32), ("wo", 9)]
    }
    nodes = [node("Gather", "table input_ids", "x"), *(node("MatMul", f"x w{x}", x) for x in "qkv")]
    results = "a present.0.key present.0.value"
    if is_merged:
        then, otherwise = (
            graph(
                [fused("MultiHeadAttention", f"q k v - mask - {cache}", out, num_heads=2, unidirectional=1)],
                {},
                out,
            )
            for cache, out in ((past, "a1 k1 v1"), ("", "a2 k2 v2"))
        )
        nodes += [
            node("Cast", "attention_mask", "mask", to=6),
            node("If", "use_cache_branch", results, then_branch=then, else_branch=otherwise),
        ]
    else:
        constants |= {"cos": normal(9, 8), "sin": normal(9, 8)}
        nodes += [
            node("ReduceSum", "attention_mask one", "count"),
            node("Sub", "count one", "last"),
            node("Shape", "attention_mask", "shape"),
            node("Gather", "shape index", "total"),
            *(node("Cast", x, f"{x}32", to=6) for x in ("last", "total")),
            fused(
                "GroupQueryAttention",
                f"q k v {past} last32 total32 cos sin",
                results,
                num_heads=2,
                kv_num_heads=2,
                do_rotary=1,
            ),
        ]
    main = graph([*nodes, node("MatMul", "a wo", "logits")], PAST, OUTPUTS, **constants)
    declared = [onnx.helper.make_tensor_value_info(name, 7, shape) for name, (_, shape) in inputs.items()]
    declared += [*main.input, *[onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1])] * is_merged]
    whole = onnx.helper.make_graph(main.node, "decoder", declared, main.output, main.initializer)
    return save(path, whole)


def fed(tokens, is_merged, cache=None):
    cache = cache or [np.zeros((len(tokens), 2, 0, 16), np.float32)] * 2
    mask = np.ones((len(tokens), tokens.shape[1] + cache[0].shape[2]), np.int64)
    return [tokens, mask, *cache, *[np.array([cache[0].size > 0])] * is_merged]


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_decoder_runs_with_its_cache(is_merged, batch, tmp_path):
    path = decoder(tmp_path / "m.onnx", is_merged)
    session, tokens, cache = ot.Session(ot.load(path)), TOKENS[:batch].astype(np.int64), None
    for _ in range(3):
        inputs = fed(tokens, is_merged, cache)
        logits, *cache = session.run(inputs)
        assert_same([logits, *cache], stock(path, inputs))
        tokens = logits[:, -1:].argmax(-1)


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_decoder_trains_with_an_empty_cache_and_keeps_it(is_merged, tmp_path):
    path, tuned = decoder(tmp_path / "m.onnx", is_merged), tmp_path / "tuned.onnx"
    inputs = fed(tokens := TOKENS.astype(np.int64), is_merged)
    model = ot.add_lora(ot.load(path, cache=False))
    loss = ot.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer = ot.Trainer(model, loss=loss, optimizer=ot.optimizers.Adam(0.05), batch_size=2)
    for _ in range(20):
        trainer.step(inputs[:2], tokens + 1)
    trainer.export(tuned)
    logits, *cache = stock(tuned, inputs)
    assert (logits.argmax(-1) == tokens + 1).all()
    np.testing.assert_allclose(trainer.predict(inputs[:2]), logits, atol=1e-3)
    assert stock(tuned, fed(tokens[:, :1], is_merged, cache))[1].shape == (2, 2, 4, 16)


def test_a_decoder_takes_a_head(tmp_path):
    path, tuned = decoder(tmp_path / "m.onnx", False), tmp_path / "tuned.onnx"
    tokens = np.random.default_rng(0).integers(0, 9, (8, 3))
    model = ot.add_head(ot.load(path, cache=False), 2)
    model.write(tuned)
    inputs = fed(tokens, False)
    assert_same(ot.Session(model).run(inputs[:2]), stock(tuned, inputs))
