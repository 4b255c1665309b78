"""A random graph as an .onnx file, which ONNX Runtime runs."""

import numpy as np
import onnxruntime
from onnx import defs, helper, numpy_helper

from tests.properties.graphs import Body, RandomGraph, Refused, require

OPSETS = 9, 13, 17, 18, 21, 24
# The opset before which an operator's further inputs were attributes, and their names.
_WERE_ATTRIBUTES = {
    "Clip": (11, "min", "max"),
    "Dropout": (12, "ratio"),
    "Pad": (11, "pads", "value"),
    "Slice": (10, "starts", "ends", "axes"),
    "TopK": (10, "k"),
    "Split": (13, "split"),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, "axes")),
}


def exists(kind, opset):
    return defs.has(kind, opset) and not defs.get_schema(kind, opset).deprecated


class OnnxGraph(RandomGraph):
    suffix, index_type = ".onnx", np.int64

    def __init__(self, random, wanted):
        """Draws one of the opsets that have most of the `wanted` operators."""
        super().__init__(random)
        found = {opset: sum(exists(kind, opset) for kind in wanted) for opset in OPSETS}
        self.opset = self.choose(*(opset for opset in OPSETS if found[opset] == max(found.values())))

    def op(self, kind, *inputs, count=1, like=None, **attributes):
        require(exists(kind, self.opset))
        until, *names = _WERE_ATTRIBUTES.get(kind, (18, "axes") if kind.startswith("Reduce") else (0,))
        if self.opset < until:
            require(len(inputs) <= 1 + len(names))
            attributes |= {name: x for name, x in zip(names, inputs[1:], strict=False) if x is not None}
            inputs = inputs[:1]
        return self.add_node(kind, inputs, [self.tensor([], **like or {}) for _ in range(count)], attributes)

    def serialized(self, body, is_final=False):
        if is_final and self.chance(0.1):
            body = body._replace(nodes=[body.nodes[at] for at in self.random.permutation(len(body.nodes))])
        graph = self._graph(body, "shapes" if is_final else "inputs")
        constants = [x for x in body.free() if x.is_constant]
        graph.initializer.extend(numpy_helper.from_array(x.runs[0], x.name) for x in constants)
        for each in (*graph.input, *graph.output) if is_final and self.is_open else ():
            for size in each.type.tensor_type.shape.dim[:1]:
                size.dim_param = "batch"
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def _graph(self, body, declares):
        def declared(x, has_shape):
            if not x.runs:
                return helper.make_empty_tensor_value_info(x.name)
            shape = x.shape if (has_shape or not x.rank) and x not in self.dynamic_outputs else None
            return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

        nodes = []
        for kind, inputs, outputs, attributes in body.nodes:
            given = {key: self._graph(x, "") if isinstance(x, Body) else x for key, x in attributes.items()}
            names = [[x.name if x else "" for x in side] for side in (inputs, outputs)]
            nodes.append(helper.make_node(kind, *names, **given))
        inputs = [declared(x, bool(declares)) for x in body.inputs]
        return helper.make_graph(
            nodes, "graph", inputs, [declared(x, declares == "shapes") for x in body.outputs]
        )

    @staticmethod
    def run(content, feeds):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        # The operators as they are written: its own rewrites are not what is under test.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=0
            )
            names = [each.name for each in session.get_inputs()]
            return [session.run(None, dict(zip(names, arrays, strict=True))) for arrays in feeds]
        except Exception as error:  # Its errors have no base class of their own.
            raise Refused(str(error)) from None

    call = op

    def reduce(self, kind, x, axes, keep=True):
        return self.op(f"Reduce{kind}", x, axes, keepdims=int(keep))

    def sizes(self, x, rest):
        """Returns the batch size of `x` followed by `rest`, computed as exporters do if it is open."""
        if not self.is_open:
            return [x.shape[0], *rest]
        return self.concat([self.op("Gather", self.op("Shape", x), [0]), list(rest)], 0)

    def reshape(self, x, rest):
        return self.op("Reshape", x, [self.choose(0, -1), *rest] if self.chance(0.8) else self.sizes(x, rest))

    def transpose(self, x, order):
        return self.op("Transpose", x, perm=order)

    def slice(self, x, axis, start, stop, step=1):
        return self.op("Slice", x, [start], [stop], [axis], *[[step]] * (step != 1))

    def concat(self, parts, axis):
        return self.op("Concat", *parts, axis=axis)

    def broadcast(self, x, like):
        return self.op("Expand", x, self.sizes(like, like.shape[1:]))

    def where(self, condition, a, b):
        return self.op("Where", condition, a, b)

    def cast(self, x, dtype="float32"):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def dense(self, x, units, kernel=None):
        y = self.op("MatMul", x, kernel or self.weight(x.shape[-1], units, fan_in=x.shape[-1]))
        return y + self.weight(units) if self.chance(0.7) else y

    def softmax(self, x):
        return self.op("Softmax", x, axis=x.rank - 1)
