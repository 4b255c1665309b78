from onert_train.compat.records import trainable_ops


class Optimizer:
    """Settings, which `compile` reads once. `nums_trainable_ops` is N for the file's last N operators."""

    def __init__(self, learning_rate: float = 0.001, nums_trainable_ops: int = trainable_ops.ALL) -> None:
        self.learning_rate = learning_rate
        self.nums_trainable_ops = nums_trainable_ops

    def constants(self) -> dict[str, float]:
        """Returns the further keywords of its counterpart in `ot.optimizers`."""
        return {}
