from onert_train.compat.experimental.train.losses.loss import LossFunction


class CategoricalCrossentropy(LossFunction):
    """Cross-entropy for one-hot rows. An output that no softmax made is taken as logits."""
