"""From a graph to an executor: passes, autodiff, lowering and memory planning."""

from onert_train.compiler.training.logits import output_activation

__all__ = ["output_activation"]
