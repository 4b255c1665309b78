"""The field numbers of the messages in onnx.proto."""


class ModelProto:
    IR_VERSION, GRAPH, OPSET_IMPORT, METADATA_PROPS, FUNCTIONS = 1, 7, 8, 14, 25


class GraphProto:
    NODE, INITIALIZER, INPUT, OUTPUT, VALUE_INFO, SPARSE_INITIALIZER = 1, 5, 11, 12, 13, 15


class FunctionProto:
    NAME, INPUT, OUTPUT, NODE, OPSET_IMPORT, DOMAIN, ATTRIBUTE_PROTO, OVERLOAD = 1, 4, 5, 7, 9, 10, 11, 13


class NodeProto:
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN, OVERLOAD = 1, 2, 3, 4, 5, 7, 8


class AttributeProto:
    NAME, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = range(1, 10)
    TYPE, REF_ATTR_NAME = 20, 21


class TensorProto:
    DIMS, DATA_TYPE, FLOAT_DATA, INT32_DATA, INT64_DATA, NAME, RAW_DATA = 1, 2, 4, 5, 7, 8, 9
    DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 10, 11, 13, 14


class ValueInfo:
    """A ValueInfoProto, and the messages below it that give a tensor's type."""

    NAME, TYPE = 1, 2
    TENSOR_TYPE = 1  # Of a TypeProto.
    ELEM_TYPE, SHAPE = 1, 2  # Of a tensor type.
    DIM = 1  # Of a shape.
    DIM_VALUE, DIM_PARAM = 1, 2  # Of a dimension.


class Entry:
    """A StringStringEntryProto, or an OperatorSetIdProto with its domain and version."""

    KEY, VALUE = 1, 2
