"""What is measured. Every workload is float32, with Adam."""

from __future__ import annotations

from typing import Any, NamedTuple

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
    batch_norm: str = "stored"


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


def _exported(name: str, batch: int, loss: str = "sparse_categorical_crossentropy", **rest: Any) -> Workload:
    return Workload(name, name, batch, loss=loss, **rest)


# Exported from PyTorch as ONNX files, and compared with PyTorch alone.
ARCHITECTURES = {
    workload.name: workload
    for workload in (
        _exported("lstm_small", 32),
        _exported("lstm_large", 16),
        _exported("gru", 32),
        _exported("batch_norm_small", 32, batch_norm="update"),
        _exported("batch_norm_large", 16, batch_norm="update"),
        _exported("vit_small", 16),
        _exported("vit_large", 4),
        _exported("unet_small", 8, "mse"),
        _exported("unet_large", 4, "mse"),
        _exported("convnext_small", 16),
        _exported("convnext_large", 8),
        _exported("yolo_small", 8),
        _exported("yolo_large", 4),
        _exported("efficientnet", 8),
    )
}

# The same, with weights from Hugging Face.
PUBLISHED = {each.name: each for each in (_exported("minilm", 8, "mse"), _exported("resnet18", 8))}
