from onert_train.compat.errors import code_of, create
from onert_train.compat.experimental.train.losses.cce import CategoricalCrossentropy
from onert_train.compat.experimental.train.losses.loss import LossFunction
from onert_train.compat.experimental.train.losses.mse import MeanSquaredError
from onert_train.compat.records import loss

_BY_NAME: dict[str, type[LossFunction]] = {
    "mean_squared_error": MeanSquaredError,
    "categorical_crossentropy": CategoricalCrossentropy,
}
_CODES: dict[type, loss] = {kind: loss[name.upper()] for name, kind in _BY_NAME.items()}


class LossRegistry:
    @staticmethod
    def create_loss(name: str) -> LossFunction:
        return create("loss", name, _BY_NAME)

    @staticmethod
    def map_loss_function_to_enum(loss_instance: LossFunction) -> loss:
        return code_of("loss", loss_instance, _CODES)
