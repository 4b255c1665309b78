"""Samsung's onert, through its low-level session, which spares it the copies of its Python trainer."""

from __future__ import annotations

from onert.native import libnnfw_api_pybind as nnfw

from ..job import Job, Step
from ..workloads import LEARNING_RATE


def build(job: Job) -> Step:
    x, y = job.load_arrays()
    # Its threads come from NUM_THREADS, and its Adam has Keras's constants built in.
    session = nnfw.experimental.nnfw_session(job.model, "train")
    info = nnfw.traininfo()
    info.learning_rate = LEARNING_RATE
    info.batch_size = len(x)
    info.loss_info.loss = nnfw.loss.CATEGORICAL_CROSSENTROPY
    info.loss_info.reduction_type = nnfw.loss_reduction.SUM_OVER_BATCH_SIZE
    info.opt = nnfw.optimizer.ADAM
    info.num_of_trainable_ops = -1 if job.last is None else job.last
    session.train_set_traininfo(info)
    session.train_prepare()

    def step() -> float:
        session.train_set_input(0, x)
        session.train_set_expected(0, y)
        session.train(True)
        return float(session.train_get_loss(0))

    return step
