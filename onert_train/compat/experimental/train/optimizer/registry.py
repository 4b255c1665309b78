from onert_train.compat.errors import code_of, create
from onert_train.compat.experimental.train.optimizer.adam import Adam
from onert_train.compat.experimental.train.optimizer.optimizer import Optimizer
from onert_train.compat.experimental.train.optimizer.sgd import SGD
from onert_train.compat.records import optimizer

_BY_NAME: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam}
_CODES: dict[type, optimizer] = {kind: optimizer[name.upper()] for name, kind in _BY_NAME.items()}


class OptimizerRegistry:
    @staticmethod
    def create_optimizer(name: str) -> Optimizer:
        return create("optimizer", name, _BY_NAME)

    @staticmethod
    def map_optimizer_to_enum(optimizer_instance: Optimizer) -> optimizer:
        return code_of("optimizer", optimizer_instance, _CODES)
