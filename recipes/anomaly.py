"""Teaches an autoencoder what is normal, and lists what is not in some new data.

python recipes/anomaly.py autoencoder.onnx normal.csv tuned.onnx today.csv --window 64
"""

import argparse

import onert_train as ot

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("normal")
parser.add_argument("out")
parser.add_argument("new")
parser.add_argument("--window", type=int, help="if rows are time steps: how many the model takes at once")
parser.add_argument("--group-column", help="names each row's recording, or machine")
arguments = parser.parse_args()

cutting = {"window": arguments.window, "group_column": arguments.group_column}
ot.finetune(arguments.model, arguments.normal, task="anomaly", export=arguments.out, **cutting)

for where, score, verdict in ot.predict(arguments.out, arguments.new, progress=False).rows():
    if verdict != "normal":
        print(where, score)
