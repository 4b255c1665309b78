"""Teaches a motion model your own activities, from a CSV with a row for each time step.

python recipes/sensors.py motion.onnx steps.csv tuned.onnx --window 64 --group-column recording
"""

import argparse
from collections import Counter

import onert_train as ot

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("table")
parser.add_argument("out")
parser.add_argument("--window", type=int, required=True, help="the steps that the model takes at once")
parser.add_argument("--group-column", help="names each row's recording, or person")
arguments = parser.parse_args()

cutting = {"window": arguments.window, "group_column": arguments.group_column}
ot.finetune(arguments.model, arguments.table, new_head=True, export=arguments.out, **cutting)

_, *rows = ot.predict(arguments.out, arguments.table, progress=False).rows()
print("Windows of each activity:", dict(Counter(row[1] for row in rows)))
