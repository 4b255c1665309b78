"""A trainer's weights as Flower sends them."""

from __future__ import annotations

from flwr.app import Array, ArrayRecord

from onert_train.ir.errors import OptionError
from onert_train.training.trainer import Trainer


def get_arrays(trainer: Trainer) -> ArrayRecord:
    """Returns the trainable weights by name and, with batch_norm="update", the running statistics."""
    with trainer.engine.lock:
        return ArrayRecord({name: Array(array) for name, array in trainer.engine.state.constants().items()})


def set_arrays(trainer: Trainer, arrays: ArrayRecord) -> None:
    """Sets the trainer's weights. All that `get_arrays` gives must be there."""
    if not isinstance(arrays, ArrayRecord):
        raise OptionError(
            f"expected Flower's ArrayRecord, such as a strategy's `result.arrays`, not a {type(arrays).__name__}"
        )
    if not arrays:
        raise OptionError(
            "there are no arrays. A strategy ends with none if no node has ever replied with weights; "
            "its log has the nodes' errors"
        )
    with trainer.engine.lock:
        if missing := [name for name in trainer.engine.state.constants() if name not in arrays]:
            raise OptionError(
                f"the arrays lack the weight {missing[0]!r}, and hold {next(iter(arrays))!r} first. "
                "Give the server and the nodes the same model, `trainable` and `batch_norm`"
            )
        weights = {}
        for name, array in arrays.items():
            try:
                weights[name] = array.numpy()
            except (TypeError, ValueError, EOFError) as error:
                raise OptionError(
                    f"the array {name!r} cannot be read ({error}). Make it from NumPy's"
                ) from None
        trainer.set_weights(weights)
