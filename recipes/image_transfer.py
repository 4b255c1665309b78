"""Teaches an image classifier new classes, from a folder with a folder of photos for each.

python recipes/image_transfer.py mobilenet.tflite photos/ tuned.tflite --scale 2/255 --offset -1
"""

import argparse
from fractions import Fraction

import onert_train as ot
from onert_train.data import find_classes, load_data

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("photos")
parser.add_argument("out")
parser.add_argument("--scale", type=Fraction, default="1/255", help="pixels are multiplied by this")
parser.add_argument("--offset", type=float, default=0, help="and then this is added")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

model = ot.replace_head(ot.load(arguments.model), find_classes(arguments.photos))
train, test = load_data(arguments.photos, model, scale=float(arguments.scale), offset=arguments.offset)
if test is None:
    train, test = train.split(0.2)
print("Classes:", ", ".join(model.classes))

# The head learns fast and the body slowly, so that a random head does not undo what the body knows.
# With trainable="new" only the head trains, and the body runs just once for each photo.
trainer = ot.Trainer(
    model,
    loss=ot.losses.SparseCategoricalCrossentropy(label_smoothing=0.1),
    optimizer=ot.optimizers.Adam(1e-4),
    rate_factors={"new": 30},
    batch_size=16,
)
trainer.fit(train, epochs=arguments.epochs, validation=test, patience=3)
print(f"{arguments.out} has {trainer.export(arguments.out, validation=test)}")
