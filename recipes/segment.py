"""Gives a segmenter the classes of your masks, and scores it on other images.

python recipes/segment.py deeplabv3.tflite tiles/train tiles/test tuned.tflite

Each folder has images/ and masks/, with a PNG of the same name for each image.
"""

import argparse

import onert_train as ot

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("model", "train", "test", "out"):
    parser.add_argument(name)
parser.add_argument("--report", help="a page that lays the masks over the images")
arguments = parser.parse_args()

ot.finetune(arguments.model, arguments.train, new_head=True, export=arguments.out, report=arguments.report)
print(f"Mean IoU: {ot.evaluate(arguments.out, arguments.test, progress=False).scores['mean_iou']:.1%}")
