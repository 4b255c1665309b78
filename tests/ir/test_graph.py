"""Use-def links and pruning."""

import pytest

from onert_train.ir import FLOAT32, GraphBuilder, Operand, Origin, Phase, Storage, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.elementwise import Add, Exp, Mul, Neg
from onert_train.ops.step import Assign, CheckFinite, MomentumUpdate

VECTOR = TensorType(FLOAT32, (3,))


def declare(builder, storage=Storage.INPUT, type=VECTOR):
    return builder.add_operand(Operand(type, storage))


def kinds(graph):
    return [type(operation.op) for operation in graph.operations]


@pytest.fixture
def graph():
    """Operands 0 and 1 are inputs; 2 = 0 * 0, 3 = -1, 4 = 2 + 0 and 5 = exp(3). Only 4 is an output."""
    builder = GraphBuilder()
    x, unused = declare(builder), declare(builder)
    (square,) = builder.add_operation(Mul(), [x, x])
    (negated,) = builder.add_operation(Neg(), [unused])
    outputs = builder.add_operation(Add(), [square, x])
    builder.add_operation(Exp(), [negated])
    return builder.finish(outputs)


def test_each_computed_operand_knows_its_definition(graph):
    assert graph.producer == {2: 0, 3: 1, 4: 2, 5: 3}
    assert graph.definition(4) is graph.operations[2]
    assert graph.definition(0) is None


def test_users_are_listed_once_per_use(graph):
    assert graph.users == ([0, 0, 2], [1], [2], [3], [], [])


def test_downstream_follows_uses_and_never_definitions(graph):
    assert graph.downstream([1]) == {1, 3, 5}
    assert graph.downstream([2]) == {2, 4}
    assert graph.downstream([]) == set()


def test_pruning_drops_dead_chains_and_keeps_indices(graph):
    pruned = graph.pruned()
    assert pruned.operations == (graph.operations[0], graph.operations[2])
    assert (pruned.operands, pruned.inputs, pruned.outputs) == (graph.operands, (0, 1), (4,))


def test_a_derived_graph_has_links_of_its_own(graph):
    assert (graph.users[0], graph.producer[4]) == ([0, 0, 2], 2)
    pruned = graph.pruned()
    assert (pruned.users[0], pruned.producer[4]) == ([0, 0, 1], 1)
    assert len(graph.operations) == 4


def test_pruning_keeps_effects_and_what_feeds_them():
    builder = GraphBuilder()
    x, variable = declare(builder), declare(builder, Storage.VARIABLE)
    builder.add_operation(CheckFinite(), builder.add_operation(Exp(), [x]))
    builder.add_operation(Mul(), [x, x])
    builder.add_operation(Assign(), [variable, *builder.add_operation(Neg(), [x])])
    assert kinds(builder.finish([]).pruned()) == [Exp, CheckFinite, Neg, Assign]


def test_all_outputs_of_an_operation_share_its_definition():
    builder = GraphBuilder()
    w, v = declare(builder, Storage.VARIABLE), declare(builder, Storage.VARIABLE)
    g, rate = declare(builder), declare(builder, type=TensorType(FLOAT32, ()))
    graph = builder.finish(builder.add_operation(MomentumUpdate(0.9, False), [w, v, g, rate]))
    assert graph.inputs == (g, rate)
    assert [graph.producer[output] for output in graph.outputs] == [0, 0]


def test_a_builder_extends_a_graph_without_changing_it(graph):
    builder = GraphBuilder(graph)
    builder.origin, builder.phase = Origin(7, "NEG", "flip"), Phase.BACKWARD
    extended = builder.finish(builder.add_operation(Neg(), [4]))
    assert extended.operations[:-1] == graph.operations
    assert extended.outputs == (len(graph.operands),)
    assert extended.operations[-1].phase is Phase.BACKWARD
    assert str(extended.operations[-1]) == "Neg in NEG 'flip' (operator 7)"


def test_a_shape_error_names_the_users_layer():
    builder = GraphBuilder()
    builder.origin = Origin(2, "ADD", "skip")
    inputs = [declare(builder), declare(builder, type=TensorType(FLOAT32, (4,)))]
    with pytest.raises(ShapeError, match=r"Add in ADD 'skip' \(operator 2\): shapes \[3\] and \[4\]"):
        builder.add_operation(Add(), inputs)
    assert builder.operations == []


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, -1), "negative dimension"),
        ((1,) * 9, "rank 9; the limit is 8"),
        ((2**16, 2**15), "elements that one tensor may hold"),
        ((0, 2**31), "elements that one tensor may hold"),
    ],
)
def test_a_type_that_no_kernel_could_take_is_refused(shape, message):
    with pytest.raises(ShapeError, match=message):
        declare(GraphBuilder(), type=TensorType(FLOAT32, shape))
