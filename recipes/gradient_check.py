"""Holds a model's gradients, under a loss of your own, against finite differences in float64.

python recipes/gradient_check.py [model.tflite]
"""

import sys

import onert_train as ot
from onert_train import demo


def log_cosh(output: ot.Value, target: ot.Value) -> ot.Value:
    error = abs(output - target)
    return (error + ((1 + (-2 * error).exp()) / 2).log()).mean(-1)


report = ot.gradcheck(ot.load(sys.argv[1] if len(sys.argv) > 1 else demo.MODEL), loss=log_cosh)
print(report)
sys.exit(0 if report.ok else 1)
