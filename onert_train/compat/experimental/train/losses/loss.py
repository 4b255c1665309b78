from onert_train.compat.errors import OnertValueError
from onert_train.compat.records import loss_reduction


class LossFunction:
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum"):
            raise OnertValueError(f"the reduction must be 'mean' or 'sum', but is {reduction!r}")
        self.reduction = loss_reduction.SUM if reduction == "sum" else loss_reduction.SUM_OVER_BATCH_SIZE
