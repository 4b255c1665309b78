"""From a graph to an artifact: passes, autodiff, lowering and memory planning. `pipeline` orders them."""

from onert_train.compiler.training.logits import output_activation

__all__ = ["output_activation"]
