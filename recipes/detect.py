"""Teaches a detector your own classes, from images with Pascal VOC, COCO or YOLO annotations.

python recipes/detect.py ssd_mobilenet.tflite annotated/ tuned.tflite
"""

import argparse
from itertools import islice

import onert_train as ot

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("images")
parser.add_argument("out")
parser.add_argument("--mean", type=float, help="taken from each pixel, if the model's metadata does not say")
parser.add_argument("--std", type=float, help="and then it is divided by this")
parser.add_argument("--epochs", type=int)
arguments = parser.parse_args()

given = {name: vars(arguments)[name] for name in ("mean", "std", "epochs")}
ot.finetune(arguments.model, arguments.images, task="detect", new_head=True, export=arguments.out, **given)

for row in islice(ot.predict(arguments.out, arguments.images, progress=False).rows(), 10):
    print(*row)
