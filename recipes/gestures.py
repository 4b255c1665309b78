"""Adapts a gesture classifier to a table of readings, and adds the gestures that it does not know yet.

python recipes/gestures.py keypoint.tflite readings.csv tuned.tflite --known open,fist,point

Each row has the gesture's name in its first column, and then the model's inputs.
"""

import argparse

import onert_train as ot
from onert_train.data import find_classes, load_data

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("table")
parser.add_argument("out")
parser.add_argument("--known", required=True, help="the model's gestures, in the order of its output")
parser.add_argument("--epochs", type=int, default=30)
arguments = parser.parse_args()

model = ot.load(arguments.model).with_classes(arguments.known.split(","))
if new := [name for name in find_classes(arguments.table, label_column=0) if name not in model.classes]:
    model = ot.add_classes(model, new)
train, test = load_data(arguments.table, model, label_column=0)[0].split(0.2)
print("Classes:", ", ".join(model.classes))

trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(1e-2))
trainer.fit(train, epochs=arguments.epochs, validation=test, metrics=["f1"], patience=5, monitor="val_f1")
print(f"{arguments.out} has {trainer.export(arguments.out, validation=test)}")
