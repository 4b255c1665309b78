"""Fine-tune a model on your data. The word `train` may be left out."""

from __future__ import annotations

from onert_train.cli.flags.parser import Flags
from onert_train.tasks.finetune import finetune
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import FINETUNE

FLAGS = Flags(
    "onert-train MODEL --data PATH [--export FILE] [options]",
    FINETUNE,
    required=["data"],
    examples="""\
  Your own classes, from a folder of images for each:
    onert-train model.tflite --data photos/ --new-head --export tuned.tflite
  The same classes, on a table from a new device, with a report:
    onert-train model.onnx --data rows.csv --export tuned.onnx --report run.html
  Only the last layers, in little memory:
    onert-train model.tflite --data data.npz --trainable last:10 \\
        --memory-limit 128MiB --export tuned.tflite""",
    see_also="Before a long run, `onert-train inspect MODEL` shows what would train and in how much memory, and "
    "`onert-train profile MODEL --exec-time FILE` measures the times for --schedule.",
)


def run(job: Job) -> int:
    finetune(**job.options.given, listener=job.listener)
    return 0
