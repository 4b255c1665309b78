"""Teaches a sound classifier or a keyword spotter your own classes, from a folder of recordings for each.

python recipes/sound.py yamnet.tflite sounds/ tuned.tflite
python recipes/sound.py dscnn.tflite words/ tuned.tflite --front-end mlperf-kws
"""

import argparse
from itertools import islice

import onert_train as ot

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("sounds")
parser.add_argument("out")
parser.add_argument("--front-end", help="for a model that takes features")
parser.add_argument("--sample-rate", type=int, help="for a waveform model whose metadata does not say")
arguments = parser.parse_args()

given = {name: vars(arguments)[name] for name in ("front_end", "sample_rate")}
ot.finetune(arguments.model, arguments.sounds, new_head=True, export=arguments.out, **given)

for row in islice(ot.predict(arguments.out, arguments.sounds, progress=False).rows(), 10):
    print(*row)
