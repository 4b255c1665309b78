"""Makes .tflite files with LiteRT's own schema bindings, and runs them on LiteRT and on our graph."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from onert_train.backends.reference import evaluate
from onert_train.files.snapshots import map_file
from onert_train.formats.registry import read_file
from onert_train.ops.base import Unsupported
from onert_train.ops.composite import decompose


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def filled(table, **fields):
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


def options(name, **fields):
    return filled(getattr(schema, f"{name}OptionsT")(), **fields)


class Sketch:
    """A subgraph of a model, whose tables a test may change before it saves them."""

    def __init__(self, parent=None):
        """With a parent, this is one more subgraph of the parent's model."""
        self.graph = filled(schema.SubGraphT(), tensors=[], inputs=[], outputs=[], operators=[])
        new = filled(schema.ModelT(), version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.model = parent.model if parent else new
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", **fields):
        code = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        fields = {"name": f"t{len(self.graph.tensors)}", "type": code, **fields}
        self.graph.tensors.append(filled(schema.TensorT(), shape=list(shape), **fields))
        return len(self.graph.tensors) - 1

    def input(self, *shape, **fields):
        self.graph.inputs.append(self.tensor(shape, **fields))
        return self.graph.inputs[-1]

    def buffer(self, content):
        self.model.buffers.append(filled(schema.BufferT(), data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, array, **fields):
        return self.tensor(array.shape, array.dtype, buffer=self.buffer(array.tobytes()), **fields)

    def operator(self, kind, inputs, options=None, **output):
        """Arrays among `inputs` become constants. The result becomes the model's output."""
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            filled(schema.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        operator = filled(
            schema.OperatorT(),
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=[self.constant(x) if isinstance(x, np.ndarray) else x for x in inputs],
            outputs=[self.tensor(**output)],
        )
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.graph.operators.append(operator)
        self.graph.outputs = list(operator.outputs)
        return operator.outputs[0]

    def several(self, kind, inputs, options=None, dtypes=("float32",)):
        """An operator with any number of outputs."""
        self.operator(kind, inputs, options)
        self.graph.operators[-1].outputs = [self.tensor(dtype=dtype) for dtype in dtypes]
        return self.giving(*self.graph.operators[-1].outputs).graph.outputs

    def open_input(self, *signature, **fields):
        return self.input(*map(abs, signature), shapeSignature=list(signature), **fields)

    def giving(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def _call(self, kind, inputs, options, like):
        self.operator(kind, inputs, options)
        operator, tensors = self.graph.operators[-1], self.graph.tensors
        like = like or [tensors[at] for at in operator.inputs]
        operator.outputs = [self.tensor(x.shape, type=x.type) for x in like]
        return self.giving(*operator.outputs).graph.outputs

    def branch(self, inputs, then, otherwise):
        chosen = options("If", thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
        return self._call("IF", inputs, chosen, [then.graph.tensors[at] for at in then.graph.outputs])

    def loop(self, inputs, condition, body):
        chosen = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
        return self._call("WHILE", inputs, chosen, None)

    def content(self, identifier=b"TFL3"):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), identifier)
        return bytes(builder.Output())

    def save(self, path, identifier=b"TFL3"):
        path.write_bytes(self.content(identifier))
        return path


def small_network():
    """A convolution and a pool, flattened as dynamic-batch files do it, then a dense layer."""
    s = Sketch()
    conv = options("Conv2D", strideW=1, strideH=1, fusedActivationFunction=1)
    weights = [s.constant(normal(2, 3, 3, 1), name="kernel"), s.constant(normal(2), name="bias")]
    x = s.operator("CONV_2D", [s.input(1, 4, 4, 1, name="image"), *weights], conv, name="conv")
    x = s.operator("MAX_POOL_2D", [x], options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2))
    shape = s.operator("SHAPE", [x], options("Shape", outType=2), dtype="int32")
    first = options("StridedSlice", shrinkAxisMask=1)
    batch = s.operator("STRIDED_SLICE", [shape, ints(0), ints(1), ints(1)], first, dtype="int32")
    shape = s.operator(
        "PACK", [batch, np.array(8, np.int32)], options("Pack", valuesCount=2), dtype="int32", shape=[2]
    )
    x = s.operator("RESHAPE", [x, shape])
    x = s.operator(
        "FULLY_CONNECTED", [x, s.constant(normal(3, 8), name="dense"), -1], options("FullyConnected")
    )
    s.operator("SOFTMAX", [x], options("Softmax", beta=1.0), shape=(1, 3), name="probabilities")
    return s


def load(path):
    return read_file(map_file(path), path, evaluate)


def parse(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def constants(model):
    return {x.name: x.data for x in model.graph.operands if x.name and x.data is not None}


def unsupported_reasons(model):
    return [x.op.reason for x in model.graph.operations if isinstance(x.op, Unsupported)]


def run_graph(graph, inputs, weights=None):
    graph = decompose(graph)
    values = {
        at: (weights or {}).get(x.name, x.data) for at, x in enumerate(graph.operands) if x.data is not None
    }
    values.update(zip(graph.inputs, inputs, strict=True))
    for operation in graph.operations:
        results = evaluate(operation.op, [values[at] for at in operation.inputs])
        values.update(zip(operation.outputs, results, strict=True))
    return [values[at] for at in graph.outputs]


def run_litert(path, inputs):
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def assert_runs_like_litert(session, path, *inputs):
    for ours, theirs in zip(session.run(list(inputs)), run_litert(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def assert_litert_agrees(path, model, weights=None):
    """LiteRT, running the file at `path`, gives what the model's graph gives with `weights`."""
    types = model.graph.types(model.graph.inputs)
    inputs = [(3 * normal(*x.shape, seed=at + 1)).astype(x.dtype) for at, x in enumerate(types)]
    for ours, theirs in zip(run_graph(model.graph, inputs, weights), run_litert(path, inputs), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
