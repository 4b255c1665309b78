from dataclasses import replace

import pytest

import onert_train as ot
from onert_train.compiler.target import Target
from onert_train.compiler.training.trainable_graph import build_trainable_graph
from onert_train.ir import Origin, Phase, Storage
from onert_train.ops.base import Unsupported
from onert_train.ops.labels import SameArgMax
from onert_train.ops.value import Tracer
from onert_train.training.spec import TrainingSpec
from tests.support import classifier_trainer, small_classifier


def trainable_graph(trainable):
    problem = TrainingSpec(small_classifier(activation=None), "mse", trainable, Target.parse(["reference"]))
    return problem, build_trainable_graph(problem.graph, problem.objective, samples=1)


@pytest.mark.parametrize("trainable", ["all", "last:2", "conv/bias"])
def test_derivatives_exist_between_the_weights_and_the_loss_and_nowhere_else(trainable):
    problem, built = trainable_graph(trainable)
    mirrored = len(problem.graph.operands)
    assert built.graph.operands[:mirrored] == problem.graph.operands
    between = problem.graph.downstream(problem.objective.weights)
    assert {operand for operand in built.derivatives if operand < mirrored} == between
    for operand, derivative in built.derivatives.items():
        assert built.graph.operands[derivative].type == built.graph.operands[operand].type


def test_no_backward_work_lies_below_the_first_trainable_weight():
    _, built = trainable_graph("hidden")
    backward = [each for each in built.graph.operations if each.phase is Phase.BACKWARD]
    assert {each.origin.name for each in backward} == {"mse", "head", "hidden"}
    assert sum(each.op.name == "MatMul" for each in backward) == 2
    assert sum(operand.storage is Storage.ACCUMULATOR for operand in built.graph.operands) == 3


def test_one_error_lists_every_obstacle():
    model = small_classifier()
    tracer = Tracer(model.graph)
    y = tracer.value(model.graph.outputs[0])
    for position, kind in enumerate(["FFT", "FFT", "SORT"], 6):
        tracer.origin = Origin(position, kind, f"layer{position}")
        y = y.apply(Unsupported("not supported", (y.type,)))
    tracer.origin = Origin(9, "MATCH", "layer9")
    blocked = replace(model, graph=tracer.finish([y.apply(SameArgMax(), y).index]))
    with pytest.raises(ot.Error, match=r"(?s)FFT 'layer6'.*1 more FFT.*SORT 'layer8'.*MATCH.*no gradient"):
        classifier_trainer(blocked, loss="mse")
