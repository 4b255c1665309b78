import struct
from contextlib import suppress

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from onert_train.formats.importing.tracing import unique_names
from onert_train.ir import Origin
from onert_train.ir.errors import Error, FileError, UnsupportedError
from tests.formats.tflite_files import (
    Sketch,
    assert_litert_agrees,
    constants,
    filled,
    ints,
    load,
    normal,
    small_network,
    unsupported_reasons,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def test_names_layers_and_origins(path):
    model = load(small_network().save(path))
    graph = model.graph
    assert_litert_agrees(path, model)
    assert model.name == "model"
    assert [layer.position for layer in model.layers] == list(range(8))
    assert model.layers[0] == Origin(0, "CONV_2D", "conv")
    assert [x.op.name for x in graph.operations if x.origin.position == 0] == ["Conv2D", "BiasAdd", "Clip"]
    assert [graph.operands[at].name for at in (*graph.inputs, *graph.outputs)] == ["image", "probabilities"]


def test_content_decides_the_format(tmp_path):
    assert len(load(small_network().save(tmp_path / "model.bin", b"CIR0")).layers) == 8


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("a.tflite", b"<html>", FileError, "not a .tflite, .circle, .onnx or .gguf"),
        ("a.tflite", b"version https://git-lfs.github.com/spec/v1", FileError, "git lfs pull"),
        ("a.keras", b"PK", UnsupportedError, "Convert it"),
    ],
)
def test_other_files(tmp_path, name, content, error, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=message):
        load(tmp_path / name)


def test_constants_are_aligned_views_of_the_file(path):
    model = load(small_network().save(path))
    for array in constants(model).values():
        assert array.flags.aligned and not array.flags.writeable
        assert np.shares_memory(array, model.source.data)


def test_constants_get_unique_names(path):
    s = Sketch()
    x, buffer = s.input(2), s.buffer(normal(2).tobytes())
    for name in ("w", "w", "", "w_1"):
        x = s.operator("ADD", [x, s.tensor([2], buffer=buffer, name=name)])
    assert list(constants(load(s.save(path)))) == ["w", "w_2", "constant_1", "w_1"]
    assert len(set(unique_names(["", "", "c", "c", "c_1", "c_1"], "c"))) == 6


def test_an_operator_that_changes_nothing_renames_nothing(path):
    s = Sketch()
    s.operator("RESHAPE", [s.constant(normal(2), name="w"), ints(2)])
    assert "w" in constants(load(s.save(path)))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"type": schema.TensorType.STRING}, "of type STRING"),
        ({"type": 99}, "unknown"),
        ({"sparsity": schema.SparsityParametersT()}, "sparse"),
        ({"externalBuffer": 1}, "another file"),
        (
            {"dtype": "int32", "quantization": filled(schema.QuantizationParametersT(), scale=[0.5])},
            "quantized",
        ),
    ],
)
def test_unsupported_tensors_load(path, fields, reason):
    s = Sketch()
    s.operator("ADD", [s.input(2), s.tensor([2], name="odd", **fields)])
    (found,) = unsupported_reasons(load(s.save(path)))
    assert "'odd'" in found and reason in found


def test_all_unsupported_operators_load(path):
    s = Sketch()
    x = s.operator("CUSTOM", [s.input(1, 4)], shape=(1, 4))
    s.model.operatorCodes[-1].customCode = "Mine"
    sizes = s.operator("CUSTOM", [x], shape=(2,), dtype="int32")
    x = s.operator("RESHAPE", [x, sizes])  # Declares no shape, so the next cannot fit.
    x = s.operator("TRANSPOSE", [x, ints(1, 0)])
    s.operator("SHAPE", [s.operator("RELU", [x])], dtype="int32")
    s.operator("RELU", [x])
    s.model.operatorCodes[-1].builtinCode = 999
    model = load(s.save(path))
    assert [model.layers[at].kind for at in (0, -1)] == ["CUSTOM:Mine", "BUILTIN_999"]
    expected = [*["not supported"] * 2, "computes its shape", "not known", "not known", "not supported"]
    assert all(part in reason for part, reason in zip(expected, unsupported_reasons(model), strict=True))


def test_long_constant_chains_are_computed_but_huge_ones_are_not(path):
    s = Sketch()
    shape = s.constant(ints(2, 2))
    for _ in range(1100):
        shape = s.operator("NEG", [shape], dtype="int32")
    x = s.operator("RESHAPE", [s.input(4), shape])
    huge = s.operator("PAD", [ints(4), ints([0, 2**30])], dtype="int32")
    s.operator("RESHAPE", [x, s.operator("STRIDED_SLICE", [huge, ints(0), ints(1), ints(1)], dtype="int32")])
    (reason,) = unsupported_reasons(load(s.save(path)))
    assert "steps to compute" in reason


def test_stale_shapes_are_tolerated(path):
    s = small_network()
    s.graph.tensors[s.graph.operators[0].outputs[0]].shape = [9, 9]
    s.graph.tensors[s.graph.inputs[0]].shape[0] = 5
    assert_litert_agrees(s.save(path), load(path))


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        (lambda s: s.graph.tensors[0], {"shape": [2, 3, 3, 2]}, "'kernel'.*takes 144 bytes.*has 72"),
        (lambda s: s.graph.tensors[0], {"shape": [-2, -3, 3, 1]}, "negative"),
        (lambda s: s.graph.tensors[0], {"buffer": 99}, "no buffer 99"),
        (lambda s: s.graph.tensors[0], {"buffer": 0}, "CONV_2D.*read before"),
        (lambda s: s.graph.tensors[2], {"shape": [2**30] * 4}, "elements"),
        (lambda s: s.graph.tensors[-1], {"shape": [1, 4]}, r"declared as float32\[1, 4\]"),
        (lambda s: s.graph.tensors[-1], {"type": 2}, "SOFTMAX.*declared as int32"),
        (lambda s: s.graph.operators[0], {"inputs": [2, -2, 1]}, "no tensor -2"),
        (lambda s: s.graph.operators[0], {"outputs": [2]}, "has a value already"),
        (lambda s: s.graph.operators[0], {"outputs": []}, "lists 0"),
        (lambda s: s.graph.operators[0], {"opcodeIndex": 99}, "no operator code 99"),
        (lambda s: s.model.buffers[1], {"offset": 2**40, "size": 72}, "outside the file"),
        (lambda s: s.graph, {"inputs": [2, 2]}, "twice"),
        (lambda s: s.graph, {"outputs": []}, "no outputs"),
        (lambda s: s.model, {"subgraphs": []}, "no subgraph 0"),
    ],
)
def test_damage_is_named(path, table, fields, message):
    s = small_network()
    filled(table(s), **fields)
    with pytest.raises(FileError, match=f"model.tflite is damaged.*{message}"):
        load(s.save(path))


def damaged(content, random):
    content = bytearray(content)
    if random.random() < 0.1:
        return content[: random.integers(1, len(content))]
    for _ in range(random.integers(1, 4)):
        at = random.integers(len(content) - 4)
        if random.random() < 0.5:
            content[at] ^= 1 << random.integers(8)
        else:
            struct.pack_into(
                "<i", content, at // 4 * 4, random.choice([0, 1, 2, 7, -1, -2, 2**31 - 1, -(2**31)])
            )
    return content


def test_random_damage_gives_an_error_or_a_model(tmp_path):
    content, random, loaded = small_network().content(), np.random.default_rng(0), 0
    for attempt in range(600):
        path = tmp_path / f"{attempt}.tflite"
        path.write_bytes(damaged(content, random))
        with suppress(Error):
            model = load(path)
            loaded += 1
            model.source.export(constants(model), tmp_path / "out.circle")
    assert 30 < loaded < 570
