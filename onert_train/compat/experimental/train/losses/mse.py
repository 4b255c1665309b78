from onert_train.compat.experimental.train.losses.loss import LossFunction


class MeanSquaredError(LossFunction):
    """The mean over the output's last axis. The reduction covers the other axes."""
