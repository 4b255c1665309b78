"""Sound models, as the other tests build them: one for each form of each operator, and whole networks."""

import shutil
from pathlib import Path

import numpy as np

import onert_train as ot
from tests.formats import (
    test_composite_operators,
    test_control_flow,
    test_nnpackage,
    test_operators,
    test_package_zips,
    test_state,
)
from tests.formats import test_quantized_onnx as quantized_onnx
from tests.formats import test_quantized_tflite as quantized_tflite
from tests.formats.onnx import files, test_node_forms, test_onnx_control_flow, test_onnx_recurrent
from tests.formats.tflite_files import Sketch, options, small_network
from tests.support import small_classifier


def _named(path, name):
    return path.rename(path.with_stem(name))


def _behind_a_weight(kind, inputs, chosen, gives=("float32",)):
    """The operator's first input is scaled by a weight, so that its gradient runs too."""
    s, tensors = Sketch(), []
    for x in inputs:
        if isinstance(x, list):
            x = s.input(*x[0].shape, dtype=x[0].dtype)
        elif isinstance(x, tuple):
            shape, x = x, s.input(*x)
            if not tensors and shape:
                gain = s.constant(np.linspace(1, 2, shape[-1], dtype=np.float32), name="gain")
                x = s.operator("MUL", [x, gain], options("Mul"))
        tensors.append(x)
    s.several(kind, tensors, chosen, gives)
    return s


def tflite_operators(folder):
    rows = enumerate([*test_operators.ROWS, *test_composite_operators.ROWS])
    paths = [_behind_a_weight(*row).save(folder / f"{row[0]}-{at}.tflite") for at, row in rows]
    for at, row in enumerate(test_state.RECURRENT):
        paths.append(_named(test_state.save_recurrent(folder, *row), f"state-{at}"))
    return paths


def _branch():
    s = Sketch()
    x = s.input(1, 4)
    test_control_flow.branching(s, x, test_control_flow.is_positive(s, x))
    return s


def _running_sum():
    s = Sketch()
    handle = test_state.handle(s, "sum")
    start = Sketch(s)
    start.several("ASSIGN_VARIABLE", [test_state.handle(start, "sum"), np.zeros((1, 4), "f")], dtypes=())
    s.several("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=start.index), dtypes=())
    scaled = s.operator("MUL", [s.input(1, 4), s.constant(np.float32([1, 2, 3, 4]), name="gain")])
    total = s.operator("ADD", [s.operator("READ_VARIABLE", [handle], shape=(1, 4)), scaled], shape=(1, 4))
    s.several("ASSIGN_VARIABLE", [handle, total], dtypes=())
    return s.giving(total)


def tflite_networks(folder):
    sketches = {
        scheme.replace(" ", "-"): quantized_tflite.network(scheme) for scheme in quantized_tflite.SCHEMES
    }
    sketches |= {"float": small_network(), "branch": _branch(), "variable": _running_sum()}
    sketches |= {"loop": test_control_flow.recurrent(), "unrolled": test_control_flow.recurrent(3)}
    ot.Trainer(small_classifier(), loss="mse", optimizer=ot.optimizers.SGD(0.1)).export(
        folder / "built.circle"
    )
    return [folder / "built.circle", *(s.save(folder / f"{name}.tflite") for name, s in sketches.items())]


def onnx_operators(folder):
    paths = []
    for at, form in enumerate(test_node_forms.FORMS):
        first = test_node_forms.normal(form.shape[-1], form.shape[-1]) if form.shape else None
        paths.append(_named(form.save(folder, first), f"{form.kind}-{at}"))
    return paths


def onnx_networks(folder):
    files.reseed()
    graph, node, normal, flow = files.graph, files.node, files.normal, test_onnx_control_flow
    graphs = {"dense": files.dense(), "branch": flow.branching()}
    for kind in test_onnx_recurrent.GATES:
        layer, constants = test_onnx_recurrent.layer(kind, direction="bidirectional")
        graphs[kind] = graph([layer], {"x": test_onnx_recurrent.X}, "y", **constants)
    loop = node("Loop", "trips - start", "last rows", body=flow.recurrence(node("Identity", "on", "still")))
    constants = {"start": normal(1, 4), "w": normal(4, 4)}
    graphs["unrolled"] = graph([loop], {"x": flow.X}, "last rows", trips=3, **constants)
    graphs["loop"] = graph([loop], {"x": flow.X, "trips": np.array(0)}, "last", **constants)
    step = graph([node("Mul", "v w", "m"), node("Add", "m row", "next")], {"v": [4], "row": [4]}, "next m")
    scan = node("Scan", "start x", "y rows", body=step, num_scan_inputs=1)
    graphs["scan"] = graph([scan], {"x": [3, 4]}, "y rows", start=normal(4), w=normal(4))
    paths = [files.save(folder / f"{name}.onnx", each) for name, each in graphs.items()]
    for name in ("quantized", "external"):
        (folder / name).mkdir()
    paths.append(Path(shutil.copy(quantized_onnx.quantized(folder / "quantized"), folder / "quantized.onnx")))
    outside = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    files.save(folder / "external/model.onnx", files.dense(), **outside)
    return [*paths, folder / "external"]


def packages(folder):
    single = test_nnpackage.package(folder / "single", {"models": ["small.tflite"]})
    joined = test_nnpackage.package(folder / "joined", test_nnpackage.WIRING)
    for root, unused in (
        (single, "dense.tflite dense.circle sum.tflite"),
        (joined, "dense.tflite small.tflite"),
    ):
        for name in unused.split():
            (root / name).unlink()
    zips = [
        test_package_zips.zipped(folder / f"method-{method}.zip", test_package_zips.members(), method)
        for method in test_package_zips.METHODS
    ]
    return [single, joined, *zips]


def language_models(folder):
    from onert_train.adapt.lora import save_adapter
    from tests.formats import gguf_oracle
    from tests.formats.gguf_files import write_model

    paths = [gguf_oracle.write_case(name, folder) for name in gguf_oracle.CASES]
    words = {"tokenizer.ggml.tokens": ["a", "bc", ""], "tokenizer.ggml.token_type": [1, 1, 3]}
    for name in ("adapter.gguf", "peft"):
        paths.append(root := folder / f"with-{name.removesuffix('.gguf')}")
        root.mkdir()
        model = ot.load(write_model(root / "model.gguf", blocks=1, metadata=words))
        save_adapter(gguf_oracle.with_random_adapters(model), {}, root / name)
    return paths
