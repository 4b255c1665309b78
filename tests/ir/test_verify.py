"""Each way in which the verifier refuses a graph."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onert_train.ir import FLOAT32, INT32, Graph, Operand, Operation, Storage, TensorType, verify
from onert_train.ir.errors import GraphError
from onert_train.ops.elementwise import Add, Neg
from onert_train.ops.step import Assign

VECTOR = TensorType(FLOAT32, (3,))
X, BIAS, VARIABLE, SUM, Y = range(5)
ADD, NEGATE = Operation(Add(), (X, BIAS), (SUM,)), Operation(Neg(), (SUM,), (Y,))
VALID = Graph(
    operands=(
        Operand(VECTOR, Storage.INPUT),
        Operand(VECTOR, Storage.CONSTANT, "bias", np.ones(3, FLOAT32)),
        Operand(VECTOR, Storage.VARIABLE, "state"),
        Operand(VECTOR),
        Operand(VECTOR),
    ),
    operations=(ADD, NEGATE),
    inputs=(X,),
    outputs=(Y,),
)
ASSIGN = Operation(Assign(), (VARIABLE, X), (SUM,))


def running(*operations):
    return VALID.with_operations(operations)


def changed(index, **fields):
    operands = list(VALID.operands)
    operands[index] = operands[index]._replace(**fields)
    return replace(VALID, operands=tuple(operands))


FAULTS = {
    "out of order": (running(NEGATE, ADD), "reads operand 3, which nothing has defined yet"),
    "cycle": (running(ADD._replace(inputs=(X, Y)), NEGATE), "reads operand 4, which nothing"),
    "reads itself": (running(ADD._replace(inputs=(X, SUM)), NEGATE), "reads operand 3, which nothing"),
    "reads past the end": (running(ADD._replace(inputs=(X, 9)), NEGATE), "reads operand 9"),
    "reads a negative index": (running(ADD._replace(inputs=(X, -1)), NEGATE), "reads operand -1"),
    "reads what was overwritten": (
        running(ASSIGN, NEGATE._replace(inputs=(VARIABLE,))),
        "reads operand 2 after it was overwritten",
    ),
    "defined twice": (running(ADD, ADD, NEGATE), "defines operand 3, which is defined already"),
    "defines an input": (running(ADD._replace(outputs=(X,))), "defines operand 0"),
    "defines past the end": (running(ADD._replace(outputs=(9,))), "defines operand 9"),
    "defines a negative index": (running(ADD._replace(outputs=(-1,))), "defines operand -1"),
    "undefined output": (running(ADD), "nothing defines operand 4"),
    "absent output": (replace(VALID, outputs=(9,)), "nothing defines operand 9"),
    "unlisted input": (replace(VALID, inputs=()), "lists inputs [], but its input operands are [0]"),
    "input listed twice": (replace(VALID, inputs=(X, X)), "lists inputs [0, 0]"),
    "constant listed as input": (replace(VALID, inputs=(X, BIAS)), "lists inputs [0, 1]"),
    "constant without data": (changed(BIAS, data=None), "constant 'bias' does not hold data"),
    "constant of another shape": (changed(BIAS, data=np.ones(4, FLOAT32)), "data of type float32[3]"),
    "constant of another type": (changed(BIAS, data=np.ones(3, INT32)), "data of type float32[3]"),
    "invalid operation": (changed(X, type=VECTOR.with_shape([2])), "Add in graph: shapes [2] and [3]"),
    "wrong output type": (
        changed(Y, type=TensorType(INT32, (3,))),
        "float32[3], but is declared as int32[3]",
    ),
    "too many outputs": (running(ADD._replace(outputs=(SUM, Y))), "is declared as float32[3], float32[3]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_refuses(fault):
    graph, message = FAULTS[fault]
    verify(VALID)  # So the fault is the only cause.
    with pytest.raises(GraphError, match=re.escape(message)):
        verify(graph)


def test_the_result_of_an_overwrite_may_be_read():
    assert verify(running(ASSIGN, NEGATE)) is None
