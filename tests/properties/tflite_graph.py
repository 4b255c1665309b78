"""A random graph as a .tflite file, which LiteRT runs."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.formats.tflite_files import Sketch, filled, options
from tests.properties.graphs import Body, RandomGraph, Refused

CUSTOM = "Convolution2DTransposeBias"
_KINDS = {"Max": "MAXIMUM", "Min": "MINIMUM", "Sigmoid": "LOGISTIC", "MatMul": "BATCH_MATMUL"}
_OPTIONS = {"Add": "Add", "Sub": "Sub", "Mul": "Mul", "Div": "Div", "MatMul": "BatchMatMul"}


class TfliteGraph(RandomGraph):
    suffix, index_type = ".tflite", np.int32

    def op(self, kind, *inputs, table=None, types=("float32",), like=None, **fields):
        """`table` names the options that `fields` fill. `like` is what the file declares of each output."""
        outputs = [self.tensor([np.zeros((), each)], **like or {}) for each in types]
        return self.add_node(kind, inputs, outputs, {"table": table, **fields} if table else fields)

    def serialized(self, body, is_final=False):
        sketch = Sketch()
        self._write(sketch, body)
        for at in sketch.graph.inputs if is_final and self.is_open else ():
            sketch.graph.tensors[at].shapeSignature = [-1, *sketch.graph.tensors[at].shape[1:]]
        return sketch.content()

    def _write(self, sketch, body):
        indices = {None: -1}

        def index(x):
            if x not in indices:
                fields = {"name": x.name, "shape": x.shape, **x.fields}
                if x.is_constant and not x.fields.get("isVariable"):
                    fields["buffer"] = sketch.buffer(x.runs[0].tobytes())
                indices[x] = sketch.tensor(dtype=x.dtype, **fields)
            return indices[x]

        def written(value):
            return self._write(Sketch(sketch), value) if isinstance(value, Body) else value

        sketch.graph.inputs = [index(x) for x in body.inputs]
        for kind, inputs, outputs, attributes in body.nodes:
            fields = {key: written(value) for key, value in attributes.items()}
            table = options(fields.pop("table"), **fields) if "table" in fields else None
            is_newer = kind == "STABLEHLO_COMPOSITE"
            sketch.operator(kind, [index(x) for x in inputs], None if is_newer else table)
            sketch.graph.tensors.pop()
            operator = filled(sketch.graph.operators[-1], outputs=[index(x) for x in outputs])
            sketch.model.operatorCodes[-1].version = 2 if kind == "BROADCAST_TO" else 1
            if is_newer:
                operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
                operator.builtinOptions2 = filled(table, name="random.composite")
            if kind == "CUSTOM":
                sketch.model.operatorCodes[-1].customCode, operator.customOptions = CUSTOM, fields["content"]
        sketch.graph.outputs = [index(x) for x in body.outputs]
        return sketch.index

    @staticmethod
    def run(content, feeds):
        # Only XNNPACK has MediaPipe's operator.
        has_custom = CUSTOM.encode() in content
        resolver = OpResolverType.AUTO if has_custom else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        # Unless it keeps all tensors, LiteRT may write in place over a reshaped one that is still to be read.
        settings = {
            "experimental_op_resolver_type": resolver,
            "experimental_preserve_all_tensors": not has_custom,
        }
        results = []
        try:
            # An interpreter for each, since training starts each run from the initial state.
            for arrays in feeds:
                litert = Interpreter(model_content=content, num_threads=1, **settings)
                litert.allocate_tensors()
                for detail, array in zip(litert.get_input_details(), arrays, strict=True):
                    litert.set_tensor(detail["index"], array)
                litert.invoke()
                results.append(
                    [np.asarray(litert.get_tensor(x["index"])) for x in litert.get_output_details()]
                )
        except (RuntimeError, ValueError) as error:
            raise Refused(str(error)) from None
        return results

    def call(self, kind, *inputs):
        types = ["bool" if kind in ("Less", "Greater") else "float32"]
        return self.op(_KINDS.get(kind, kind.upper()), *inputs, table=_OPTIONS.get(kind), types=types)

    def reduce(self, kind, x, axes, keep=True):
        kind = kind.upper() if kind in ("Sum", "Mean") else f"REDUCE_{kind.upper()}"
        return self.op(kind, x, axes, table="Reducer", keepDims=keep, types=[x.dtype])

    def shape_of(self, x):
        return self.op("SHAPE", x, table="Shape", outType=schema.TensorType.INT32, types=["int32"])

    def sizes(self, x, rest):
        """Returns the batch size of `x` followed by `rest`, computed as converters do if it is open."""
        if not self.is_open:
            return [x.shape[0], *rest]
        first = {"table": "StridedSlice", "shrinkAxisMask": 1, "types": ["int32"]}
        batch = self.op("STRIDED_SLICE", self.shape_of(x), [0], [1], [1], **first)
        return self.op("PACK", batch, *rest, table="Pack", valuesCount=1 + len(rest), types=["int32"])

    def reshape(self, x, rest):
        return self.op(
            "RESHAPE", x, [-1, *rest] if self.chance(0.8) else self.sizes(x, rest), types=[x.dtype]
        )

    def transpose(self, x, order):
        return self.op("TRANSPOSE", x, order)

    def slice(self, x, axis, start, stop, step=1):
        bounds = [[value if at == axis else 1 for at in range(x.rank)] for value in (start, stop, step)]
        others = 2**x.rank - 1 - 2**axis
        return self.op("STRIDED_SLICE", x, *bounds, table="StridedSlice", beginMask=others, endMask=others)

    def concat(self, parts, axis):
        return self.op("CONCATENATION", *parts, table="Concatenation", axis=axis)

    def broadcast(self, x, like):
        return self.op("BROADCAST_TO", x, self.sizes(like, like.shape[1:]))

    def where(self, condition, a, b):
        return self.op("SELECT_V2", condition, a, b)

    def cast(self, x, dtype="float32"):
        return self.op("CAST", x, types=[dtype])

    def dense(self, x, units, kernel=None, **fields):
        kernel = kernel or self.weight(units, x.shape[-1], fan_in=x.shape[-1])
        bias = self.weight(units) if self.chance(0.7) else None
        return self.op("FULLY_CONNECTED", x, kernel, bias, table="FullyConnected", keepNumDims=True, **fields)

    def softmax(self, x, beta=1.0):
        return self.op("SOFTMAX", x, table="Softmax", beta=beta)
