from onert_train.compat.experimental.train.optimizer.optimizer import Optimizer


class SGD(Optimizer):
    def __init__(self, learning_rate: float = 0.001, momentum: float = 0.0) -> None:
        super().__init__(learning_rate)
        self.momentum = momentum

    def constants(self) -> dict[str, float]:
        return {"momentum": self.momentum}
