"""ONNX Runtime's on-device training, from artifacts made beforehand, as its users make them."""

from __future__ import annotations

import sys
from importlib import import_module, util

import numpy as np
import onnxruntime

from ..job import Job, Step
from ..workloads import LEARNING_RATE

# This package's `__init__` imports PyTorch, which the on-device API never uses. Registering the package
# without running it keeps PyTorch out of ONNX Runtime's environment, memory and start-up time.
if package := util.find_spec("onnxruntime.training"):
    sys.modules[package.name] = util.module_from_spec(package)
api = import_module("onnxruntime.training.api")


def convert(job: Job) -> None:
    # Imported here, so that the measured process does not load onnx.
    from .ort_artifacts import write_artifacts

    write_artifacts(job)


def build(job: Job) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    state = api.CheckpointState.load_checkpoint(job.folder / "checkpoint")
    module = api.Module(job.folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(job.folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)
    x, one_hot = job.load_arrays()
    x, labels = np.ascontiguousarray(np.moveaxis(x, -1, 1)), one_hot.argmax(1)

    def step() -> float:
        module.lazy_reset_grad()
        loss = module(x, labels)
        optimizer.step()
        return float(loss)

    return step
