"""What is measured. Every workload is float32, with Adam."""

from __future__ import annotations

from typing import NamedTuple

LEARNING_RATE = 1e-4
BETA1, BETA2 = 0.9, 0.999
# Added to the root of the second moment before the bias correction, as Keras does.
EPSILON = 1e-7
LORA_RANK, LORA_ALPHA, LORA_LEARNING_RATE = 8, 16, 1e-3
LORA_STARTS = "lora_A.npz"  # In the job's folder.
LANGUAGE_LIMIT_MIB = 192


class Workload(NamedTuple):
    name: str
    model: str
    batch: int
    last: int | None = None  # Only so many of the file's last operators train.
    loss: str = "categorical_crossentropy"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", "mlp", 32),
        Workload("cnn", "cnn", 32),
        Workload("resnet8", "resnet8", 32),
        Workload("resnet8_batch1", "resnet8", 1),
        Workload("dscnn", "dscnn", 32),
        Workload("vww", "vww", 16),
        Workload("mobilenet_v2", "mobilenet_v2", 8),
        Workload("mobilenet_v2_last7", "mobilenet_v2", 8, last=7),
    )
}

# Downloaded from Hugging Face, trained from ONNX files, and compared with PyTorch alone.
PUBLISHED = {
    workload.name: workload
    for workload in (
        Workload("minilm", "minilm", 8, loss="mse"),
        Workload("resnet18", "resnet18", 8, loss="sparse_categorical_crossentropy"),
    )
}
