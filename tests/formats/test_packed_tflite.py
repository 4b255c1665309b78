"""4-bit weights, sparse weights and SVDF, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onert_train as ot
from onert_train.ir.errors import FileError
from tests.formats.tflite_files import Sketch, filled, normal, options, parse, run_litert

X = normal(8, 64)


def scaled(scale, axis=0):
    scale = np.ravel(scale).tolist()
    return filled(
        schema.QuantizationParametersT(), scale=scale, zeroPoint=[0] * len(scale), quantizedDimension=axis
    )


def int4(s, name, shape, scheme, axis=0):
    rng = np.random.default_rng(shape)
    nibbles = (
        np.append(rng.integers(-7, 8, shape), [0] * int(np.prod(shape) % 2)).astype(np.int8).view(np.uint8)
        & 15
    )
    if scheme == "blocks":
        scales = s.constant(rng.uniform(0.02, 0.05, (shape[0], shape[1] // 32)).astype(np.float16))
        details = filled(schema.BlockwiseQuantizationT(), scales=scales, zeroPoints=-1, blockSize=32)
        own = filled(schema.QuantizationParametersT(), detailsType=2, details=details)
    else:
        own = scaled(rng.uniform(0.02, 0.05, shape[axis] if scheme == "channels" else 1), axis)
    buffer = s.buffer((nibbles[::2] | nibbles[1::2] << 4).tobytes())
    return s.tensor(shape, type=schema.TensorType.INT4, buffer=buffer, quantization=own, name=name)


def dense(s, x, kernel, units, bias=-1, **output):
    return s.operator(
        "FULLY_CONNECTED", [x, kernel, bias], options("FullyConnected"), shape=(1, units), **output
    )


def four_bit_network(path, scheme):
    s = Sketch()
    x = s.input(1, 64)
    if scheme == "integer":
        x = s.operator("QUANTIZE", [x], shape=(1, 64), dtype="int8", quantization=scaled(0.03))
        for name, shape, scale in (("hidden", (32, 64), 0.05), ("last", (4, 32), 0.05)):
            kernel = int4(s, name, shape, "channels")
            own = scaled(
                np.float32(s.graph.tensors[x].quantization.scale)
                * np.float32(s.graph.tensors[kernel].quantization.scale)
            )
            bias = s.constant((300 * normal(shape[0])).astype(np.int32), quantization=own)
            x = dense(s, x, kernel, shape[0], bias, dtype="int8", quantization=scaled(scale))
        s.operator("DEQUANTIZE", [x], shape=(1, 4))
    else:
        x = dense(s, x, int4(s, "hidden", (32, 64), scheme), 32, normal(32))
        dense(s, x, int4(s, "last", (4, 32), scheme), 4, normal(4))
    return s.save(path)


def stock(path, x):
    """Runs LiteRT as an application does, with XNNPACK."""
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    results = []
    for row in x:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return np.concatenate(results)


def assert_close(ours, theirs, share):
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < share * np.linalg.norm(theirs)


def assert_learns(model, path, x, share):
    """The export does in LiteRT what the trainer did, which is far better than before."""
    (before,) = ot.Session(model, keep_state=False).run([x])
    y = normal(*before.shape, seed=3)
    trainer = ot.Trainer(model, loss="mse", optimizer=ot.optimizers.Adam(0.02), batch_size=len(x))
    for _ in range(40):
        trainer.step(x, y)
    trainer.export(path)
    after = np.concatenate([stock(path, row[None]) for row in x])
    assert_close(trainer.predict(x), after, share)
    assert np.mean((after - y) ** 2) < 0.7 * np.mean((before - y) ** 2)


@pytest.mark.parametrize("scheme", ["blocks", "channels", "tensor", "integer"])
def test_4_bit_weights_take_an_adapter_and_a_head(scheme, tmp_path):
    path, tuned = four_bit_network(tmp_path / "m.tflite", scheme), tmp_path / "tuned.tflite"
    model = ot.load(path)
    # LiteRT rounds the inputs of these layers to 8 bits.
    assert_close(ot.Session(model).run([X])[0], stock(path, X), 0.03)
    with pytest.warns(UserWarning, match="8 bits"):
        assert_learns(ot.add_lora(model, layers=["last"]), tuned, X, 0.06)
    types = {x.name: x.type for x in parse(tuned).subgraphs[0].tensors}
    assert (types[b"hidden"], types[b"last"]) == (schema.TensorType.INT4, schema.TensorType.INT8)
    assert_learns(ot.replace_head(model, 3), tuned, X, 0.06)


@pytest.mark.parametrize(("scheme", "width"), [("blocks", 64), ("channels", 6), ("tensor", 6)])
def test_a_4_bit_table_is_looked_up(scheme, width, tmp_path):
    s = Sketch()
    s.operator(
        "EMBEDDING_LOOKUP",
        [s.input(3, dtype="int32"), int4(s, "table", (5, width), scheme)],
        shape=(3, width),
    )
    path, tokens = s.save(tmp_path / "m.tflite"), np.array([4, 0, 1], np.int32)
    np.testing.assert_allclose(
        ot.Session(ot.load(path)).run([tokens])[0], run_litert(path, [tokens])[0], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "shape", "axis"), [("CONV_2D", (3, 3, 3, 3), 0), ("DEPTHWISE_CONV_2D", (1, 3, 3, 3), 3)]
)
def test_4_bit_filters_of_odd_sizes(kind, shape, axis, tmp_path):
    s = Sketch()
    x = s.operator(
        "QUANTIZE", [s.input(1, 3, 3, 3)], shape=(1, 3, 3, 3), dtype="int8", quantization=scaled(0.03)
    )
    kernel = int4(s, "filter", shape, "channels", axis)
    bias = s.constant(
        np.zeros(3, np.int32),
        quantization=scaled(0.03 * np.array(s.graph.tensors[kernel].quantization.scale)),
    )
    chosen = options("DepthwiseConv2D" if axis else "Conv2D", strideW=1, strideH=1)
    y = s.operator(
        kind, [x, kernel, bias], chosen, shape=(1, 3, 3, 3), dtype="int8", quantization=scaled(0.02)
    )
    s.operator("DEQUANTIZE", [y], shape=(1, 3, 3, 3))
    path, x = s.save(tmp_path / "m.tflite"), normal(1, 3, 3, 3)
    assert_close(ot.Session(ot.load(path)).run([x])[0], run_litert(path, [x])[0], 0.02)


def sparse(s, name, real, block, dtype):
    """Stores about half of the blocks of 1 x `block`, by rows, and returns the tensor that a layer reads."""
    blocks = real.reshape(len(real), -1, block)
    kept = np.random.default_rng(0).random(blocks.shape[:2]) < 0.5
    rows = filled(
        schema.DimensionMetadataT(),
        format=1,
        arraySegmentsType=2,
        arraySegments=filled(schema.Uint16VectorT(), values=[0, *kept.sum(1).cumsum().tolist()]),
        arrayIndicesType=3,
        arrayIndices=filled(schema.Uint8VectorT(), values=kept.nonzero()[1].tolist()),
    )
    levels = [filled(schema.DimensionMetadataT(), denseSize=len(real)), rows]
    levels += [filled(schema.DimensionMetadataT(), denseSize=block)] * (block > 1)
    sparsity = filled(
        schema.SparsityParametersT(),
        traversalOrder=list(range(len(levels))),
        blockMap=[1] * (block > 1),
        dimMetadata=levels,
    )
    own = {"quantization": scaled(0.01)} if dtype == "int8" else {}
    buffer = s.buffer((blocks[kept] * (100 if own else 1)).astype(dtype).tobytes())
    stored = s.tensor(real.shape, dtype, buffer=buffer, sparsity=sparsity, name=name, **own)
    if dtype == "float32" and block == 4:
        return stored  # FULLY_CONNECTED has a kernel for these.
    kernel = s.operator("DENSIFY", [stored], shape=real.shape, dtype=dtype, **own)
    return kernel if dtype == "float32" else s.operator("DEQUANTIZE", [kernel], shape=real.shape)


def sparse_network(block, dtype):
    s = Sketch()
    x = dense(s, s.input(1, 64), sparse(s, "hidden", normal(16, 64) / 8, block, dtype), 16, normal(16))
    dense(s, x, sparse(s, "last", normal(4, 16) / 4, block, dtype), 4, normal(4))
    return s


@pytest.mark.parametrize(("block", "dtype"), [(1, "float32"), (4, "float32"), (2, "float16"), (1, "int8")])
def test_sparse_weights_train_and_stay_sparse(block, dtype, tmp_path):
    path, tuned = sparse_network(block, dtype).save(tmp_path / "m.tflite"), tmp_path / "tuned.tflite"
    model = ot.load(path)
    assert_close(ot.Session(model).run([X])[0], stock(path, X), 1e-5)
    assert_learns(model, tuned, X, 1e-4)
    assert tuned.stat().st_size == path.stat().st_size
    before, after = (parse(x) for x in (path, tuned))
    (at,) = (x.buffer for x in after.subgraphs[0].tensors if x.name == b"hidden")
    assert not np.array_equal(before.buffers[at].data, after.buffers[at].data)
    assert_learns(ot.replace_head(model, 3), tuned, X, 1e-4)


def test_a_sparse_index_outside_the_tensor_is_refused(tmp_path):
    s = sparse_network(1, "float32")
    next(x for x in s.graph.tensors if x.sparsity).sparsity.dimMetadata[1].arrayIndices.values[0] = 64
    with pytest.raises(FileError, match="indices do not fit"):
        ot.load(s.save(tmp_path / "m.tflite"))


def test_svdf_streams_and_trains(tmp_path):
    s = Sketch()
    weights = [
        s.constant(normal(*shape) / 4, name=name)
        for name, shape in (("f", (8, 64)), ("t", (8, 3)), ("b", (4,)))
    ]
    inputs = [s.input(1, 64), *weights, s.tensor((1, 24), isVariable=True)]
    y = s.operator("SVDF", inputs, options("SVDF", rank=2, fusedActivationFunction=1), shape=(1, 4))
    dense(s, y, normal(3, 4), 3)
    model = ot.load(path := s.save(tmp_path / "m.tflite"))
    assert_close(ot.Session(model).run([X])[0], stock(path, X), 1e-5)
    assert {"f", "t", "b"} <= set(
        ot.Trainer(model, loss="mse", optimizer=ot.optimizers.SGD(0.1), batch_size=8).gradients(
            X, normal(8, 3)
        )
    )
    assert_learns(model, tmp_path / "tuned.tflite", X, 1e-5)
