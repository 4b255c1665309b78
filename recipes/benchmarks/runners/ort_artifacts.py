"""Writes a network as a channels-first ONNX model, and makes ONNX Runtime's training artifacts from it."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.training import artifacts, onnxblock

from ..job import Job
from ..network import Array, Layer, load_network, load_weights
from ..workloads import BETA1, BETA2, EPSILON


class OnnxGraph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def weight(self, array: Array) -> str:
        name = f"weight_{len(self.initializers)}"
        self.initializers.append(
            numpy_helper.from_array(np.moveaxis(array, -1, min(1, array.ndim - 1)), name)
        )
        return name

    def layer(self, layer: Layer, inputs: list[str]) -> str:
        y = self._linear_part(layer, inputs)
        if layer.activation == "relu6":
            bounds = [self.node("Constant", value=numpy_helper.from_array(np.array(b, "f"))) for b in (0, 6)]
            return self.node("Clip", y, *bounds)
        return self.node("Relu", y) if layer.activation == "relu" else y

    def _linear_part(self, layer: Layer, inputs: list[str]) -> str:
        (top, bottom), (left, right) = layer.padding
        window = {"kernel_shape": layer.window, "strides": layer.stride, "pads": [top, left, bottom, right]}
        match layer.kind:
            case "conv":
                return self.node("Conv", *inputs, group=layer.groups, **window)
            case "dense":
                return self.node("Gemm", *inputs, transB=1)
            case "add":
                return self.node("Add", *inputs)
            case "max_pool":
                return self.node("MaxPool", *inputs, **window)
            case "average_pool":
                return self.node("AveragePool", *inputs, **window)
            case "global_mean":
                return self.node("Flatten", self.node("GlobalAveragePool", *inputs))
            case "flatten":
                return self.node("Flatten", self.node("Transpose", *inputs, perm=[0, 2, 3, 1]))
        raise NotImplementedError(layer.kind)


def write_artifacts(job: Job) -> None:
    network, graph = load_network(job.folder), OnnxGraph()
    trained: list[str] = []
    frozen: list[str] = []

    def apply(at: int, layer: Layer, inputs: list[str]) -> str:
        weights = [graph.weight(array) for array in load_weights(job.folder, at, layer)]
        (trained if at >= network.first_trained(job.last) else frozen).extend(weights)
        return graph.layer(layer, [*inputs, *weights])

    logits = network.logits("x", apply)
    shape = np.moveaxis(job.load_arrays()[0], -1, 1).shape
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (shape[0], network.classes))]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    artifacts.generate_artifacts(
        model,
        requires_grad=trained,
        frozen_params=frozen,
        loss=artifacts.LossType.CrossEntropyLoss,
        # This AdamW has epsilon where Keras has it.
        optimizer=onnxblock.optim.AdamW(betas=(BETA1, BETA2), eps=EPSILON, weight_decay=0.0),
        artifact_directory=job.folder,
    )
